use aenv_registry_cache::Error;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_read_fetches_only_its_chunks_and_neighbours_share_a_request() {
    let (site, data) = (Site::new(), noise(1, 8 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let node = site.node(Some(64 * MIB)).await;

    assert_eq!(read(&node, &[layer], 5 * MIB + 3, 100).await, data[5 * MIB + 3..][..100]);
    let small = node.store().stats();
    assert!(small.bytes_fetched < 300 << 10, "{small:?}");

    let reads = (0..32).map(|_| read(&node, std::slice::from_ref(&layer), 0, 2 * MIB));
    assert!(futures::future::join_all(reads).await.iter().all(|bytes| *bytes == data[..2 * MIB]));
    assert_eq!(node.store().stats().requests, small.requests + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_node_finds_duplicates_that_have_moved_on_the_disk() {
    let (site, data) = (Site::new(), noise(2, 20 * MIB));
    let (first, stats) = site.write(0, &data).await;
    assert_eq!((stats.bytes_written, stats.bytes_deduplicated), (20 << 20, 0));

    let (again, stats) = site.write(0, &data).await;
    assert_eq!((again, stats.new_chunks), (first, 0));

    let shifted = [noise(3, 3 * 4096), data].concat();
    let (second, stats) = site.write(7 * 4096, &shifted).await;
    assert!(stats.bytes_stored < MIB as u64, "{stats:?}");
    assert!(read(&site.node(None).await, &[second], 7 * 4096, shifted.len()).await == shifted);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layer_can_be_made_of_parts_of_other_layers_chunks() {
    let (site, data) = (Site::new(), noise(4, MIB));
    let (lower, _) = site.write(0, &data).await;
    let node = site.node(None).await;
    let stack = node.open_stack(&[lower]).await.unwrap();
    let mut writer = node.layer_writer(DISK_SIZE, Some(&stack));
    let (upper, stats) = tokio::task::block_in_place(|| {
        assert!(writer.refer(0, stack.block_slice(9 * 4096).unwrap()).unwrap());
        writer.write(4096, &[0; 4096]).unwrap();
        assert!(matches!(writer.write(1, &[1; 4096]), Err(Error::OutOfRange { .. })));
        assert!(matches!(writer.zero(DISK_SIZE, 4096), Err(Error::OutOfRange { .. })));
        writer.finish().unwrap()
    });
    assert_eq!(stats.new_chunks, 0);
    let expected = [&data[9 * 4096..][..4096], &[0; 4096], &data[8192..12288]].concat();
    assert!(read(&site.node(None).await, &[lower, upper.id()], 0, 12288).await == expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_follows_chunks_to_another_pack() {
    let (site, data) = (Site::new(), noise(5, MIB));
    let (layer, _) = site.write(0, &data).await;
    let node = site.node(Some(16 * MIB)).await;
    let stack = node.open_stack(&[layer]).await.unwrap();

    std::fs::remove_dir_all(site.path("store/packs")).unwrap();
    let lost = stack.read(0, &mut [0; 4096]).await;
    assert!(matches!(&lost, Err(Error::Missing { key }) if key.starts_with("packs/")), "{lost:?}");

    assert_eq!(site.write(0, &data).await.0, layer, "a layer's ID does not depend on its packs");
    assert!(read(&node, &[layer], 0, MIB).await == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_comes_back_with_its_length() {
    let site = Site::new();
    for bytes in [noise(6, 5000), vec![0; 10], Vec::new()] {
        let node = site.node(None).await;
        let (blob, _) = tokio::task::block_in_place(|| node.write_blob(&bytes)).unwrap();
        assert_eq!(site.node(None).await.read_blob(blob).await.unwrap(), bytes);
    }
}
