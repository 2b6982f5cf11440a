//! Registries and stores that do not give the bytes that a digest names.

use std::fs;

use crate::origin::Server;
use crate::rig::*;

/// The blob with other bytes for the start of its data.
fn altered(blob: &[u8], data: &[u8]) -> Vec<u8> {
    let mut blob = blob.to_vec();
    blob[4096..][..data.len()].copy_from_slice(data);
    blob
}

#[tokio::test(flavor = "multi_thread")]
async fn a_false_blob_is_never_stored_and_nothing_is_stored_on_it() {
    let (site, server, blob) = (Site::new(), Server::start().await, bare_blob(&[(0, &noise(1, 9 * MIB))]));
    let (node, layers) = (site.node("a").await, [server.push("app", &blob).await]);
    let disk = register(&node, &server.origin("app"), &layers).await.unwrap();
    fs::write(server.blob_path(layers[0].digest()), altered(&blob, b"lie")).unwrap();

    let capture = site.written(&node, &disk, MIB, &[1; 4096]).await;
    assert_fails(store(&node, &capture).await, "the bytes that it sent have the digest");
    for folder in ["blobs", "locators", "packs"] {
        assert!(site.objects(folder).is_empty(), "{folder}");
    }
    let sent = server.bytes_sent();
    assert_fails(store(&node, &capture).await, "gave a false copy of the blob");
    assert_eq!(server.bytes_sent(), sent, "a retry does not download it again");
}

#[tokio::test(flavor = "multi_thread")]
async fn false_ranges_are_neither_served_nor_compared_once_the_blob_is_verified() {
    let (site, server, truth) = (Site::new(), Server::start().await, noise(1, MIB));
    let (blob, lie) = (bare_blob(&[(0, &truth)]), noise(2, 8192));
    let layers = [server.push("app", &blob).await];
    let (writer, reader) = (site.node("writer").await, site.node("reader").await);
    let disk = register(&writer, &server.origin("app"), &layers).await.unwrap();

    fs::write(server.blob_path(layers[0].digest()), altered(&blob, &lie)).unwrap();
    for node in [&writer, &reader] {
        assert!(read(node, &disk, 0, 8192).await == lie, "both caches now hold the lie");
    }
    fs::write(server.blob_path(layers[0].digest()), &blob).unwrap();

    // The guest writes a block that the lie says is there already.
    let snapshot = store(&writer, &site.written(&writer, &disk, 0, &lie[..4096]).await).await.unwrap();
    for node in [&writer, &reader, &site.node("new").await] {
        assert!(read(node, &snapshot, 0, 8192).await == [&lie[..4096], &truth[4096..8192]].concat());
        assert!(read(node, &disk, 0, MIB).await == truth);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_false_index_is_never_verified_and_does_not_spoil_the_true_one() {
    let (site, server, data) = (Site::new(), Server::start().await, noise(1, 8192));
    let (blob, moved) = (bare_blob(&[(0, &data)]), bare_blob(&[(MIB, &data)]));
    let (node, layers) = (site.node("a").await, [server.push("app", &blob).await]);
    fs::write(server.blob_path(layers[0].digest()), moved).unwrap();
    let false_disk = register(&node, &server.origin("app"), &layers).await.unwrap();
    fs::write(server.blob_path(layers[0].digest()), &blob).unwrap();

    let capture = site.written(&node, &false_disk, 0, &[1; 4096]).await;
    assert_fails(store(&node, &capture).await, "its index is not the one that was imported");

    let disk = register(&node, &server.origin("app"), &layers).await.unwrap();
    let snapshot = store(&node, &site.written(&node, &disk, 8192, &[1; 4096]).await).await.unwrap();
    assert!(read(&node, &snapshot, 0, 8192).await == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_registry_cannot_speak_for_anothers_image() {
    let (site, honest, liar) = (Site::new(), Server::start().await, Server::start().await);
    let blob = bare_blob(&[(0, &noise(1, MIB))]);
    let layers = [honest.push("app", &blob).await];
    fs::write(liar.blob_path(liar.push("app", &blob).await.digest()), altered(&blob, b"lie")).unwrap();

    let disk = register(&site.node("a").await, &honest.origin("app"), &layers).await.unwrap();
    assert_fails(register(&site.node("b").await, &liar.origin("app"), &layers).await, "false copy");
    assert_eq!(read(&site.node("c").await, &disk, 0, 512).await, noise(1, 512));

    // Nor does it help to come first.
    let site = Site::new();
    let node = site.node("a").await;
    register(&node, &liar.origin("app"), &layers).await.unwrap();
    assert_eq!(read(&node, &disk, 0, 3).await, b"lie");
    register(&site.node("b").await, &honest.origin("app"), &layers).await.unwrap();
    assert_eq!(read(&node, &disk, 0, 512).await, noise(1, 512));
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_is_an_error_by_a_blocks_crc_at_the_origin_and_by_the_locator_in_the_store() {
    let (site, server, data) = (Site::new(), Server::start().await, noise(1, MIB));
    let damage = |path| {
        let mut bytes = fs::read(&path).unwrap();
        bytes[100_000] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let (node, origin) = (site.node("a").await, server.origin("app"));

    let compressed = [server.push("app", &blob(&[(0, &data)])).await];
    let disk = register(&node, &origin, &compressed).await.unwrap();
    damage(server.blob_path(compressed[0].digest()));
    assert_fails(try_read(&node, &disk, 0, MIB).await, "ZFile block");

    let disk =
        register(&node, &origin, &[server.push("app", &bare_blob(&[(0, &data)])).await]).await.unwrap();
    node.verify(&node.open_stack(&disk.layers).await.unwrap()).await.unwrap();
    damage(site.objects("blobs").remove(0));
    // The second read joins the request of the first, and the damage must not fail it too.
    let stack = node.open_stack(&disk.layers).await.unwrap();
    let (mut whole, mut sound) = (vec![0; MIB], vec![0; MIB / 2]);
    let (first, second) = tokio::join!(stack.read(0, &mut whole), stack.read(MIB as u64 / 2, &mut sound));
    assert_fails(first.map(|()| whole), "another checksum");
    second.unwrap();
    assert!(sound == data[MIB / 2..]);
}
