//! A stored delta costs only what changed.

use std::sync::Arc;

use aenv_snapshotter::{Content, DiskBlocks};
use futures::FutureExt;

use super::*;

const SIZE: usize = 256 * BLOCK;

#[tokio::test(flavor = "multi_thread")]
async fn unchanged_and_zero_blocks_store_no_data() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let (volume, mut data) = (node.zeros(SIZE).await, noise(1, SIZE));
    let store = async |data: &[u8]| {
        volume.write(0, data).await.unwrap();
        node.seal(&volume).await.store(&node.registry, &Content::Disk).await.unwrap()
    };
    assert_eq!(store(&vec![0; SIZE]).await.0.layers().len(), 0);
    assert_eq!(store(&data).await.1.bytes_written, SIZE as u64);
    assert_eq!(store(&data).await.0.layers().len(), 1);

    data[5 * BLOCK] ^= 1;
    data[9 * BLOCK..99 * BLOCK].fill(0);
    let (stack, stats) = store(&data).await;
    assert_eq!((stack.layers()[1].data_size(), stats.new_chunks), (BLOCK as u64, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_that_equal_disk_blocks_are_stored_once() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let (disk, memory, file) = (node.zeros(SIZE).await, node.zeros(SIZE).await, noise(2, SIZE));
    disk.begin_write(0, SIZE as u64).unwrap().write(0, &file).unwrap();
    // A page cache holds a file's pages in no particular order.
    let mut pages = file.chunks(BLOCK).rev().collect::<Vec<_>>().concat();
    pages[7] ^= 1;
    memory.write(0, &pages).await.unwrap();

    let (stack, _) = node.seal(&disk).await.store(&node.registry, &Content::Disk).await.unwrap();
    let mut blocks = DiskBlocks::default();
    blocks.add(stack, &disk.take_recent(), SIZE as u64);
    let content = Content::Memory(Arc::new(blocks));
    let (stack, stats) = node.seal(&memory).await.store(&node.registry, &content).await.unwrap();

    assert_eq!(stats.bytes_deduplicated, (SIZE - BLOCK) as u64);
    std::fs::remove_dir_all(folder.path().join("cache")).unwrap();
    let stack = Node::open(folder.path()).await.registry.open_stack(&stack.layer_ids()).await.unwrap();
    assert!(contents(&Volume::new(&Layers::new(SIZE as u64, stack), None)).await == pages);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_seal_waits_for_a_write_that_has_begun() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let volume = node.zeros(BLOCK).await;
    let begun = volume.begin_write(0, BLOCK as u64).unwrap();
    let mut sealing = Box::pin(volume.seal(node.scratch.create(BLOCK as u64).unwrap()));
    assert!((&mut sealing).now_or_never().is_none());
    begun.write(0, &[1; BLOCK]).unwrap();
    drop(begun);
    volume.write(0, &[2; BLOCK]).await.unwrap();
    assert_eq!(contents(&Volume::new(&sealing.await, None)).await, [1; BLOCK]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_locator_that_only_the_cache_has_is_never_stored() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let data = noise(3, SIZE / 2);
    let mut ids = Vec::new();
    for place in [&folder, &elsewhere] {
        let node = Node::open(place.path()).await;
        let volume = node.zeros(SIZE).await;
        volume.write(0, &data).await.unwrap();
        ids = node.seal(&volume).await.store(&node.registry, &Content::Disk).await.unwrap().0.layer_ids();
    }

    // The store is emptied under a warm cache, and a copy of the data is written beside the original.
    std::fs::remove_dir_all(folder.path().join("store")).unwrap();
    let node = Node::open(folder.path()).await;
    let volume = node.volume_on(&Layers::new(SIZE as u64, node.registry.open_stack(&ids).await.unwrap()));
    volume.write(SIZE as u64 / 2, &data).await.unwrap();
    let captured = node.seal(&volume).await;
    assert!(captured.store(&node.registry, &Content::Disk).await.is_err(), "it cannot be durable");

    // The same layer is imported again, into other packs.
    std::fs::rename(elsewhere.path().join("store"), folder.path().join("store")).unwrap();
    let (stack, stats) = captured.store(&node.registry, &Content::Disk).await.unwrap();
    assert_eq!(stats.new_chunks, 0);
    std::fs::remove_dir_all(folder.path().join("cache")).unwrap();
    let stack = Node::open(folder.path()).await.registry.open_stack(&stack.layer_ids()).await.unwrap();
    assert!(contents(&Volume::new(&Layers::new(SIZE as u64, stack), None)).await == data.repeat(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn two_captures_differ_only_where_one_was_written_whichever_of_them_is_stored() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let (volume, block) = (node.zeros(300 * BLOCK).await, BLOCK as u64);
    volume.write(0, &noise(1, 200 * BLOCK)).await.unwrap();
    let before = node.seal(&volume).await;
    volume.write(7 * block, &noise(2, 2 * BLOCK)).await.unwrap();
    volume.zero(9 * block, block).await.unwrap();
    volume.write(250 * block, &noise(3, BLOCK)).await.unwrap();
    let after = node.seal(&volume).await;

    let written = [7 * block..10 * block, 250 * block..251 * block];
    assert_eq!(before.differences(&after), written);
    for stored in [&before, &after] {
        stored.store(&node.registry, &Content::Disk).await.unwrap();
        assert_eq!(
            (before.differences(&after), after.differences(&before)),
            (written.to_vec(), written.to_vec())
        );
    }
    assert_eq!(after.differences(&after), []);
}
