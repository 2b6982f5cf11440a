//! Uploading a build's files. Clients send no key with them, so the URL is signed.

use std::sync::Arc;

use aenv_registry_cache::ContextId;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use futures::StreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::error::ApiError;
use crate::api::{Api, OverTls};
use crate::error::Error;
use aenv_transport::same_secret;

const LINK_SECONDS: i64 = 3600;
const MAX_ARCHIVE: u64 = 32 << 30;

#[derive(Serialize, ToSchema)]
pub struct UploadLink {
    present: bool,
    /// Also if they are present, since a client may want to send them again.
    url: String,
}

/// Whether a step's files are there, and where to send them
///
/// All templates share them.
#[utoipa::path(get, path = "/templates/{templateID}/files/{hash}",
    params(("templateID" = String, Path), ("hash" = String, Path, pattern = "^[0-9a-f]{64}$")),
    responses((status = 201, description = "The URL is good for an hour", body = UploadLink)))]
pub async fn link(
    State(api): State<Arc<Api>>,
    Path((_template, hash)): Path<(String, String)>,
    over_tls: Option<Extension<OverTls>>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<UploadLink>), ApiError> {
    let id = parse_hash(&hash)?;
    let first = |name: &str| Some(headers.get(name)?.to_str().ok()?.split(',').next()?.trim());
    let host =
        first("x-forwarded-host").or(first(HOST.as_str())).and_then(|host| host.parse::<Authority>().ok());
    let host = host.ok_or_else(|| ApiError::invalid("the request has no valid Host"))?;
    let scheme =
        if over_tls.is_some() || first("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let expires = Timestamp::now().as_second() + LINK_SECONDS;
    let url =
        format!("{scheme}://{host}/v2/uploads/{id}?expires={expires}&proof={}", sign(&api, id, expires));
    let present = api.builder.catalogue().use_context(id).await.map_err(Error::from)?.is_some();
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

#[derive(Deserialize, IntoParams)]
pub struct Signed {
    expires: i64,
    proof: String,
}

/// Send a step's files, as a tar that may be compressed
#[utoipa::path(put, path = "/v2/uploads/{hash}", params(("hash" = String, Path), Signed),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "They are in the store")))]
pub async fn upload(
    State(api): State<Arc<Api>>,
    Path(hash): Path<String>,
    Query(Signed { expires, proof }): Query<Signed>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let id = parse_hash(&hash)?;
    if !same_secret(sign(&api, id, expires).as_bytes(), proof.as_bytes())
        || expires < Timestamp::now().as_second()
    {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "the upload URL is not this server's, or has expired",
        ));
    }
    let (mut writer, mut chunks, mut size) =
        (api.builder.catalogue().write_context(id), body.into_data_stream(), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| ApiError::invalid(format!("the upload was cut short: {error}")))?;
        size += chunk.len() as u64;
        if size > MAX_ARCHIVE {
            let message = format!("one step's files may take {} GiB", MAX_ARCHIVE >> 30);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        writer.write(&chunk).await.map_err(Error::from)?;
    }
    writer.finish().await.map_err(Error::from)?;
    Ok(StatusCode::NO_CONTENT)
}

fn parse_hash(text: &str) -> Result<ContextId, ApiError> {
    text.parse().map_err(|_| ApiError::invalid("the files' hash is not 64 hex digits"))
}

fn sign(api: &Api, id: ContextId, expires: i64) -> String {
    api.keys.sign(&format!("upload {id} {expires}"))
}
