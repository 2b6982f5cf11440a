//! Every way of packing one image gives the same disk.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use aenv_importer::Source;
use serde_json::json;

use crate::layers::{file, noise, symlink, tar};
use crate::layout::{Layout, gzip};
use crate::rig::{Rig, read_file, run};

/// With an empty layer and a repeated one.
fn layers() -> Vec<Vec<u8>> {
    let repeated = tar([file("a", "again")]);
    vec![repeated.clone(), tar([file("a", noise(1, 300_000))]), tar([]), repeated]
}

fn compressions(bytes: &[u8]) -> [Vec<u8>; 5] {
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip2.write_all(bytes).unwrap();
    let (zstd, xz) = (zstd::encode_all(bytes, 1).unwrap(), liblzma::encode_all(bytes, 0).unwrap());
    [bytes.into(), gzip(bytes), zstd, xz, bzip2.finish().unwrap()]
}

fn source(kind: &str, path: &Path) -> Source {
    format!("{kind}:{}", path.display()).parse().unwrap()
}

#[test]
fn skopeos_archives_are_read_compressed_or_not_and_refused_when_cut() {
    let layout = Layout::of(&layers());
    let expected = Rig::new().import(&layout.source()).snapshot;
    for (kind, other) in [("oci-archive", "docker-archive"), ("docker-archive", "oci-archive")] {
        let path = layout.dir.path().join(kind);
        let (from, to) = (layout.source().to_string(), format!("{kind}:{}:team/app:1", path.display()));
        run(Command::new("skopeo").args(["--insecure-policy", "copy", &from, &to]));
        for wrong in [other, "rootfs"] {
            Rig::new().assert_refused(&source(wrong, &path), &format!("use {kind}:"));
        }
        for bytes in compressions(&fs::read(&path).unwrap()) {
            let rig = Rig::new();
            fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
            rig.assert_refused(&source(kind, &path), "cut short");
            fs::write(&path, bytes).unwrap();
            assert_eq!(rig.import(&source(kind, &path)).snapshot, expected);
        }
    }
}

#[test]
fn a_docker_archive_of_several_images_needs_a_tag() {
    let (rig, layout) = (Rig::new(), Layout::of(&layers()));
    let paths = ["0/layer.tar", "1/layer.tar", "2/layer.tar", "3/layer.tar"];
    let manifest = json!([
        { "Config": "c.json", "RepoTags": ["app:1"], "Layers": paths },
        { "Config": "c.json", "RepoTags": ["swapped:1"], "Layers": [paths[1], paths[0], paths[2], paths[3]] },
        { "Config": "c.json", "RepoTags": ["outside:1"], "Layers": ["out", "out", "out", "out"] },
    ]);
    let stored = paths.iter().zip(layers()).take(3).map(|(path, layer)| file(path, gzip(&layer)));
    let archive = tar(stored.chain([
        symlink(paths[3], "../0/layer.tar"),
        symlink("out", "/etc/passwd"),
        file("./c.json", layout.config.to_string()),
        file("./manifest.json", manifest.to_string()),
    ]));
    let path = rig.dir.path().join("saved.tar");
    fs::write(&path, archive).unwrap();

    let tagged = |tag: Option<&str>| Source::DockerArchive { path: path.clone(), tag: tag.map(Into::into) };
    rig.assert_refused(&tagged(None), "its tags are: app:1, swapped:1");
    rig.assert_refused(&tagged(Some("app")), "no tag \"app\"");
    rig.assert_refused(&tagged(Some("swapped:1")), "uncompressed tar is damaged");
    rig.assert_refused(&tagged(Some("outside:1")), "has no \"out\"");
    let imported = rig.import(&tagged(Some("docker.io/library/app:1")));
    assert_eq!(imported.snapshot, Rig::new().import(&layout.source()).snapshot);
}

#[test]
fn a_layer_may_have_any_compression_that_docker_reads() {
    let layer = tar([file("a", noise(1, 100_000))]);
    let expected = Rig::new().import_layers(std::slice::from_ref(&layer)).snapshot;
    for blob in compressions(&layer).into_iter().chain([[gzip(&layer), vec![0; 300_000]].concat()]) {
        let mut layout = Layout::of(&[]);
        layout.push(&layer, &blob);
        layout.publish();
        assert_eq!(Rig::new().import(&layout.source()).snapshot, expected);
    }
}

#[test]
fn attestations_and_odd_configurations_do_not_get_in_the_way() {
    let mut layout = Layout::of(&layers());
    let expected = Rig::new().import(&layout.source()).snapshot;
    layout.config["config"] = json!({ "Env": null, "Cmd": "sh", "Volumes": [], "User": "" });
    layout.config["history"] = json!(null);
    let mut attestation = layout.blob("manifest.v1+json", b"not an image");
    attestation["annotations"] = json!({ "vnd.docker.reference.type": "attestation-manifest" });
    let mut signature = layout.blob("manifest.v1+json", b"nor this");
    signature["artifactType"] = "application/vnd.dev.sigstore.bundle.v0.3+json".into();
    let index = json!({ "schemaVersion": 2, "manifests": [attestation, signature, layout.manifest()] });
    layout.tag(&[("latest", layout.blob("index.v1+json", index.to_string().as_bytes()))]);
    let found = Rig::new().import(&layout.source()).snapshot;
    assert_eq!((found.disks, found.config.cmd, found.config.user), (expected.disks, vec!["sh".into()], None));
}

#[test]
fn an_image_may_have_as_many_layers_as_docker_allows() {
    let layer = |index: usize| tar([file("last", index.to_string()), file(format!("d/{index}"), "x")]);
    let rig = Rig::with_disk_size(64 << 20);
    rig.assert_refused(&Layout::of(&vec![layer(0); 256]).source(), "256 layers, and the limit is 255");
    let disk =
        rig.checked_top(&rig.import_layers(&(0..127).map(layer).collect::<Vec<_>>()).snapshot.disks[0]);
    assert_eq!(["/last", "/d/0", "/d/126"].map(|path| read_file(&disk, path)), ["126", "x", "x"]);
}

#[test]
fn a_configurations_fields_may_be_in_any_case() {
    let mut layout = Layout::of(&[]);
    layout.config["config"] = json!({ "env": ["Path=/Opt"], "workingDir": "/App", "USER": "Me" });
    layout.publish();
    let config = Rig::new().import(&layout.source()).snapshot.config;
    assert_eq!(config.env.into_iter().collect::<Vec<_>>(), [("Path".into(), "/Opt".into())]);
    assert_eq!((config.workdir, config.user), (Some("/App".into()), Some("Me".into())));
}

#[test]
fn a_manifest_may_have_null_for_no_layers() {
    let layout = Layout::of(&[]);
    let expected = Rig::new().import(&layout.source()).snapshot;
    let config = layout.blob("config.v1+json", layout.config.to_string().as_bytes());
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": null });
    layout.tag(&[("latest", layout.blob("manifest.v1+json", manifest.to_string().as_bytes()))]);
    assert_eq!(Rig::new().import(&layout.source()).snapshot, expected);
}

#[test]
fn of_images_that_no_tag_tells_apart_none_is_guessed() {
    let rig = Rig::new();
    let both = source("oci", &rig.dir.path().join("both"));
    for content in ["first", "second"] {
        let layout = Layout::of(&[tar([file("a", content)])]);
        let copy = ["--insecure-policy", "copy", &layout.source().to_string(), &both.to_string()];
        run(Command::new("skopeo").args(copy));
    }
    rig.assert_refused(&both, "several images that no tag tells apart");
}
