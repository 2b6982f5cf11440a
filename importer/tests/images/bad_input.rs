//! Each bad image is refused with its cause, and sets no name.

use std::fs;

use aenv_importer::Source;
use tar::EntryType;

use crate::layers::{dir, file, hard_link, node, noise, symlink, tar};
use crate::layout::{Layout, gzip};
use crate::rig::Rig;

fn layer() -> Vec<u8> {
    tar([file("a", noise(1, 2048)), file("b", noise(2, 600_000))])
}

fn flipped(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    bytes[offset] ^= 1;
    bytes
}

#[test]
fn a_damaged_blob_is_named_by_its_digest_whatever_it_breaks() {
    let compressed = gzip(&layer());
    for (blob, damaged, cause) in [
        (layer(), flipped(layer(), 1000), "its digest is"),
        (layer(), flipped(layer(), 0), "its digest is"),
        (layer(), layer()[..5000].into(), "cut short at 5000 bytes"),
        (layer(), [layer(), vec![0]].concat(), "too long"),
        (compressed.clone(), flipped(compressed.clone(), 300_000), "its digest is"),
    ] {
        let mut layout = Layout::of(&[]);
        layout.push(&layer(), &blob);
        layout.publish();
        let (rig, path) = (Rig::new(), layout.path_of(&layout.layers[0]));
        fs::write(&path, damaged).unwrap();
        rig.assert_refused(&layout.source(), cause);

        fs::write(&path, blob).unwrap();
        assert!(rig.import(&layout.source()).layers[0].converted.is_some(), "the damaged layer was kept");
    }
}

#[test]
fn a_layer_cannot_pass_for_another() {
    let mut impostor = Layout::of(&[]);
    impostor.push(&layer(), &tar([file("other", "x")]));
    impostor.publish();
    let rig = Rig::new();
    rig.assert_refused(&impostor.source(), "uncompressed tar is damaged");
    assert!(rig.import_layers(&[layer()]).layers[0].converted.is_some());
}

#[test]
fn a_damaged_rootfs_is_noticed_without_a_digest() {
    let mut wiped = layer();
    wiped[2560..3072].fill(0);
    let rig = Rig::new();
    for (bytes, cause) in [
        (Vec::new(), "cut short"),
        (layer()[..100].into(), "cut short"),
        (layer()[..2560].into(), "cut short"),
        (layer()[..9000].into(), "cut short"),
        (gzip(&layer())[..9000].into(), "cut short"),
        (zstd::encode_all(&*layer(), 1).unwrap()[..9000].into(), "cut short"),
        (flipped(gzip(&layer()), 300_000), "cannot be read or decompressed"),
        (flipped(layer(), 2560), "wrong checksum"),
        (wiped, "end marker"),
        (noise(3, 5000), "not a tar"),
        (b"\xfd7zXZ\0".into(), "cut short"),
        ([layer(), vec![0; 65 << 20]].concat(), "64 MiB or more after it"),
    ] {
        rig.assert_refused(&rig.rootfs(&bytes), cause);
    }
    rig.assert_refused(&Source::Rootfs(rig.dir.path().into()), "not a regular file");
    rig.assert_refused(&Source::Rootfs(rig.dir.path().join("absent")), "No such file");
}

#[test]
fn an_impossible_entry_is_named() {
    let sparse = |map| file("s", "ab").pax("GNU.sparse.size", "9").pax("GNU.sparse.map", map);
    let rig = Rig::with_disk_size(64 << 20);
    for (items, cause) in [
        (vec![hard_link("a", "../../etc/passwd")], r#"cannot add "a": it is a hard link to"#),
        (vec![dir("d"), hard_link("a", "d")], "a hard link to a directory"),
        (vec![symlink("a", "b"), symlink("b", "a"), file("a/c", "")], "loop of symlinks"),
        (vec![file("a/..", "")], "replace the root"),
        (vec![file("n".repeat(256), "")], "over 255 bytes"),
        (vec![file("d/".repeat(3000) + "f", "")], "directories deep"),
        (vec![symlink("a", "")], "target is empty"),
        (vec![file("a", "").xattr("user.a", [1; 5000])], "4 KiB of extended attributes"),
        (vec![file("a", "").xattr("system.posix_acl_access", "nonsense")], "access control list"),
        (vec![file("a", "").pax("uid", "5000000000")], "bad owner"),
        (vec![file("a", "").pax("comment", vec![b'x'; 2 << 20])], "over 1 MiB"),
        (vec![file("a", "").pax("size", u64::MAX.to_string())], "unpacks to more than 64 MiB"),
        (vec![file("s", "").pax("GNU.sparse.size", u64::MAX.to_string())], "16 TiB"),
        (vec![sparse("5,1,0,1")], "sparse map"),
        (vec![sparse("8,2")], "sparse map"),
        (vec![node(EntryType::new(b'M'), "a")], "unknown type 'M'"),
        (vec![file("a", vec![1; 60 << 20])], "the disk is full"),
        ((0..9000).map(|index| file(index.to_string(), "")).collect(), "no free inode"),
    ] {
        rig.assert_refused(&rig.rootfs(&tar(items)), cause);
    }
}

#[test]
fn a_bad_description_is_named() {
    let refused = |spoil: fn(&mut Layout), cause| {
        let mut layout = Layout::of(&[layer()]);
        spoil(&mut layout);
        layout.publish();
        Rig::new().assert_refused(&layout.source(), cause);
    };
    refused(|layout| layout.config["os"] = "windows".into(), "windows/amd64");
    refused(|layout| layout.config["architecture"] = "arm64".into(), "linux/arm64");
    refused(|layout| layout.config["rootfs"] = 1.into(), "configuration is not valid");
    refused(|layout| layout.config = serde_json::json!({}), "not a container image");
    refused(|layout| layout.config["padding"] = " ".repeat(17 << 20).into(), "over 16 MiB");
    refused(|layout| layout.layers[0]["mediaType"] = "a/b.tar+gzip+encrypted".into(), "encrypted layers");
    refused(|layout| layout.layers.clear(), "the manifest has 0 layers");
    refused(|layout| layout.layers[0]["digest"] = "sha256:../../index.json".into(), "manifest is not valid");
    refused(|layout| fs::remove_file(layout.path_of(&layout.layers[0])).unwrap(), "No such file");

    let (rig, layout) = (Rig::new(), Layout::of(&[layer()]));
    rig.assert_refused(
        &Source::Layout { dir: layout.dir.path().into(), tag: Some("v2".into()) },
        "tags are: latest",
    );
    rig.assert_refused(&Source::Layout { dir: rig.dir.path().into(), tag: None }, "not an OCI layout");
    Rig::with_disk_size(4096).assert_refused(&layout.source(), "disk size");

    let manifest = layout.path_of(&layout.manifest());
    fs::write(&manifest, flipped(fs::read(&manifest).unwrap(), 20)).unwrap();
    rig.assert_refused(&layout.source(), "the manifest is damaged");
}
