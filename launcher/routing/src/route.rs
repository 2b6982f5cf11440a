//! Which sandbox and port a request is meant for, if any.

use aenv_envd_control::AGENT_PORT;
use aenv_transport::same_secret;
use axum::extract::{Query, Request};
use axum::http::header::HOST;
use axum::http::{HeaderMap, Method};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ids::is_id;
use crate::{API_KEY, is_api_path};

pub const SANDBOX_ID: [&str; 2] = ["x-agentenv-sandbox-id", "e2b-sandbox-id"];
pub const SANDBOX_PORT: [&str; 2] = ["x-agentenv-target-port", "e2b-sandbox-port"];
pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

#[derive(Debug, thiserror::Error)]
pub enum BadRoute {
    #[error("/proxy needs the header {0}")]
    Lacks(&'static str),
    #[error("the target port {0:?} is not from 1 to 65535")]
    Port(String),
}

pub struct Route {
    /// If there is none, only a token or a signature says which.
    pub sandbox: Option<String>,
    pub port: u16,
    pub token: Option<String>,
    pub signed: Option<Signed>,
}

impl Route {
    /// `None` leaves it to the API. Under `/proxy`, that prefix is taken off the request.
    pub fn of(request: &mut Request) -> Result<Option<Self>, BadRoute> {
        let token = header(request.headers(), &[ACCESS_TOKEN]);
        if let Some((port, id)) = header(request.headers(), &[HOST.as_str()]).as_deref().and_then(in_host) {
            return Ok(Some(Self { sandbox: Some(id), port, token, signed: Signed::of(request) }));
        }
        let is_explicit = strip_prefix(request);
        let (headers, signed) = (request.headers(), Signed::of(request));
        let (sandbox, port) = (header(headers, &SANDBOX_ID), header(headers, &SANDBOX_PORT));
        let port = match port {
            None if is_explicit => {
                return Err(BadRoute::Lacks(SANDBOX_PORT[0]));
            }
            None => AGENT_PORT,
            Some(text) => {
                (text.parse().ok().filter(|&port| port > 0)).ok_or_else(|| BadRoute::Port(text.clone()))?
            }
        };
        if is_explicit && sandbox.is_none() {
            return Err(BadRoute::Lacks(SANDBOX_ID[0]));
        }
        // Some SDKs send envd's routing headers with API calls too.
        let is_for_api = is_api_path(request.uri().path()) && (port == AGENT_PORT || is_keyed(headers));
        let names_sandbox = sandbox.is_some() || token.is_some() || signed.is_some();
        Ok((is_explicit || (names_sandbox && !is_for_api)).then_some(Self { sandbox, port, token, signed }))
    }

    /// Whether the request shows that its sender has this envd token.
    pub fn proves(&self, secret: &str) -> bool {
        self.token.as_ref().is_some_and(|token| same_secret(secret.as_bytes(), token.as_bytes()))
            || self.signed.as_ref().is_some_and(|signed| signed.is_by(secret))
    }
}

/// The query of a signed file URL, which comes with no headers and may name no sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<String>,
    /// Always set from the method, whatever the query says.
    #[serde(default)]
    reads: bool,
}

impl Signed {
    fn of(request: &Request) -> Option<Self> {
        let Query(signed) =
            Query::try_from_uri(request.uri()).ok().filter(|_| request.uri().path() == "/files")?;
        Some(Self { reads: [Method::GET, Method::HEAD].contains(request.method()), ..signed })
    }

    pub fn is_by(&self, token: &str) -> bool {
        let fields = [self.path.as_str(), if self.reads { "read" } else { "write" }, &self.username, token]
            .into_iter()
            .chain(self.signature_expiration.as_deref());
        let digest = Sha256::digest(fields.collect::<Vec<_>>().join(":"));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        // A `+` that was not escaped in the URL has become a space.
        same_secret(expected.as_bytes(), self.signature.replace(' ', "+").as_bytes())
    }
}

/// `Authorization` does not count, since that may be meant for the guest's server.
fn is_keyed(headers: &HeaderMap) -> bool {
    headers.contains_key(API_KEY)
}

fn header(headers: &HeaderMap, names: &[&str]) -> Option<String> {
    let value = names.iter().find_map(|name| headers.get(*name))?;
    Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
}

/// `PORT-ID.DOMAIN`, whatever the domain, since a proxy in front may know the server by another.
fn in_host(host: &str) -> Option<(u16, String)> {
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    Some((port.parse().ok()?, id.to_ascii_lowercase())).filter(|(_, id)| is_id(id))
}

fn strip_prefix(request: &mut Request) -> bool {
    let rest = request.uri().path_and_query().and_then(|it| it.as_str().strip_prefix("/proxy"));
    let rest = rest.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
    let uri = rest.and_then(|rest| format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).parse().ok());
    uri.map(|uri| *request.uri_mut() = uri).is_some()
}
