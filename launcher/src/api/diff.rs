//! The route that lists the files in which two snapshots differ. `aenv-image` reads their disks, and nothing is run.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::requests::within;
use crate::importer;
use crate::sandbox::Template;

pub const CONCURRENT_DIFFS: usize = 8;
/// The disks are hostile.
const PATIENCE: Duration = Duration::from_secs(600);
const USUAL_LIMIT: u32 = 10_000;
const MOST_CHANGES: u32 = 100_000;

#[derive(Deserialize, IntoParams)]
pub struct Wish {
    /// A snapshot, template or image. By default, the snapshot's parent.
    from: Option<String>,
    /// Only what lies at or below this absolute path.
    path: Option<String>,
    /// 10,000 by default, and at most 100,000.
    limit: Option<u32>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct Diff {
    /// By path.
    changes: Vec<Change>,
    /// Whether there are more than the limit.
    truncated: bool,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Change {
    path: String,
    /// The exact bytes of a path that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    path_base64: Option<String>,
    /// `added`, `removed` or `modified`.
    change: String,
    /// `file`, `directory`, `symlink` or `other`.
    r#type: String,
    size: u64,
    /// What was modified: `content`, `mode`, `owner`, `type`, `target`, `xattrs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    what: Option<Vec<String>>,
}

/// List the files of a snapshot's root disk that differ from another's
#[utoipa::path(get, path = "/snapshots/{reference}/diff", params(Wish),
    responses((status = 200, description = "Times alone are no difference", body = Diff)))]
pub async fn diff(
    State(api): State<Arc<Api>>,
    Path(reference): Path<String>,
    Query(Wish { from, path, limit }): Query<Wish>,
) -> Result<Json<Diff>, ApiError> {
    let limit = within("limit", limit, 1..=MOST_CHANGES)?.unwrap_or(USUAL_LIMIT);
    let path = path.unwrap_or_else(|| "/".into());
    if !path.starts_with('/') || path.contains('\0') || path.len() > 4096 {
        return Err(ApiError::invalid(format!("the path {path:.200?} is not an absolute path")));
    }
    let new = durable(&api, &reference).await?;
    let no_parent = || ApiError::invalid(format!("{reference} has no parent, so `from` is needed"));
    let old = durable(&api, &from.or(new.parent.map(|id| id.to_string())).ok_or_else(no_parent)?).await?;

    let _turn = api.diffs.acquire().await;
    let failed =
        |status, why: String| ApiError::new(status, format!("the snapshots cannot be compared: {why}"));
    let compare = async {
        let child = importer::spawn_diff(&api.settings, [old.id, new.id], &path, limit).await?;
        anyhow::Ok(child.wait_with_output().await?)
    };
    let output = tokio::time::timeout(PATIENCE, compare)
        .await
        .map_err(|_| {
            failed(StatusCode::GATEWAY_TIMEOUT, format!("it took over {PATIENCE:?}; narrow it with `path`"))
        })?
        .map_err(|error| failed(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))?;
    let found = output.status.success().then(|| serde_json::from_slice(&output.stdout).ok()).flatten();
    let complaint = || {
        format!("{:.2000}", String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("aenv-image: "))
    };
    found.map(Json).ok_or_else(|| failed(StatusCode::INTERNAL_SERVER_ERROR, complaint()))
}

async fn durable(api: &Api, reference: &str) -> Result<Template, ApiError> {
    let template = api.sandboxes.template(reference).await?;
    template.require_whole_disk(reference)?;
    api.sandboxes.checkpoints.await_durable(template.id).await?;
    Ok(template)
}
