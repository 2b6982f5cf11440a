use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aenv_registry_cache::Stack;

use super::*;

/// What the cache's files took at one moment, or less. They are looked at twice and each counts with the
/// smaller size, since a single pass could see one file before it went and another after it grew.
pub fn disk_use(site: &Site) -> usize {
    let look = || -> HashMap<_, _> {
        let files = site.files("cache").into_iter().chain([site.path("cache")]);
        files.filter_map(|path| fs::metadata(&path).ok().map(|file| (path, file.blocks()))).collect()
    };
    let (first, second) = (look(), look());
    first.iter().filter_map(|(path, blocks)| Some(*blocks.min(second.get(path)?))).sum::<u64>() as usize * 512
}

/// Reads a range of MiB in small steps, and checks it.
pub async fn scan(stack: &Stack, data: &[u8], mebibytes: std::ops::Range<usize>) {
    let mut buffer = vec![0; 32 << 10];
    for offset in (mebibytes.start * MIB..mebibytes.end * MIB).step_by(buffer.len()) {
        stack.read(offset as u64, &mut buffer).await.unwrap();
        assert!(buffer == data[offset..][..buffer.len()], "at {offset}");
    }
}

/// How many of the MiB are wholly cached.
pub fn cached(stack: &Stack, mebibytes: std::ops::Range<usize>) -> usize {
    mebibytes.filter(|at| stack.read_cached((at * MIB) as u64, &mut vec![0; MIB])).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_bound_holds_under_32_readers_of_ten_times_as_much_and_while_it_changes() {
    const BOUND: usize = 8 * MIB;
    let (site, data) = (Site::new(), Arc::new(noise(1, 10 * BOUND)));
    let (layer, _) = site.write(0, &data).await;
    let node = site.node(Some(BOUND)).await;
    let reader = |seed: u8| {
        let (node, data) = (node.clone(), data.clone());
        tokio::spawn(async move {
            for [a, b, c] in noise(seed, 3 * 60).as_chunks().0.iter().map(|it| it.map(usize::from)) {
                // A third of the reads are of a hot part, so that eviction has entries to keep.
                let offset = (a * 256 + b) * 1237 % if c % 3 == 0 { 3 * MIB } else { data.len() - MIB };
                assert!(read(&node, &[layer], offset, c * 1000).await == data[offset..][..c * 1000]);
            }
        })
    };
    for resize in [false, true] {
        let (readers, mut most): (Vec<_>, _) = ((0..32).map(reader).collect(), 0);
        for bound in [BOUND / 2, BOUND].into_iter().cycle() {
            let bound = if resize { bound } else { BOUND };
            resize.then(|| node.cache().unwrap().resize(bound as u64).unwrap());
            for used in (0..100).map(|_| disk_use(&site)) {
                assert!(used <= bound, "{used} bytes");
                most = most.max(used);
            }
            if readers.iter().all(|reader| reader.is_finished()) {
                break;
            }
        }
        futures::future::try_join_all(readers).await.unwrap();
        assert!(resize || most > BOUND * 3 / 4);
    }
    assert!(node.cache().unwrap().stats().evictions > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_read_twice_outlasts_scans_and_a_restart_until_something_else_is() {
    let (site, data) = (Site::new(), noise(2, 100 * MIB));
    let (layer, _) = site.write(0, &data).await;
    for warm_first in [true, false] {
        let stack = site.node(Some(12 * MIB)).await.open_stack(&[layer]).await.unwrap();
        if warm_first {
            scan(&stack, &data, 0..4).await;
            scan(&stack, &data, 0..4).await;
        }
        scan(&stack, &data, 4..100).await;
        assert_eq!((cached(&stack, 0..4), cached(&stack, 4..80)), (4, 0));
    }

    // More than the trial queue holds, so each block is gone before it is read again.
    let stack = site.node(Some(12 * MIB)).await.open_stack(&[layer]).await.unwrap();
    for _ in 0..5 {
        scan(&stack, &data, 10..19).await;
    }
    assert_eq!((cached(&stack, 0..2), cached(&stack, 10..19)), (0, 9));
}

#[tokio::test(flavor = "multi_thread")]
async fn kept_records_open_a_layer_with_neither_cache_nor_store() {
    let (site, data) = (Site::new(), noise(5, MIB));
    let (layer, _) = site.write(0, &data).await;
    let node = async || {
        let cache = Cache::open(&site.path("cache"), 8 << 20).unwrap().keeping_records_in(&site.path("kept"));
        Registry::new(site.node(None).await.store().clone(), Some(cache))
    };
    let first = node().await;
    let open = first.open_layer(layer).await.unwrap();
    first.evict_all().await.unwrap();
    first.keep_records(vec![open], Vec::new()).await.unwrap();

    fs::remove_dir_all(site.path("store")).unwrap();
    fs::remove_dir_all(site.path("cache")).unwrap();
    let second = node().await;
    assert_eq!(second.open_layer(layer).await.unwrap().data_size(), MIB as u64);
    second.keep_records(Vec::new(), Vec::new()).await.unwrap();
    assert_eq!(site.files("kept"), [] as [PathBuf; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_is_warm_after_a_restart_and_serves_without_the_store() {
    let (site, data) = (Site::new(), noise(3, 4 * MIB));
    let (layer, _) = site.write(0, &data).await;
    read(&site.node(Some(16 * MIB)).await, &[layer], 0, data.len()).await;

    fs::remove_dir_all(site.path("store")).unwrap();
    let node = site.node(Some(16 * MIB)).await;
    assert!(read(&node, &[layer], 0, data.len()).await == data);
    assert_eq!(node.store().stats().requests, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_damage_to_its_files_changes_a_read() {
    let (site, data) = (Site::new(), noise(4, 2 * MIB));
    let (layer, _) = site.write(0, &data).await;
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 5] = [
        |_| None,
        |bytes| Some(vec![0; bytes.len()]),
        |bytes| Some(bytes[..bytes.len() / 2].to_vec()),
        |bytes| Some(bytes.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at % 9973 == 5000)).collect()),
        // Whole, valid slots in each other's places.
        |bytes| Some([&bytes[..12], bytes.get(12 + 4144..)?].concat()),
    ];
    for (damage, restart) in damages.into_iter().flat_map(|damage| [(damage, false), (damage, true)]) {
        let mut node = site.node(Some(16 * MIB)).await;
        read(&node, &[layer], 0, data.len()).await;
        for path in site.files("cache").iter().filter(|path| restart || !path.ends_with("index")) {
            match damage(fs::read(path).unwrap()) {
                Some(bytes) => fs::write(path, bytes).unwrap(),
                None => fs::remove_file(path).unwrap(),
            }
        }
        if restart {
            node = site.node(Some(16 * MIB)).await;
        }
        assert!(read(&node, &[layer], 0, data.len()).await == data);
    }
}
