//! Disks that leave as stock layers, and come back.

use std::fs::{self, File};

use aenv_importer::overlaybd::{ExportedLayer, export_folder, import_files, is_overlaybd, push};
use aenv_oci::Version;
use aenv_overlaybd::{FileStack, LayerFile};
use aenv_registry_cache::{Disk, Registry, RunConfig};
use oci_spec::image::{ImageConfiguration, ImageManifest};

use crate::origin::Server;
use crate::rig::*;

fn open(layer: &ExportedLayer) -> LayerFile {
    LayerFile::open(File::open(&layer.path).unwrap()).unwrap()
}

fn flatten(layers: &[ExportedLayer], length: usize) -> Vec<u8> {
    let mut disk = vec![0xee; length];
    FileStack::new(&layers.iter().map(open).collect::<Vec<_>>()).read(0, &mut disk).unwrap();
    disk
}

async fn chunked_image(site: &Site, node: &Registry) -> (Disk, Vec<u8>) {
    let ((blobs, expected), paths) = (two_layers(), ["lower", "upper"].map(|name| site.path(name)));
    paths.iter().zip(blobs).for_each(|(path, blob)| fs::write(path, blob).unwrap());
    (import_files(node, &paths).await.unwrap().disk(), expected)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_on_a_registrys_image_goes_to_a_folder() {
    let (site, server, (blobs, mut expected)) = (Site::new(), Server::start().await, two_layers());
    let layers = [server.push("app", &blobs[0]).await, server.push("app", &blobs[1]).await];
    let node = site.node("a").await;
    let image = register(&node, &server.origin("app"), &layers).await.unwrap();
    let snapshot = store(&node, &site.written(&node, &image, 8192, &[0; 4096]).await).await.unwrap();
    expected[8192..][..4096].fill(0);

    let exported = export_folder(&node, &snapshot, &site.path("out")).await.unwrap();
    assert_eq!((exported.len(), fs::read_dir(site.path("out")).unwrap().count()), (3, 3));
    assert!(flatten(&exported, expected.len()) == expected);
    assert_fails(export_folder(&node, &snapshot, &site.path("out")).await, "is not empty");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pushed_image_is_marked_as_overlaybd_and_reads_back_in_place() {
    let (site, server) = (Site::new(), Server::start().await);
    let (node, repository, tag) = (site.node("a").await, server.repository("app"), Version::Tag("v1".into()));
    let (disk, expected) = chunked_image(&site, &node).await;
    let run = RunConfig {
        env: [("A".into(), "b".into())].into(),
        user: Some("u".into()),
        cmd: vec!["go".into()],
        ..Default::default()
    };
    let pushed = push(&node, &disk, &run, &repository, &tag).await.unwrap();

    let manifest = repository.manifest(&tag).await.unwrap();
    assert_eq!(manifest.digest, pushed.digest);
    let manifest: ImageManifest = serde_json::from_slice(&manifest.bytes).unwrap();
    let config = ImageConfiguration::from_file(server.blob_path(manifest.config().digest())).unwrap();
    assert!(is_overlaybd(manifest.layers()));
    assert!(manifest.layers().iter().map(|layer| layer.digest().as_ref()).eq(config.rootfs().diff_ids()));
    assert_eq!(config.config().as_ref().unwrap().env().as_deref(), Some(&["A=b".to_owned()][..]));
    assert_eq!(config.config().as_ref().unwrap().cmd().as_ref(), Some(&run.cmd));

    let elsewhere = Site::new();
    let reader = elsewhere.node("a").await;
    let imported = register(&reader, &server.origin("app"), manifest.layers()).await.unwrap();
    assert!(read(&reader, &imported, 0, imported.size as usize).await == expected);

    let base = Disk { layers: disk.layers[..1].into(), ..disk };
    assert_eq!(push(&node, &base, &run, &repository, &tag).await.unwrap().bytes_uploaded, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stack_too_deep_for_overlaybd_has_its_top_merged() {
    let site = Site::new();
    let node = site.node("a").await;
    let layer = |number: u64| {
        let mut writer = node.layer_writer(DISK_SIZE, None).without_store_search();
        writer.write(number * 4096, &[number as u8 + 1; 8192]).unwrap();
        writer.zero((number + 1) % 3 * 4096, 4096).unwrap();
        writer.finish().unwrap().0.id()
    };
    let kinds = tokio::task::block_in_place(|| [0, 1, 2, 3, 4].map(layer));
    let disk = Disk { size: DISK_SIZE, layers: kinds.into_iter().cycle().take(257).collect() };

    let exported = export_folder(&node, &disk, &site.path("out")).await.unwrap();
    assert_eq!(exported.len(), 255);
    assert!(flatten(&exported, MIB) == read(&node, &disk, 0, MIB).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layer_with_too_many_entries_is_split() {
    const ENTRIES: u64 = 1_000_001;
    let (site, size) = (Site::new(), ENTRIES * 8192);
    let node = site.node("a").await;
    let mut writer = node.layer_writer(size, None);
    let (layer, _) = tokio::task::block_in_place(|| {
        (0..ENTRIES).for_each(|number| writer.zero(number * 8192, 4096).unwrap());
        writer.finish().unwrap()
    });

    let exported =
        export_folder(&node, &Disk { size, layers: vec![layer.id()] }, &site.path("out")).await.unwrap();
    let entries: Vec<_> =
        exported.iter().map(|layer| open(layer).layer().index.extents().len() as u64).collect();
    assert_eq!((entries.len(), entries.iter().sum()), (2, ENTRIES));
}
