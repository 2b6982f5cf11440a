//! One request and its answer, with both bodies streamed, and the connection that they may turn into.
//!
//! Each request gets a connection of its own inside the sandbox's namespace, so none can outlive its VM.
//! If the VM ends mid-stream the client's connection is aborted, and it then asks `/health` why.

use std::io;

use aenv_routing::{API_KEY, SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN};
use aenv_vmm::{AGENT_PORT, Guest};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONNECTION, EXPECT, HOST, PROXY_AUTHORIZATION, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use futures::FutureExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::dial;
use crate::key::Keys;
use crate::sandbox::{Network, Visit};

/// What hyper may hold of one stream in one direction. Its default is six times this.
const MAX_BUFFER: usize = 64 << 10;

pub struct Target<'a> {
    pub guest: Guest,
    pub network: &'a Network,
    pub port: u16,
    pub visit: Visit,
}

pub async fn exchange(target: Target<'_>, keys: &Keys, mut request: Request) -> io::Result<Response> {
    let Target { guest, network, port, visit } = target;
    let stream = TokioIo::new(dial::for_http(&guest, network, port).await?);
    let handshake = hyper::client::conn::http1::Builder::new().max_buf_size(MAX_BUFFER).handshake(stream);
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let visit = std::sync::Arc::new(visit);
    let held = visit.clone();
    tokio::spawn(connection.with_upgrades().inspect(|_| drop(held)));

    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.version_mut() = Version::HTTP_11;
    let client = request.extensions_mut().remove::<OnUpgrade>().filter(|_| port != AGENT_PORT);
    let headers = request.headers_mut();
    remove_ours(headers, keys, port);
    remove_hop_by_hop(headers, client.is_some());
    let mask = network.host_mask.as_ref().filter(|_| port != AGENT_PORT);
    if let Some(Ok(mask)) = mask.map(|mask| mask.replace("${PORT}", &port.to_string()).try_into())
        && let Some(true_host) = headers.insert(HOST, mask)
    {
        headers.insert("x-forwarded-host", true_host);
    }
    headers.entry(HOST).or_insert(HeaderValue::from_static("localhost"));

    let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches {
        let client = client.ok_or_else(|| io::Error::other("it switched protocols unasked"))?;
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move { splice(client, TokioIo::new(server.await.ok()?), visit).await });
    }
    remove_hop_by_hop(response.headers_mut(), switches);
    // An old server's version would make the client's connection one that cannot tell a cut body from a whole one.
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// Carries bytes both ways, once the client's connection has stopped being HTTP.
pub async fn splice(
    client: OnUpgrade,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
    _visit: impl Send,
) -> Option<()> {
    tokio::io::copy_bidirectional(&mut TokioIo::new(client.await.ok()?), &mut server).await.map(drop).ok()
}

/// The guest is not to learn the API key, which some clients send along with everything. A user's server may
/// have keys of its own in the same headers.
fn remove_ours(headers: &mut HeaderMap, keys: &Keys, port: u16) {
    for name in SANDBOX_ID.into_iter().chain(SANDBOX_PORT).chain([TRAFFIC_TOKEN]) {
        headers.remove(name);
    }
    for (name, prefix) in [(API_KEY, ""), (AUTHORIZATION.as_str(), "Bearer ")] {
        let mut offered =
            headers.get_all(name).iter().filter_map(|it| it.as_bytes().strip_prefix(prefix.as_bytes()));
        if offered.any(|key| port == AGENT_PORT || keys.is_secret(key)) {
            headers.remove(name);
        }
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, upgrades: bool) {
    for name in
        [CONNECTION.as_str(), EXPECT.as_str(), PROXY_AUTHORIZATION.as_str(), "keep-alive", "proxy-connection"]
    {
        headers.remove(name);
    }
    if upgrades {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    } else {
        headers.remove(UPGRADE);
    }
}
