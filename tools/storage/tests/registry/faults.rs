//! A registry that limits, breaks off and lies, and an import that is killed.

use std::process::Stdio;
use std::time::Duration;

use crate::proxy::{Proxy, Request, answer};
use crate::rig::{Image, Registry, Rig};

struct Scene {
    rig: Rig,
    registry: Registry,
    image: Image,
}

impl Scene {
    fn new() -> Self {
        let rig = Rig::new();
        let (registry, image) = (Registry::start(&rig, &[]), rig.image("app", &[1, 2]));
        registry.push(&image, "app");
        Self { rig, registry, image }
    }

    /// Hands the requests that have `part` in their target to `spoil`, with the registry's host. Returns the
    /// command that imports through it too.
    fn spoil(
        &self,
        part: &str,
        mut spoil: impl FnMut(Request, &str) -> Vec<u8> + Send + 'static,
    ) -> (Proxy, String) {
        let (host, part) = (self.registry.host.clone(), part.to_owned());
        let proxy = Proxy::new(move |request| match request.target.contains(&part) {
            true => spoil(request, &host),
            false => request.forward(&host),
        });
        let import = format!("import {}/app", proxy.host);
        (proxy, import)
    }
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let scene = Scene::new();
    let (proxy, import) = scene.spoil("/manifests/", |_, _| answer("429 Slow\r\nretry-after: 21600", ""));
    scene.rig.assert_refused(&import, "is limiting requests; try again in 21600 s");
    assert_eq!(proxy.seen("/manifests/").len(), 1);

    let date = "429 Slow\r\nretry-after: Wed, 21 Oct 2015 07:28:00 GMT";
    let mut refusals = vec!["429 Slow\r\nretry-after: 1", "503 Busy", date];
    let (proxy, import) = scene.spoil(&scene.image.layers[0], move |request, host| {
        refusals.pop().map_or_else(|| request.forward(host), |refusal| answer(refusal, ""))
    });
    assert_eq!(scene.rig.run(&import)["snapshot"], scene.image.snapshot());
    assert_eq!(proxy.seen(&scene.image.layers[0]).len(), 4);
}

#[test]
fn a_blob_that_keeps_breaking_goes_on_from_where_it_was() {
    let scene = Scene::new();
    let (proxy, import) = scene.spoil(&scene.image.layers[0], |request, host| {
        request.forward(host).into_iter().take(90_000).collect()
    });
    assert_eq!(scene.rig.run(&import)["snapshot"], scene.image.snapshot());
    let requests = proxy.seen(&scene.image.layers[0]);
    assert!(requests.len() >= 7 && requests[1..].iter().all(|request| request.header("range").is_some()));
}

#[test]
fn a_blob_is_resumed_from_a_host_that_ignores_ranges() {
    let scene = Scene::new();
    let mut lengths = vec![usize::MAX, 100_000, 300_000];
    let (_proxy, import) = scene.spoil(&scene.image.layers[0], move |request, host| {
        request.without("range").forward(host).into_iter().take(lengths.pop().unwrap()).collect()
    });
    assert_eq!(scene.rig.run(&import)["snapshot"], scene.image.snapshot());
}

#[test]
fn a_wrong_answer_is_named() {
    let scene = Scene::new();
    let flip = |request: Request, host: &str| {
        let mut answer = request.forward(host);
        let length = answer.len();
        answer[length - 9] ^= 1;
        answer
    };
    let layer = &scene.image.layers[1];
    for ((_proxy, import), cause) in [
        (scene.spoil("/manifests/", flip), "the manifest is damaged"),
        (scene.spoil("/blobs/", flip), "configuration is damaged"),
        (scene.spoil(layer, flip), "a layer is damaged"),
        (scene.spoil(layer, |_, _| answer("404 Gone", "")), "has no blob sha256:"),
        (scene.spoil(layer, |_, _| answer("200 OK", "<html>")), "has 6 bytes of blob"),
        (scene.spoil(layer, |_, _| Vec::new()), "the connection to 127.0.0.1"),
        (scene.spoil(layer, |_, _| answer("307 Moved\r\nlocation: ?again", "")), "redirects in a loop"),
        (scene.spoil("/manifests/", |_, _| answer("200 OK", &" ".repeat(17 << 20))), "over 16 MiB"),
    ] {
        scene.rig.assert_refused(&import, cause);
    }
}

#[test]
fn an_import_that_is_killed_leaves_the_whole_image_or_no_name() {
    let rig = Rig::new();
    let image = rig.image("app", &[1, 2, 3, 4, 5, 6]);
    let (import, expected) = (format!("import {}", image.source), image.snapshot());
    // Each run lives longer than the last, and starts from whatever that one left.
    let mut lifetime = Duration::from_millis(1);
    while rig.run("list")[0].is_null() {
        assert!(lifetime < Duration::from_secs(60), "no import finished");
        let mut child = rig.command(&import).stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(lifetime);
        child.kill().unwrap();
        child.wait().unwrap();
        lifetime = lifetime.mul_f64(1.2);
    }
    assert_eq!(rig.run("list")[0]["snapshot"], expected);
    // This reads and checks every chunk.
    assert!(rig.run("export app raw:disk")["bytes_written"].as_u64() > Some(3_600_000));
}
