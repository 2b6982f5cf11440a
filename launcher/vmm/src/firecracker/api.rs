//! One request to Firecracker's HTTP API, on a connection of its own.

use std::io;

use bytes::Bytes;
use firecracker_rs_sdk::models::InternalError;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::UnixStream;

use crate::console::printable;
use crate::error::Step;
use crate::jail::Jail;
use crate::{Error, Result};

const MAX_REPLY_BYTES: usize = 64 << 10;

pub async fn send(jail: &Jail, method: Method, path: &str, body: impl Serialize) -> Result<()> {
    let name = format!("{method} {path}");
    let body = if method == Method::GET { Ok(Vec::new()) } else { serde_json::to_vec(&body) };
    let body = body.step(format_args!("encode {name}"))?;
    let outcome = exchange(jail.connect().await?, method, path, body).await;
    let (status, reply) =
        outcome.map_err(io::Error::other).step(format_args!("send {name} to Firecracker"))?;
    if status.is_success() {
        return Ok(());
    }
    let reason = serde_json::from_slice::<InternalError>(&reply);
    let reason = reason.map_or_else(|_| status.to_string(), |error| printable(&error.fault_message));
    Err(Error::Refused { request: name, reason })
}

async fn exchange(
    socket: UnixStream,
    method: Method,
    path: &str,
    body: Vec<u8>,
) -> Result<(StatusCode, Bytes), Box<dyn std::error::Error + Send + Sync>> {
    let request =
        Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, "application/json");
    let request = request.body(Full::new(Bytes::from(body)))?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    // It ends when `sender` is dropped.
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok((head.status, Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes()))
}
