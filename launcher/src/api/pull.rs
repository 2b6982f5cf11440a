//! `POST /images/pull`: importing an image from a registry.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body as Stream;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::Api;
use super::drives::disk_bytes;
use super::error::ApiError;
use super::requests::Body;
use crate::imports::{Import, Progress};

#[derive(Deserialize, ToSchema)]
pub struct Pull {
    reference: String,
    name: Option<String>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
}

/// Import an image from a registry
///
/// The import goes on if the client leaves.
#[utoipa::path(post, path = "/images/pull", request_body = Pull, responses((status = 200,
    description = "Lines of JSON: `progress` events, then one `done` or one `error`",
    content_type = "application/x-ndjson")))]
pub async fn pull(
    State(api): State<Arc<Api>>,
    Body(Pull { reference, name, disk_size_mb }): Body<Pull>,
) -> Result<impl IntoResponse, ApiError> {
    let import =
        Import { reference: Some(reference), name, login: None, disk_size: disk_bytes(disk_size_mb)? };
    let lines = futures::stream::unfold(api.imports.start(import)?, async |mut following| {
        let line = match following.next().await? {
            Progress { outcome: Some(Err(message)), .. } => {
                json!({ "event": "error", "message": message }).to_string()
            }
            Progress { line, .. } => line,
        };
        Some((Ok::<_, Infallible>(line + "\n"), following))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Stream::from_stream(lines)))
}
