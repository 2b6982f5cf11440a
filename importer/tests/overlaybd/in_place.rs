//! Images that are read from an honest registry.

use std::fs;

use futures::future::join_all;

use crate::origin::{Server, descriptor};
use crate::rig::*;

#[tokio::test(flavor = "multi_thread")]
async fn an_image_starts_from_a_few_ranges_and_each_is_fetched_once() {
    let (site, server, (blobs, expected)) = (Site::new(), Server::start().await, two_layers());
    let layers = [server.push("app", &blobs[0]).await, server.push("app", &blobs[1]).await];
    let disk = register(&site.node("importer").await, &server.origin("app"), &layers).await.unwrap();
    let imported = server.bytes_sent();
    assert!(imported < 100 << 10, "{imported}");

    let node = site.node("a").await;
    let stack = node.open_stack(&disk.layers).await.unwrap();
    let reads = join_all((0..16).map(|n| read(&node, &disk, 5 * MIB + n * 4096, 4096))).await;
    assert!(reads.concat() == expected[5 * MIB..][..16 * 4096]);
    assert!(server.bytes_sent() - imported < 300 << 10);
    assert!(stack.block_slice(5 << 20).is_none(), "chunked layers must not refer to a blob");

    assert!(read(&node, &disk, 0, expected.len()).await == expected);
    drop((stack, node));
    let sent = server.bytes_sent();
    assert!(read(&site.node("a").await, &disk, 0, expected.len()).await == expected);
    assert_eq!(server.bytes_sent(), sent, "the cache outlives its process");
    assert!(site.objects("blobs").is_empty() && site.objects("packs").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_and_its_image_outlive_the_registrys_blobs() {
    let (site, server, (blobs, image)) = (Site::new(), Server::start().await, two_layers());
    let layers = [server.push("app", &blobs[0]).await, server.push("app", &blobs[1]).await];
    let (writer, reader) = (site.node("writer").await, site.node("reader").await);
    let disk = register(&writer, &server.origin("app"), &layers).await.unwrap();
    let running = reader.open_stack(&disk.layers).await.unwrap();

    let snapshot = store(&writer, &site.written(&writer, &disk, 4000, b"hello").await).await.unwrap();
    assert_eq!(site.objects("blobs").len(), 2);
    // Importing again must not send readers back to the registry.
    assert_eq!(register(&site.node("again").await, &server.origin("app:v2"), &layers).await.unwrap(), disk);
    layers.iter().for_each(|layer| fs::remove_file(server.blob_path(layer.digest())).unwrap());

    let mut found = vec![0; image.len()];
    running.read(0, &mut found).await.unwrap();
    assert!(found == image);
    found[4000..4005].copy_from_slice(b"hello");
    assert!(read(&site.node("new").await, &snapshot, 0, found.len()).await == found);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_that_is_gone_is_an_error_until_an_import_names_another_repository() {
    let (site, server, blob) = (Site::new(), Server::start().await, blob(&[(0, &noise(1, MIB))]));
    let (node, layers) = (site.node("a").await, [server.push("old", &blob).await]);
    let disk = register(&node, &server.origin("old"), &layers).await.unwrap();
    let data = server.blob_path(layers[0].digest());
    fs::remove_dir_all(data.ancestors().nth(5).unwrap().join("repositories/old")).unwrap();

    let capture = site.written(&node, &disk, 0, &[1; 4096]).await;
    assert_fails(try_read(&node, &disk, 0, 512).await, "has no blob");
    assert_fails(store(&node, &capture).await, "has no blob");

    server.push("new", &blob).await;
    register(&site.node("b").await, &server.origin("new"), &layers).await.unwrap();
    assert_eq!(read(&node, &disk, 0, 512).await, noise(1, 512));
    store(&node, &capture).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_is_left_out_and_other_kinds_are_refused_by_name() {
    let (site, server, blob) = (Site::new(), Server::start().await, blob(&[(0, &[1; 512])]));
    let (node, origin, layer) = (site.node("a").await, server.origin("app"), server.push("app", &blob).await);
    for (annotation, words) in [
        (("version", "0.1.0-turbo.ociv1"), "turboOCI"),
        (("fastoci/target-digest", "sha256:0"), "turboOCI"),
        (("blob-fs-type", "xfs"), "xfs"),
    ] {
        assert_fails(register(&node, &origin, &[descriptor(&blob, &[annotation])]).await, words);
    }
    let other = server.push("app", &noise(1, 10_000)).await;
    assert_fails(register(&node, &origin, &[layer.clone(), other]).await, "not an overlaybd layer");
    assert!(site.objects("").is_empty());

    let trace = descriptor(b"never fetched", &[("acceleration-layer", "yes")]);
    assert_eq!(register(&node, &origin, &[layer, trace]).await.unwrap().layers.len(), 1);
}
