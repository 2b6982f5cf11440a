//! `import --from-file`.

use serde_json::{Value, json};

use crate::proxy::Proxy;
use crate::rig::{Registry, Rig, skopeo_copy};

fn counts(report: &Value) -> [u64; 3] {
    ["imported", "skipped", "failed"].map(|count| report[count].as_u64().unwrap())
}

#[test]
fn a_list_shares_layers_goes_past_failures_and_resumes() {
    let rig = Rig::new();
    let registry = Registry::start(&rig, &[]);
    let images = [2, 3, 4, 5].map(|task| rig.image(&format!("task-{task}"), &[1, task]));
    (0..3).for_each(|index| registry.push(&images[index], &format!("task:{index}")));
    let proxy = Proxy::to(&registry.host);
    let host = &proxy.host;
    let list = format!(
        "\u{feff}# tasks\r\n{host}/task:3 late\r\n\r\n {host}/task:0\t\r\n{host}/task:1  one # x\r\n"
    );
    rig.write("list", format!("{list}docker://{host}/task:2 two"));

    let output = rig.command("import --from-file list --json").output().unwrap();
    let (report, message) =
        (serde_json::from_slice(&output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert!(!output.status.success());
    assert!(
        message.lines().last().unwrap().starts_with(&format!("  line 2: {host}/task:3 late: ")),
        "{message}"
    );
    assert_eq!((counts(&report), &report["layers_converted"]), ([3, 0, 1], &json!(4)));
    assert_eq!(proxy.seen(&images[0].layers[0]).len(), 1);

    registry.push(&images[3], "task:3");
    let asked = proxy.seen("/manifests/").len();
    assert_eq!(counts(&rig.run("import --from-file list")), [1, 3, 0]);
    assert_eq!(proxy.seen("/manifests/").len(), asked + 1);
    assert_eq!(rig.run("list").as_array().unwrap().len(), 4);
}

#[test]
fn an_entry_is_finished_only_while_its_source_options_and_name_agree() {
    let rig = Rig::new();
    let (first, second) = (rig.image("first", &[1]), rig.image("second", &[2]));
    let imported = |options: &str| counts(&rig.run(&format!("import --from-file list{options}")))[0];
    rig.write("list", format!("{} app", first.source));
    assert_eq!([imported(""), imported(""), imported(" --refresh"), imported(" --user 9")], [1, 0, 1, 1]);
    assert_eq!([imported(""), imported("")], [1, 0]);

    rig.run(&format!("import {} --name app", second.source));
    assert_eq!(imported(""), 1);
    rig.write("list", format!("{} app", second.source));
    assert_eq!(imported(""), 1);
    assert_eq!(rig.run("list")[0]["snapshot"], second.snapshot());
}

#[test]
fn an_archive_is_named_after_the_image_in_it() {
    let rig = Rig::new();
    let source = rig.image("app", &[1]).source;
    for kind in ["docker-archive", "oci-archive"] {
        skopeo_copy(&[], &source, &format!("{kind}:{}:team/{kind}:1", rig.path(kind).display()));
        assert_eq!(rig.run(&format!("import {kind}:{kind}"))["name"], format!("team/{kind}:1"));
    }
}

#[test]
fn archives_that_turn_out_to_have_one_name_are_a_failure() {
    let rig = Rig::new();
    for (file, seed) in [("a", 1), ("b", 2)] {
        let to = format!("docker-archive:{}:task:latest", rig.path(file).display());
        skopeo_copy(&[], &rig.image(&format!("image-{file}"), &[seed]).source, &to);
    }
    rig.write("list", "docker-archive:a\ndocker-archive:b");
    let output = rig.command("import --from-file list --jobs 1").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    assert!(message.contains("line 2: docker-archive:b: line 1 gives the name"), "{message}");
}
