//! Logins, from Docker's `config.json` and the credential helpers that it names.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::reference::{DOCKER_HUB, canonical_host};
use crate::{Error, Result, from_loose_json};

/// A helper may wait for a keyring that nobody will unlock.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// What `docker login` files Docker Hub's login under.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// Not `Debug`, so that it cannot end up in a log.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Login {
    Password {
        user: String,
        password: String,
    },
    /// Exchanged for access tokens, as an OAuth refresh token.
    IdentityToken(String),
    /// Sent as it is.
    RegistryToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    auths: BTreeMap<String, Stored>,
    credhelpers: BTreeMap<String, String>,
    credsstore: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

#[derive(Deserialize)]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// Looks afresh on every call, since helpers hand out passwords that expire.
pub(crate) async fn find(folder: Option<&Path>, host: &str) -> Result<Option<Login>> {
    let Some(path) = folder.map(|folder| folder.join("config.json")) else { return Ok(None) };
    let host = canonical_host(host);
    let failed = |origin: String, reason: String| Error::Credentials { host: host.clone(), origin, reason };
    let in_file = |reason| failed(path.display().to_string(), reason);
    let text = match tokio::fs::read_to_string(&path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // A process that dropped its privileges keeps the `HOME` of the one that started it.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            tracing::warn!("going on without a login for {host}: cannot read {}: {error}", path.display());
            return Ok(None);
        }
        text => text.map_err(|error| in_file(error.to_string()))?,
    };
    let config: Config = match text.trim_start_matches('\u{feff}').trim() {
        "" => Config::default(),
        // The parser's own message may quote a password.
        text => from_loose_json(text.as_bytes()).map_err(|error| match error.line() {
            0 => in_file("`auths`, `credHelpers` or `credsStore` is not as `docker login` writes it".into()),
            line => in_file(format!("it is not valid JSON at line {line}")),
        })?,
    };

    let helper = entry(config.credhelpers, &host).or(config.credsstore).filter(|name| !name.is_empty());
    if let Some(helper) = helper {
        let program = format!("docker-credential-{helper}");
        let key = if host == DOCKER_HUB { DOCKER_HUB_KEY } else { &host };
        if let Some(login) = ask_helper(&program, key).await.map_err(|reason| failed(program, reason))? {
            return Ok(Some(login));
        }
    }
    entry(config.auths, &host).unwrap_or_default().login().map_err(in_file)
}

/// Keys may be URLs. One that is exactly the host wins.
fn entry<T>(mut entries: BTreeMap<String, T>, host: &str) -> Option<T> {
    let exact = entries.remove(host);
    exact.or_else(|| entries.into_iter().find(|(key, _)| canonical_host(key) == host).map(|(_, value)| value))
}

impl Stored {
    fn login(self) -> std::result::Result<Option<Login>, String> {
        Ok(if !self.registrytoken.is_empty() {
            Some(Login::RegistryToken(self.registrytoken))
        } else if !self.identitytoken.is_empty() {
            Some(Login::IdentityToken(self.identitytoken))
        } else if !self.auth.is_empty() {
            // `base64` breaks its output into lines.
            let encoded: String = self.auth.split_whitespace().collect();
            let pair = BASE64_STANDARD.decode(encoded).ok().and_then(|pair| String::from_utf8(pair).ok());
            let (user, password) = (pair.as_deref().and_then(|pair| pair.split_once(':')))
                .ok_or("its `auth` is not USER:PASSWORD in base64")?;
            Some(Login::Password { user: user.into(), password: password.into() })
        } else {
            let Self { username: user, password, .. } = self;
            (!user.is_empty()).then_some(Login::Password { user, password })
        })
    }
}

async fn ask_helper(program: &str, key: &str) -> std::result::Result<Option<Login>, String> {
    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| {
        format!("it cannot be run: {error}; install it, or take it out of Docker's config.json")
    })?;
    if let Some(mut stdin) = child.stdin.take() {
        // A helper that exits without reading has its own say below.
        _ = stdin.write_all(key.as_bytes()).await;
    }
    let output = tokio::time::timeout(HELPER_TIMEOUT, child.wait_with_output())
        .await
        .map_err(|_| "it did not answer in a minute")?
        .map_err(|error| error.to_string())?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
        return if said.contains("credentials not found") {
            Ok(None)
        } else {
            Err(format!("it failed: {said}"))
        };
    }
    let HelperAnswer { username, secret } =
        from_loose_json(&output.stdout).map_err(|_| "its answer is not a login")?;
    Ok(match username.as_str() {
        _ if secret.is_empty() => None,
        "<token>" => Some(Login::IdentityToken(secret)),
        _ => Some(Login::Password { user: username, password: secret }),
    })
}
