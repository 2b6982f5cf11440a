//! Registries that are not on loopback, where certificates are checked and proxies are used.
//!
//! Their name resolves nowhere. Only a proxy on loopback knows it, and leads it to the test's own registry.

use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;

use crate::proxy::{Proxy, Request, answer, reply, tunnel};
use crate::rig::{Image, Registry, Rig, run};

const HOST: &str = "registry.invalid";

/// `server.pem` is for [`HOST`], from the authority in `ours.pem`. `other.pem` is another authority.
fn make_certificates(rig: &Rig) {
    let script = r#"
        new() { name=$1; shift
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                -subj /CN=$name -out $name.pem -keyout $name.key "$@"; }
        new ours; new other
        new server -CA ours.pem -CAkey ours.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:$0"#;
    run(Command::new("sh").args(["-ec", script, HOST]).current_dir(rig.path("")));
}

fn with_tls(rig: &Rig) -> Registry {
    make_certificates(rig);
    let (certificate, key) = (rig.path("server.pem"), rig.path("server.key"));
    Registry::start(rig, &[("HTTP_TLS_CERTIFICATE", &certificate), ("HTTP_TLS_KEY", &key)])
}

fn filled(rig: &Rig, registry: &Registry) -> Image {
    let image = rig.image("app", &[1, 2]);
    registry.push(&image, "app");
    image
}

/// Tunnels lead to the registry, and `plain` answers what is not tunnelled.
fn proxy_to(registry: &Registry, mut plain: impl FnMut(Request) -> Vec<u8> + Send + 'static) -> Proxy {
    let host = registry.host.clone();
    Proxy::with_streams(move |request, client| match request.method.as_str() {
        "CONNECT" => tunnel(client, TcpStream::connect(&host).unwrap()),
        _ => reply(client, plain(request)),
    })
}

fn no_such_page(_: Request) -> Vec<u8> {
    answer("404 Not Found", "")
}

/// The command's report, or its message if it fails.
fn through(proxy: &Proxy, rig: &Rig, authority: &str, arguments: &str) -> Result<Value, String> {
    let url = format!("http://me:secret@{}", proxy.host);
    let mut command = rig.command(arguments);
    command.arg("--json").envs([("HTTPS_PROXY", &*url), ("HTTP_PROXY", &url), ("SSL_CERT_FILE", authority)]);
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn a_trusted_registry_is_pulled_from_and_pushed_to_through_a_proxy() {
    let rig = Rig::new();
    let registry = with_tls(&rig);
    let (image, proxy) = (filled(&rig, &registry), proxy_to(&registry, no_such_page));
    let run = |arguments: String| through(&proxy, &rig, "ours.pem", &arguments).unwrap();
    assert_eq!(run(format!("import {HOST}/app --name app"))["snapshot"], image.snapshot());
    let pushed = run(format!("export app docker://{HOST}/out"));
    run(format!("import {HOST}/out@{}", pushed["digest"].as_str().unwrap()));

    let seen = proxy.seen("");
    assert!(!seen.is_empty());
    for request in seen {
        assert_eq!((&*request.method, &request.target), ("CONNECT", &format!("{HOST}:443")));
        assert_eq!(request.header("proxy-authorization"), Some("Basic bWU6c2VjcmV0"));
    }
}

#[test]
fn a_bad_certificate_is_refused_at_once_with_a_remedy_that_works() {
    let rig = Rig::new();
    let registry = with_tls(&rig);
    let image = filled(&rig, &registry);
    for (authority, host, cause) in [
        ("other.pem", HOST, "an unknown authority signed it"),
        ("ours.pem", "other.invalid", "not valid for name"),
    ] {
        let proxy = proxy_to(&registry, no_such_page);
        let import = format!("import {host}/app");
        let message = through(&proxy, &rig, authority, &import).unwrap_err();
        let remedy = format!("--insecure-registry {host}");
        assert!([cause, "SSL_CERT_FILE", &remedy].iter().all(|part| message.contains(part)), "{message}");
        assert_eq!(proxy.seen("").len(), 1);

        let imported = through(&proxy, &rig, authority, &format!("{import} {remedy}")).unwrap();
        assert_eq!(imported["snapshot"], image.snapshot());
        assert!(proxy.seen("http://").is_empty(), "TLS is used where it is offered");
    }
}

#[test]
fn plain_http_needs_the_flag_and_then_goes_through_the_proxy() {
    let rig = Rig::new();
    make_certificates(&rig);
    let registry = Registry::start(&rig, &[]);
    let (image, host) = (filled(&rig, &registry), registry.host.clone());
    let proxy = proxy_to(&registry, move |request| request.forward(&host));
    let (import, remedy) = (format!("import {HOST}:5000/app"), format!("--insecure-registry {HOST}:5000"));
    let message = through(&proxy, &rig, "ours.pem", &import).unwrap_err();
    assert!(message.contains("does not speak TLS") && message.contains(&remedy), "{message}");
    assert!(proxy.seen("http://").is_empty());

    let imported = through(&proxy, &rig, "ours.pem", &format!("{import} {remedy}")).unwrap();
    assert_eq!(imported["snapshot"], image.snapshot());
    assert_eq!(proxy.seen(&format!("http://{HOST}:5000/v2/app/blobs/")).len(), 3);
}

#[test]
fn loopback_is_reached_without_the_proxy() {
    let rig = Rig::new();
    let registry = with_tls(&rig);
    let (image, proxy) = (filled(&rig, &registry), proxy_to(&registry, no_such_page));
    let imported = through(&proxy, &rig, "other.pem", &format!("import {}/app", registry.host)).unwrap();
    assert_eq!((&imported["snapshot"], proxy.seen("").len()), (&image.snapshot(), 0));
}
