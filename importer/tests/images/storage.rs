//! What an import costs, what it reuses, and what it takes from the image's description.

use std::fs;

use aenv_importer::Source;
use aenv_registry_cache::RunConfig;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::layers::{acl, dir, file, hard_link, noise, symlink, tar};
use crate::layout::{Layout, gzip};
use crate::rig::{Rig, read_file};

fn base() -> Vec<u8> {
    tar((0..2000).map(|index| file(format!("d{}/{index}", index % 20), noise(index, 3000))))
}

#[test]
fn empty_space_costs_nothing() {
    let rig = Rig::new();
    let image = rig.import_layers(&[]);
    rig.checked_disk(&image);
    assert!(image.stats().bytes_written < 128 << 10 && image.stats().bytes_stored < 8 << 10, "{image:?}");
}

#[test]
fn the_same_image_again_stores_nothing() {
    let rig = Rig::new();
    let (first, second) = (rig.import_layers(&[base()]), rig.import(&rig.rootfs(&gzip(&base()))));
    assert_eq!(first.snapshot, second.snapshot);
    assert_eq!(second.layers[0].converted, None);
}

#[test]
fn a_derived_image_converts_only_its_new_layer_and_comes_out_the_same() {
    let layers = [base(), tar([file("d3/new", "new"), file("d4/.wh.4", "")])];
    let rig = Rig::new();
    rig.import_layers(&layers[..1]);
    let derived = Layout::of(&layers);
    fs::remove_file(derived.path_of(&derived.layers[0])).unwrap();

    let resumed = rig.import(&derived.source());
    assert!(resumed.stats().bytes_written <= 16 * 4096, "{:?}", resumed.stats());
    assert_eq!(resumed.snapshot, Rig::new().import_layers(&layers).snapshot);
    assert_eq!(read_file(&rig.checked_disk(&resumed), "/d3/new"), "new");
}

#[test]
fn a_layer_that_changes_nothing_writes_nothing() {
    let again = || tar([dir("d").xattr("user.a", "1"), file("d/.wh.absent", "")]);
    let image = Rig::new().import_layers(&[again(), again()]);
    assert_eq!(image.layers[1].converted.unwrap().bytes_written, 0);
}

#[test]
fn a_kept_conversion_is_not_used_on_another_base_or_disk_size() {
    let top = || tar([file("top", "top")]);
    let mut rig = Rig::new();
    rig.import_layers(&[tar([file("a", "a")]), top()]);
    let other = [tar([file("b", "b")]), top()];
    assert!(rig.import_layers(&other).layers.iter().all(|layer| layer.converted.is_some()));
    rig.options.disk_size /= 2;
    assert!(rig.import_layers(&other).layers.iter().all(|layer| layer.converted.is_some()));
}

#[test]
fn a_layer_that_left_the_store_is_converted_again() {
    let rig = Rig::new();
    let first = rig.import_layers(&[base()]);
    fs::remove_dir_all(rig.store().join("layers")).unwrap();
    let second = rig.import_layers(&[base()]);
    assert!(second.layers[0].converted.is_some() && second.snapshot == first.snapshot);
}

#[test]
fn a_file_is_stored_once_wherever_it_lies() {
    let shared = noise(1, 8 << 20);
    let rig = Rig::new();
    rig.import_layers(&[tar([file("a", "a"), file("shared", &shared)])]);
    let other =
        rig.import_layers(&[tar([file("b", noise(2, 9000)), file("moved", &shared), file("c", "c")])]);
    assert!(other.stats().bytes_deduplicated >= 8 << 20, "{:?}", other.stats());
}

#[test]
fn space_that_a_layer_frees_is_used_again() {
    let rig = Rig::with_disk_size(64 << 20);
    let disk = rig.checked_disk(&rig.import_layers(&[
        tar([file("a", vec![b'a'; 40 << 20]), file("between", "x")]),
        tar([file(".wh.a", "")]),
        tar([file("b", vec![b'b'; 50 << 20])]),
    ]));
    assert!(read_file(&disk, "/b").as_bytes() == vec![b'b'; 50 << 20]);
}

/// If this fails, conversions that are kept in stores no longer fit: raise the converter's version.
#[test]
fn the_bytes_of_a_disk_are_pinned() {
    let many = (0..300).map(|index| file(format!("many/{index:020}"), index.to_string()));
    let rig = Rig::with_disk_size(64 << 20);
    let disk = rig.checked_disk(&rig.import_layers(&[
        tar(many.chain([dir("d").xattr("system.posix_acl_default", acl(1)).xattr("user.a", [7; 200])])),
        tar([file("f", [1; 20_000]), hard_link("g", "f"), symlink("s", [b's'; 99]), file(".wh.d", "")]),
    ]));
    assert_eq!(
        hex::encode(Sha256::digest(fs::read(disk).unwrap())),
        "b2119b482863de79ceadb1e4e57d65618fb2db947816d3f2045c028e2973ebb3"
    );
}

#[test]
fn compression_is_told_from_the_bytes() {
    let layer = tar([file("a", noise(1, 100_000))]);
    let (front, back) = layer.split_at(50_000);
    let zstd = |bytes| zstd::encode_all(bytes, 1).unwrap();
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 0];
    let plain = Rig::new().import_layers(std::slice::from_ref(&layer)).snapshot;
    for blob in
        [gzip(&layer), [gzip(front), gzip(back)].concat(), [skippable, zstd(front), zstd(back)].concat()]
    {
        let mut layout = Layout::of(&[]);
        layout.push(&layer, &blob);
        layout.publish();
        assert_eq!(Rig::new().import(&layout.source()).snapshot, plain);
    }
}

#[test]
fn the_run_configuration_is_the_images_unless_overridden() {
    let mut layout = Layout::of(&[]);
    layout.config["config"] = json!({ "Env": ["A=1", "B=x=y", "A=2", "BARE"], "User": "", "WorkingDir": "/app", "Cmd": null, "Entrypoint": "/run me" });
    layout.publish();
    let env = [("A".into(), "2".into()), ("B".into(), "x=y".into())].into();
    let own = RunConfig {
        env,
        user: None,
        workdir: Some("/app".into()),
        entrypoint: vec!["/run me".into()],
        ..RunConfig::default()
    };
    let mut rig = Rig::new();
    assert_eq!(rig.import(&layout.source()).snapshot.config, own);
    rig.options.user = Some("1000".into());
    assert_eq!(rig.import(&layout.source()).snapshot.config, RunConfig { user: Some("1000".into()), ..own });
}

#[test]
fn a_tag_and_then_the_platform_choose_the_manifest() {
    let mut layout = Layout::of(&[]);
    let mut manifest = |user: &str, os: &str, architecture: &str| {
        layout.config["config"] = json!({ "User": user });
        let mut descriptor = layout.manifest();
        descriptor["platform"] = json!({ "os": os, "architecture": architecture });
        descriptor
    };
    let several = [
        manifest("proof", "unknown", "unknown"),
        manifest("arm", "linux", "arm64"),
        manifest("amd", "linux", "amd64"),
    ];
    let single = manifest("latest", "linux", "amd64");
    let index = layout
        .blob("index.v1+json", json!({ "schemaVersion": 2, "manifests": several }).to_string().as_bytes());
    layout.tag(&[("several", index), ("latest", single)]);

    let user = |source| Rig::new().import(&source).snapshot.config.user.unwrap();
    assert_eq!(user(Source::Layout { dir: layout.dir.path().into(), tag: Some("several".into()) }), "amd");
    assert_eq!(user(layout.source()), "latest");
}
