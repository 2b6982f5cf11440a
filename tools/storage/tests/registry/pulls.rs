//! Pulls and pushes when nothing goes wrong.

use std::process::Command;

use serde_json::{Value, json};

use crate::proxy::{Proxy, answer};
use crate::rig::{Registry, Rig, run, skopeo_copy};

#[test]
fn every_manifest_and_compression_gives_the_same_image() {
    let rig = Rig::new();
    let (registry, image) = (Registry::start(&rig, &[]), rig.image("app", &[1, 2]));
    let expected = image.snapshot();
    for (name, options) in [("docker", "--format=v2s2"), ("zstd", "--dest-compress-format=zstd")] {
        let (reference, digest) = (format!("{}/{name}:1", registry.host), rig.path("digest"));
        let options = [options, &format!("--digestfile={}", digest.display())];
        skopeo_copy(&options, &image.source, &format!("docker://{reference}"));
        let pinned = format!("{}/{name}@{}", registry.host, std::fs::read_to_string(digest).unwrap());
        for (scheme, reference) in [("", reference), ("docker://", pinned)] {
            let imported = Rig::new().run(&format!("import {scheme}{reference}"));
            assert_eq!((&imported["name"], &imported["snapshot"]), (&json!(reference), &expected));
        }
    }
    rig.assert_refused(&format!("import {}/docker:2", registry.host), "has no image docker:2");
}

#[test]
#[ignore = "needs root"]
fn an_index_from_buildah_leads_to_the_image_for_this_platform() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    rig.write("file", "content");
    let script = r#"
        b() { buildah --root storage --runroot run --storage-driver vfs "$@"; }
        b manifest create all && b manifest create others
        for platform in linux/arm64 windows/amd64 linux/amd64; do
            container=$(b from scratch)
            b copy $container file /$platform
            b config --os ${platform%/*} --arch ${platform#*/} $container
            b commit $container $platform
            b manifest add all containers-storage:localhost/$platform
            [ $platform = linux/amd64 ] || b manifest add others containers-storage:localhost/$platform
            b push --tls-verify=false localhost/$platform docker://$0/$platform
        done
        b manifest push --all --tls-verify=false all docker://$0/all
        b manifest push --all --tls-verify=false --format v2s2 others docker://$0/others"#;
    run(Command::new("sh")
        .args(["-ec", script, &registry.host])
        .current_dir(rig.path(""))
        .env("NO_PROXY", "*"));

    let import = |name| format!("import {}/{name}", registry.host);
    rig.assert_refused(&import("others"), "the image is for linux/arm64, windows/amd64");
    rig.assert_refused(&import("windows/amd64"), "the image is for windows/amd64");
    assert_eq!(rig.run(&import("all"))["snapshot"], rig.run(&import("linux/amd64"))["snapshot"]);
}

#[test]
fn a_derived_image_does_not_download_its_base() {
    let rig = Rig::new();
    let (registry, derived) = (Registry::start(&rig, &[]), rig.image("derived", &[1, 2]));
    rig.run(&format!("import {}", rig.image("base", &[1]).source));
    registry.push(&derived, "derived");
    let proxy = Proxy::to(&registry.host);
    rig.run(&format!("import {}/derived", proxy.host));
    assert_eq!(derived.layers.iter().map(|layer| proxy.seen(layer).len()).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_short_name_comes_from_the_first_mirror_that_has_it() {
    let rig = Rig::new();
    let (registry, image) = (Registry::start(&rig, &[]), rig.image("app", &[1]));
    registry.push(&image, "hub/library/debian:12");
    let broken = Proxy::new(|_| answer("500 Broken", ""));
    let mirrors = format!("http://{0},http://{1},http://{1}/hub", broken.host, registry.host);
    run(rig.command("import debian:12 --mirrors-only").env("AENV_REGISTRY_MIRRORS", mirrors));
    let listed = &rig.run("list")[0];
    assert_eq!((&listed["name"], &listed["snapshot"]), (&json!("debian:12"), &image.snapshot()));
    rig.assert_refused("import debian:13 --mirrors-only", "docker.io has no mirror");
}

#[test]
fn the_registry_is_asked_for_what_its_mirror_lacks() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    registry.push(&rig.image("app", &[1]), "app");
    let mirror = Proxy::new(|_| answer("404 Not Found", ""));
    rig.run(&format!("import {0}/app --registry-mirror {0}=http://{1}", registry.host, mirror.host));
    assert_eq!(mirror.seen("/manifests/latest").len(), 1);
}

#[test]
fn a_registry_on_loopback_may_speak_tls() {
    let rig = Rig::new();
    let (certificate, key) = crate::logins::certificate(&rig);
    let registry = Registry::start(&rig, &[("HTTP_TLS_CERTIFICATE", &certificate), ("HTTP_TLS_KEY", &key)]);
    let image = rig.image("app", &[1]);
    registry.push(&image, "app");
    assert_eq!(rig.run(&format!("import {}/app", registry.host))["snapshot"], image.snapshot());
}

#[test]
fn progress_comes_as_json_and_a_source_from_afar_is_never_a_file() {
    let rig = Rig::new();
    let (registry, image) = (Registry::start(&rig, &[]), rig.image("app", &[1, 2]));
    registry.push(&image, "app");
    rig.assert_refused(&format!("import --registry-only {}", image.source), "not a valid image reference");
    rig.assert_refused("import --registry-only --mirrors-only oci:app", "docker.io has no mirror");

    let command = format!("import --registry-only --progress json {}/app --name mine", registry.host);
    let output = run(&mut rig.command(&command));
    let events: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [progress @ .., last, done] = &events[..] else { panic!("{output}") };
    assert!(progress.is_sorted_by_key(|event| event["done_bytes"].as_u64()) && progress[0]["layer"] == 1);
    let total = &last["total_bytes"];
    assert_eq!(
        *last,
        json!({ "event": "progress", "done_bytes": total, "total_bytes": total, "layer": 2, "layers": 2 })
    );
    assert_eq!(
        [&done["event"], &done["name"], &done["snapshot"]],
        [&json!("done"), &json!("mine:default"), &image.snapshot()]
    );
    assert!(done["bytes_stored"].as_u64() > Some(1_200_000));
}

#[test]
fn an_overlaybd_image_shows_progress_in_place_and_from_a_layout() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    rig.run(&format!("import {}", rig.image("app", &[1, 2]).source));
    let (remote, local) =
        (format!("docker://{}/stock", registry.host), format!("oci:{}", rig.path("out").display()));
    rig.run(&format!("export app {remote} --overlaybd"));
    skopeo_copy(&["--preserve-digests"], &remote, &local);
    for (source, at_least) in [(remote, 2), (local, 3)] {
        let output = run(&mut rig.command(&format!("import --progress json {source}")));
        let events: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let [progress @ .., _done] = &events[..] else { panic!("{output}") };
        let bytes: Vec<_> = progress.iter().map(|event| event["done_bytes"].as_u64().unwrap()).collect();
        assert!(bytes.len() >= at_least && bytes[0] == 0 && bytes.is_sorted(), "{output}");
        let last = progress.last().unwrap();
        assert_eq!((&last["done_bytes"], &last["layer"]), (&last["total_bytes"], &json!(2)));
        assert!(bytes[bytes.len() - 1] > 1_200_000);
    }
}

#[test]
fn an_overlaybd_image_whose_copy_lost_its_annotations_is_not_taken_for_files() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    rig.run(&format!("import {}", rig.image("app", &[1, 2]).source));
    let remote = format!("docker://{}/stock", registry.host);
    rig.run(&format!("export app {remote} --overlaybd"));
    let copy = |options: &[&str], kind: &str| {
        let local = format!("{kind}:{}", rig.path(kind).display());
        skopeo_copy(options, &remote, &local);
        format!("import {local} --name copy")
    };
    rig.assert_refused(&copy(&[], "docker-archive"), "skopeo copy --preserve-digests");

    rig.run(&copy(&["--preserve-digests"], "oci"));
    assert_eq!(rig.run("export copy oci:out")["digest"], rig.run("export app oci:out")["digest"]);
}

#[test]
fn an_export_keeps_its_configuration_and_the_other_tags_of_a_layout() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    rig.run(&format!("import {}", rig.image("app", &[1, 2]).source));
    let pushed = rig.run(&format!("export app docker://{}/out:1", registry.host));
    skopeo_copy(
        &[],
        &format!("docker://{}/out:1", registry.host),
        &format!("oci:{}:pulled", rig.path("out").display()),
    );
    assert_eq!(rig.run("export app oci:out:direct")["digest"], pushed["digest"]);
    assert_eq!(rig.run("import oci:out:pulled")["snapshot"], rig.run("import oci:out:direct")["snapshot"]);

    let config =
        run(Command::new("skopeo").args(["inspect", "--config", "oci:out:direct"]).current_dir(rig.path("")));
    let expected = json!({ "Env": ["A=b"], "WorkingDir": "/app", "User": "7" });
    assert_eq!(serde_json::from_str::<Value>(&config).unwrap()["config"], expected);
    rig.assert_refused("export app oci:.", "is not an OCI layout");
    rig.assert_refused("export app oci:out:v1!", "letters and digits");
    rig.run("export app oci:out:example.com/a--b:1.0");
}
