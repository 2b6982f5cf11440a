use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

fn disk_use(site: &Site) -> usize {
    let blocks = site.files("cache").into_iter().filter_map(|path| Some(fs::metadata(path).ok()?.blocks()));
    blocks.sum::<u64>() as usize * 512
}

#[tokio::test(flavor = "multi_thread")]
async fn the_bound_holds_under_concurrent_readers_of_far_more() {
    const BOUND: usize = 8 * MIB;
    let (site, data) = (Site::new(), noise(1, 64 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let node = site.node(Some(BOUND)).await;
    let (site, data, node) = (&site, &data, &node);
    let reader = |first: usize| async move {
        for offset in (first * MIB / 2..data.len()).step_by(4 * MIB) {
            assert!(read(node, &[layer], offset, MIB / 2).await == data[offset..][..MIB / 2]);
            assert!(disk_use(site) <= BOUND, "{} bytes", disk_use(site));
        }
    };
    futures::future::join_all((0..8).map(reader)).await;
    assert!(disk_use(site) > BOUND * 3 / 4);
    assert!(node.cache().unwrap().stats().evictions > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_in_use_outlasts_a_scan_and_what_is_not_goes() {
    let (site, data) = (Site::new(), noise(2, 40 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let stack = site.node(Some(8 * MIB)).await.open_stack(&[layer]).await.unwrap();
    let mut buffer = vec![0; MIB];
    stack.read(0, &mut buffer).await.unwrap();
    for offset in (MIB..data.len()).step_by(MIB) {
        stack.read(offset as u64, &mut buffer).await.unwrap();
        assert!(stack.read_cached(0, &mut buffer), "the hot part was evicted at {offset}");
    }
    assert!(buffer == data[..MIB]);
    assert!(!stack.read_cached(2 * MIB as u64, &mut buffer));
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
