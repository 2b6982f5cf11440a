//! Blobs that are at hand, which become chunked layers.

use std::fs;
use std::io::{Cursor, Write};

use aenv_importer::overlaybd::{import_files, import_image};
use aenv_oci::Hasher;

use crate::origin::descriptor;
use crate::rig::*;

#[tokio::test(flavor = "multi_thread")]
async fn files_read_back_and_share_their_chunks() {
    let (site, (blobs, expected)) = (Site::new(), two_layers());
    let (node, paths) = (site.node("a").await, ["lower", "upper", "bare"].map(|name| site.path(name)));
    fs::write(&paths[0], &blobs[0]).unwrap();
    fs::write(&paths[1], &blobs[1]).unwrap();
    let stored = import_files(&node, &paths[..2]).await.unwrap();
    assert!(read(&site.node("b").await, &stored.disk(), 0, expected.len()).await == expected);

    let again = import_files(&node, &paths[..2]).await.unwrap();
    assert!(again.disk() == stored.disk() && again.layers.iter().all(|layer| layer.stats.is_none()));
    fs::write(&paths[2], bare_blob(&[(512, &noise(1, 9 * MIB))])).unwrap();
    let bare = import_files(&site.node("c").await, &paths[2..]).await.unwrap();
    assert_eq!(bare.layers[0].stats.unwrap().new_chunks, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_no_layer_is_named() {
    let (site, blob) = (Site::new(), blob(&[(0, &noise(1, 8192))]));
    let node = site.node("a").await;
    fs::write(site.path("cut"), &blob[..5000]).unwrap();
    fs::write(site.path("empty"), b"").unwrap();
    for (name, words) in [
        ("cut", "cut: it is cut short"),
        ("empty", "empty: it is not an overlaybd layer"),
        ("store", "store: it is not a regular file"),
    ] {
        assert_fails(import_files(&node, &[site.path(name)]).await, words);
    }
    assert!(site.objects("").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layouts_blob_is_checked_and_may_have_been_gzipped() {
    let (site, data) = (Site::new(), noise(1, 8192));
    let (node, blob) = (site.node("a").await, blob(&[(0, &data)]));
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&blob).unwrap();
    let gzipped = encoder.finish().unwrap();
    let layers = [descriptor(&gzipped, &[("blob-digest", Hasher::digest(&blob).as_ref())])];

    assert_fails(
        import_image(&node, &layers, None, move |_| Ok(Cursor::new(blob.clone()))).await,
        "its digest is",
    );
    let stored = import_image(&node, &layers, None, move |_| Ok(Cursor::new(gzipped.clone()))).await.unwrap();
    assert!(read(&node, &stored.disk(), 0, 8192).await == data);
}
