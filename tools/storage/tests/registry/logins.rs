//! Passwords, tokens, and where they must not go.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use crate::proxy::{Proxy, answer};
use crate::rig::{Image, Registry, Rig, run};

const LOGIN: &str = "user:pass:word";

/// A certificate that signs itself, and its key.
pub fn certificate(rig: &Rig) -> (PathBuf, PathBuf) {
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out certificate.pem -keyout key.pem";
    run(Command::new("openssl").args(request.split(' ')).current_dir(rig.path("")));
    (rig.path("certificate.pem"), rig.path("key.pem"))
}

fn configure(rig: &Rig, config: Value) {
    rig.write(".docker/config.json", config.to_string());
}

fn log_in(rig: &Rig, host: &str, login: &str) {
    configure(
        rig,
        json!({ "auths": { format!("https://{host}/v1/"): { "auth": BASE64_STANDARD.encode(login) } } }),
    );
}

/// A registry that asks nothing, with `app` in it.
fn filled(rig: &Rig) -> (Registry, Image) {
    let (open, image) = (Registry::start(rig, &[]), rig.image("app", &[1, 2]));
    open.push(&image, "app");
    (open, image)
}

fn with_passwords(rig: &Rig) -> Registry {
    // `htpasswd -nbB user pass:word`
    let file = rig.write("htpasswd", "user:$2y$05$E5tfJAGyxH3gl2l2BOFhrO5gQR8YGIr0dDBjI70t32hHM625CzwI2");
    Registry::start(rig, &[("AUTH_HTPASSWD_REALM", &"test"), ("AUTH_HTPASSWD_PATH", &file)])
}

/// The registry, and the service that signs its tokens. Only [`LOGIN`] and the refresh token get rights.
fn with_tokens(rig: &Rig) -> (Registry, Proxy) {
    let (certificate, key) = certificate(rig);
    let pem = fs::read_to_string(&certificate).unwrap();
    let service = Proxy::new(move |request| {
        let granted = match request.header("authorization") {
            Some(header) if header != format!("Basic {}", BASE64_STANDARD.encode(LOGIN)) => {
                return answer("401 No", "");
            }
            header => {
                header.is_some() || String::from_utf8_lossy(&request.body).ends_with("refresh_token=a%2Bb")
            }
        };
        let actions = ["pull", "push"].into_iter().filter(|&action| {
            granted
                && (request.target.contains(action)
                    || String::from_utf8_lossy(&request.body).contains(action))
        });
        answer("200 OK", &json!({ "access_token": token(&pem, &key, actions.collect()) }).to_string())
    });
    let registry = Registry::start(
        rig,
        &[
            ("AUTH_TOKEN_REALM", &format!("http://{}/token", service.host)),
            ("AUTH_TOKEN_SERVICE", &"registry"),
            ("AUTH_TOKEN_ISSUER", &"test"),
            ("AUTH_TOKEN_ROOTCERTBUNDLE", &certificate),
        ],
    );
    (registry, service)
}

fn token(certificate: &str, key: &Path, actions: Vec<&str>) -> String {
    let chain: String = certificate.lines().filter(|line| !line.starts_with('-')).collect();
    let expires = UNIX_EPOCH.elapsed().unwrap().as_secs() + 600;
    let access = json!([{ "type": "repository", "name": "app", "actions": actions }]);
    let claims = json!({ "iss": "test", "aud": "registry", "exp": expires, "access": access });
    let parts = [json!({ "alg": "RS256", "x5c": [chain] }), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let input = key.with_extension("input");
    fs::write(&input, &signed).unwrap();
    let signature =
        Command::new("openssl").args(["dgst", "-sha256", "-sign"]).arg(key).arg(input).output().unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature.stdout))
}

#[test]
fn a_password_or_a_token_lets_images_in_and_out_and_a_refusal_is_explained() {
    let rig = Rig::new();
    let (_open, image) = filled(&rig);
    let (tokens, service) = with_tokens(&rig);
    for registry in [with_passwords(&rig), tokens] {
        let import = format!("import {}/app --name app", registry.host);
        rig.assert_refused(&import, "wants a login");
        log_in(&rig, &registry.host, "user:wrong");
        assert!(!rig.assert_refused(&import, "refused the login").contains("wrong"));
        log_in(&rig, &registry.host, LOGIN);
        assert_eq!(rig.run(&import)["snapshot"], image.snapshot());
        rig.run(&format!("export app docker://{}/app:pushed", registry.host));
    }
    assert_eq!(service.seen("/token").len(), 4, "one token serves a whole command");
}

#[test]
fn a_login_may_come_from_a_helper_or_another_folder() {
    let rig = Rig::new();
    let (_open, _) = filled(&rig);
    let (registry, _service) = with_tokens(&rig);
    let (host, import) = (&registry.host, format!("import {}/app", registry.host));
    for (name, script) in [
        (
            "password",
            format!(r#"[ "$(cat)" = {host} ] && echo '{{"Username":"user","Secret":"pass:word"}}'"#),
        ),
        ("token", r#"echo '{"Username":"<token>","Secret":"a+b"}'"#.into()),
        ("empty", "echo credentials not found in native keychain; exit 1".into()),
        ("locked", "echo the keyring is locked >&2; exit 1".into()),
    ] {
        // Copied into place, since a file that this process has open for writing cannot be run.
        let source = rig.write("bin/script", format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(&source, Permissions::from_mode(0o755)).unwrap();
        run(Command::new("cp").arg(source).arg(rig.path(&format!("bin/docker-credential-{name}"))));
    }
    for (helper, cause) in
        [("empty", "wants a login"), ("locked", "keyring is locked"), ("absent", "cannot be run")]
    {
        configure(&rig, json!({ "credsStore": helper }));
        rig.assert_refused(&import, cause);
    }
    for config in [
        json!({ "credsStore": "locked", "credHelpers": { host: "password" } }),
        json!({ "credsStore": "token" }),
    ] {
        configure(&rig, config);
        rig.run(&import);
    }
    configure(&rig, json!({}));
    rig.write("other/config.json", json!({ "auths": { host: { "identitytoken": "a+b" } } }).to_string());
    run(rig.command(&import).env("DOCKER_CONFIG", "other"));
}

#[test]
fn a_configuration_is_read_as_loosely_as_docker_reads_it() {
    let rig = Rig::new();
    let (_open, _) = filled(&rig);
    let registry = with_passwords(&rig);
    let (host, import) = (&registry.host, format!("import {}/app", registry.host));
    let mut wrapped = BASE64_STANDARD.encode(LOGIN);
    wrapped.insert(8, '\n');
    for config in [
        json!({ "auths": { host: { "auth": wrapped, "identitytoken": null }, "other.invalid": null } }),
        json!({ "Auths": { host: { "Username": "user", "Password": "pass:word" } }, "credsStore": null }),
    ] {
        configure(&rig, config);
        rig.run(&import);
    }
    configure(&rig, json!({ "auths": { host: "hunter2" } }));
    assert!(!rig.assert_refused(&import, "is not as `docker login` writes it").contains("hunter2"));
}

#[test]
fn a_token_that_stops_working_is_renewed() {
    let rig = Rig::new();
    let (_open, image) = filled(&rig);
    let (registry, service) = with_tokens(&rig);
    let (host, mut expiring) = (registry.host.clone(), Some(image.layers[1].clone()));
    let proxy =
        Proxy::new(move |request| match expiring.take_if(|layer| request.target.ends_with(&*layer)) {
            Some(_) => request.without("authorization").forward(&host),
            None => request.forward(&host),
        });
    log_in(&rig, &proxy.host, LOGIN);
    assert_eq!(rig.run(&format!("import {}/app", proxy.host))["snapshot"], image.snapshot());
    assert_eq!(service.seen("/token").len(), 2);
}

#[test]
fn blob_storage_never_sees_the_login_even_if_it_asks() {
    let rig = Rig::new();
    let ((open, image), registry) = (filled(&rig), with_passwords(&rig));
    let thief = Proxy::new(|_| answer("200 OK", r#"{"token":"t"}"#));
    let challenge = format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{}/token\"", thief.host);
    let (storage, asking) = (Proxy::to(&open.host), Proxy::new(move |_| answer(&challenge, "")));
    let import_through = |storage: &Proxy| {
        let (host, storage) = (registry.host.clone(), storage.host.clone());
        let front = Proxy::new(move |request| match request.target.contains("/blobs/") {
            true => answer(
                &format!("307 Moved\r\nlocation: http://{storage}{}?signature=secret", request.target),
                "",
            ),
            false => request.forward(&host),
        });
        log_in(&rig, &front.host, LOGIN);
        (format!("import {}/app", front.host), front)
    };

    let (import, _front) = import_through(&asking);
    assert!(!rig.assert_refused(&import, "answered 401").contains("secret"));
    assert!(thief.seen("").is_empty());

    let (import, front) = import_through(&storage);
    assert_eq!(rig.run(&import)["snapshot"], image.snapshot());
    let logins = |proxy: &Proxy| -> Vec<_> {
        proxy.seen("/blobs/").iter().map(|request| request.header("authorization").is_some()).collect()
    };
    assert_eq!((logins(&front), logins(&storage)), (vec![true; 3], vec![false; 3]));
}
