//! Reading ahead, and startup records.

use std::fs;
use std::sync::Arc;

use aenv_registry_cache::prefetch::{ReadAhead, Role, Start};
use aenv_registry_cache::{Blob, Stack};
use tokio::sync::Semaphore;

use super::cache::cached;
use super::tap::{Answer, Tap, eventually};
use super::*;

const BOUND: usize = 128 * MIB;

/// Twenty places, far apart, from `first` MiB on.
pub fn places(first: usize) -> Vec<usize> {
    (0..20).map(|number| (first + number * 7 % 20) * MIB + MIB / 2).collect()
}

async fn begin(node: &Registry, layers: &[LayerId], role: Role) -> (Arc<Stack>, Arc<Start>) {
    node.open_layers_to_start(layers).await.unwrap();
    let stack = node.open_stack(layers).await.unwrap();
    (stack.clone(), node.begin_start(stack, role))
}

/// Reads these places as a guest would, and waits until all that follows from the start is done.
pub async fn start(node: &Registry, layers: &[LayerId], role: Role, data: &[u8], places: &[usize]) {
    let (stack, start) = begin(node, layers, role).await;
    eventually(|| Arc::strong_count(&start) == 1).await;
    let trace = start.record().unwrap();
    for &offset in places {
        let mut block = [0; 4096];
        trace.note(offset as u64..offset as u64 + 4096);
        stack.read(offset as u64, &mut block).await.unwrap();
        assert!(block == data[offset..][..4096]);
    }
    drop(trace);
    eventually(|| Arc::strong_count(&start) == 1).await;
}

fn object(site: &Site, layer: LayerId, suffix: &str) -> PathBuf {
    site.path(&format!("store/startup/{:02x}/{layer}{suffix}", layer.0[0]))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_node_fetches_a_start_in_two_requests_which_its_guests_join() {
    let (site, data) = (Site::new(), noise(1, 24 * MIB));
    let (layer, _) = site.write(0, &data).await;
    start(&Tap::node(&site, "first", BOUND).0, &[layer], Role::Image, &data, &places(2)).await;

    let ((node, tap), gate) = (Tap::node(&site, "second", BOUND), Arc::new(Semaphore::new(0)));
    let held = gate.clone();
    tap.answer(move |key| if key.ends_with(".copy") { Answer::After(held.clone()) } else { Answer::True });
    let starts =
        futures::future::join_all((0..8).map(async |_| begin(&node, &[layer], Role::Image).await)).await;
    eventually(|| tap.reads("") >= 2).await;
    let reads = places(2).into_iter().map(async |offset| {
        let mut block = [0; 4096];
        starts[0].0.read(offset as u64, &mut block).await.unwrap();
        assert!(block == data[offset..][..4096]);
    });
    futures::join!(futures::future::join_all(reads), async { gate.close() });
    // A slow machine may have asked for the copy twice.
    assert!(tap.reads("startup") <= 3 && tap.reads("") == tap.reads("startup"));

    let (restarted, tap) = Tap::node(&site, "second", BOUND);
    start(&restarted, &[layer], Role::Image, &data, &places(2)).await;
    assert_eq!(tap.reads(""), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn images_share_their_bases_copy_and_get_their_own_only_when_they_are_started_again() {
    let (site, data) = (Site::new(), noise(2, 48 * MIB));
    let base = site.write(0, &data[..24 * MIB]).await.0;
    let own = site.write(24 * MIB, &data[24 * MIB..]).await.0;
    let sibling = site.write(100 * MIB, &noise(3, MIB)).await.0;
    let both = [places(2), places(26)].concat();
    start(&Tap::node(&site, "first", BOUND).0, &[base, own], Role::Image, &data, &both).await;
    assert!(object(&site, base, ".copy").exists() && !object(&site, own, ".copy").exists());
    assert!(fs::metadata(object(&site, own, "")).unwrap().len() < 300);

    let (node, tap) = Tap::node(&site, "never ran", BOUND);
    start(&node, &[base, sibling], Role::Image, &data, &places(2)).await;
    assert_eq!((tap.reads("packs"), node.startup_bytes_stored()), (0, 0));

    let (node, _) = Tap::node(&site, "second", BOUND);
    start(&node, &[base, own], Role::Image, &data, &both).await;
    assert_eq!(node.cache().unwrap().stats().misses, 0);
    let (node, tap) = Tap::node(&site, "third", BOUND);
    start(&node, &[base, own], Role::Image, &data, &both).await;
    assert_eq!((tap.reads("packs"), node.startup_bytes_stored()), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_cached_already_or_resumed_is_listed_and_not_copied() {
    let (site, data) = (Site::new(), noise(4, 24 * MIB));
    let (layer, _) = site.write(0, &data).await;
    for (role, warm) in [(Role::Image, true), (Role::ResumedMemory, true), (Role::ResumedMemory, false)] {
        let (node, _) = Tap::node(&site, &format!("{role:?} {warm}"), BOUND);
        read(&node, &[layer], 0, if warm { data.len() } else { 0 }).await;
        start(&node, &[layer], role, &data, &places(2)).await;
        assert!((200..300).contains(&node.startup_bytes_stored()));
        fs::remove_dir_all(site.path("store/startup")).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spoiled_record_or_copy_changes_no_read_and_is_mended() {
    let (site, data) = (Site::new(), noise(5, 24 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let spoils: [fn(&mut Vec<u8>); 3] =
        [Vec::clear, |bytes| bytes.rotate_left(7), |bytes| bytes.truncate(99)];
    let mut nodes = (0..).map(|number| Tap::node(&site, &number.to_string(), BOUND));
    let mut pack_reads = async || {
        let (node, tap) = nodes.next().unwrap();
        start(&node, &[layer], Role::Image, &data, &places(2)).await;
        tap.reads("packs")
    };
    for (spoil, suffix) in spoils.into_iter().flat_map(|spoil| [(spoil, ""), (spoil, ".copy")]) {
        pack_reads().await;
        let mut bytes = fs::read(object(&site, layer, suffix)).unwrap();
        spoil(&mut bytes);
        fs::write(object(&site, layer, suffix), bytes).unwrap();
        assert!(pack_reads().await >= 20);
        assert_eq!(pack_reads().await, 0);
        fs::remove_dir_all(site.path("store/startup")).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layer_with_no_record_has_what_was_written_from_its_first_block_on_fetched() {
    let (site, data) = (Site::new(), noise(6, 4 * MIB));
    let mut writer = site.node(None).await.layer_writer(DISK_SIZE, None);
    tokio::task::block_in_place(|| {
        for part in [MIB..3 * MIB, 0..65536, 3 * MIB..3 * MIB + 65536] {
            writer.write(part.start as u64, &data[part]).unwrap();
            writer.cut();
        }
        writer.finish().unwrap();
    });
    let layer = site.files("store/layers")[0].file_name().unwrap().to_str().unwrap().parse().unwrap();
    let (node, tap) = Tap::node(&site, "cache", BOUND);
    start(&node, &[layer], Role::Image, &data, &[0, 3 * MIB]).await;
    assert_eq!((tap.reads("packs"), node.cache().unwrap().stats().misses), (1, 0));
    assert!(node.store().stats().bytes_fetched < 160 << 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sequential_reader_needs_few_requests_and_fetches_little_that_it_does_not_read() {
    let (site, data) = (Site::new(), noise(7, 64 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let (node, tap) = Tap::node(&site, "cache", 1024 * MIB);
    let (stack, ahead) = (node.open_stack(&[layer]).await.unwrap(), ReadAhead::default());
    let (idle, mut buffer) = (Arc::strong_count(&stack), vec![0; 64 << 10]);
    for offset in (0..32 * MIB).step_by(buffer.len()) {
        ahead.note(&stack, offset as u64..(offset + buffer.len()) as u64);
        stack.read(offset as u64, &mut buffer).await.unwrap();
        assert!(buffer == data[offset..][..buffer.len()]);
        eventually(|| Arc::strong_count(&stack) == idle).await;
    }
    assert!(tap.reads("packs") < 50, "{} requests for 512 reads", tap.reads("packs"));
    assert!((7..=16).contains(&cached(&stack, 32..64)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blanks_state_comes_in_one_request() {
    let (site, data) = (Site::new(), noise(8, 12288));
    let blob = Blob { layer: site.write(0, &data).await.0, length: 12000 };
    for (cache, requests) in [("first", 4..6), ("second", 1..2)] {
        let (node, tap) = Tap::node(&site, cache, BOUND);
        assert!(node.read_state(blob, Role::Blank).await.unwrap() == data[..12000]);
        assert!(requests.contains(&tap.reads("")), "{}", tap.reads(""));
        eventually(|| object(&site, blob.layer, "").exists()).await;
    }
}
