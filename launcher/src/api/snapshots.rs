//! The routes for the snapshots that users take, and for going back to one.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_cluster::wire::Scope;
use aenv_registry_cache::{Name, SnapshotId};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::list::{page, parse_metadata};
use super::repeats::{Marked, mark};
use super::requests::{Body, PAGE_SIZE, Wait, content, expiry, within};
use super::responses::{Detail, Durability, whole_milliseconds};
use crate::error::Error;
use crate::sandbox::{Selection, Shown, TakeSnapshot, is_id};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Take {
    name: Option<String>,
    memory: Option<bool>,
    /// If false, the guest does not first write out what it has cached, and the snapshot cannot be a drive or be compared.
    flush: Option<bool>,
    /// It is deleted after this long.
    expires_in_seconds: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    memory: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    /// A name or an ID.
    name: Option<String>,
    metadata: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Snapshot)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    /// Never a name, which a later snapshot could take over.
    #[serde(rename = "snapshotID")]
    #[schema(value_type = String)]
    snapshot_id: SnapshotId,
    #[schema(value_type = Vec<String>)]
    names: Vec<Name>,
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "parentID")]
    #[schema(value_type = Option<String>)]
    parent_id: Option<SnapshotId>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
    memory: bool,
    /// Whether its disk alone holds all that the guest had written.
    flushed: bool,
    metadata: BTreeMap<String, String>,
    durability: Durability,
    exclusive_bytes: Option<u64>,
}

impl From<Shown> for Described {
    fn from(Shown { template, name, is_durable, expires_at }: Shown) -> Self {
        let checkpoint = template.checkpoint.expect("only checkpoints are shown");
        Self {
            snapshot_id: template.id,
            names: name.into_iter().collect(),
            sandbox_id: checkpoint.sandbox,
            parent_id: template.parent,
            created_at: whole_milliseconds(checkpoint.taken_at),
            expires_at,
            memory: template.machine.is_some(),
            flushed: checkpoint.is_flushed,
            metadata: checkpoint.metadata,
            durability: if is_durable { Durability::Durable } else { Durability::Captured },
            exclusive_bytes: checkpoint.added_bytes,
        }
    }
}

/// Take a snapshot of a running sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", params(Wait), request_body = Option<Take>,
    responses((status = 201, description = "It can be started at once", body = Described)))]
pub async fn take(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    marked: Marked,
    Body(Take { name, memory, flush, expires_in_seconds }): Body<Take>,
) -> Result<(StatusCode, Json<Described>), ApiError> {
    let name = name.filter(|name| !name.is_empty()).map(|name| parse_name(&name)).transpose()?;
    let wish = TakeSnapshot {
        content: content(memory),
        name: name.clone(),
        flush: flush != Some(false),
        expires_at: expiry(expires_in_seconds)?,
        mark: mark(marked),
    };
    let template =
        api.sandboxes.find_current(&id).await?.take_snapshot(wish).await.map_err(ApiError::of_snapshot)?;
    // Other nodes would go on starting what the name meant before.
    let wait =
        if name.is_some() && api.is_in_cluster() { Wait { wait: Some(Durability::Durable) } } else { wait };
    let described = match wait.wait {
        Some(Durability::Durable) => {
            describe(&api, &template.id.to_string(), wait).await.map_err(|error| {
                error.because(&format!("the snapshot {} is captured, but not durable yet", template.id))
            })?
        }
        _ => Shown::captured(template, name).into(),
    };
    Ok((StatusCode::CREATED, Json(described)))
}

/// Describe a snapshot
#[utoipa::path(get, path = "/snapshots/{reference}", params(Wait), 
    responses((status = 200, description = "By name or ID", body = Described)))]
pub async fn info(
    State(api): State<Arc<Api>>,
    Path(reference): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Described>, ApiError> {
    describe(&api, &reference, wait).await.map(Json)
}

/// List snapshots
#[utoipa::path(get, path = "/snapshots", params(Filter), 
    responses((status = 200, description = "The header `X-Next-Token` leads to the next page", body = Vec<Described>)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    scope: Option<Extension<Scope>>,
    Query(filter): Query<Filter>,
) -> Result<impl IntoResponse, ApiError> {
    let limit = within("limit", filter.limit, 1..=PAGE_SIZE)?.unwrap_or(PAGE_SIZE) as usize;
    let [sandbox, name, after] = [&filter.sandbox_id, &filter.name, &filter.next_token]
        .map(|it| it.as_deref().filter(|it| !it.is_empty()));
    if after.is_some_and(|token| !token.split_once('/').is_some_and(|(sandbox, _)| is_id(sandbox))) {
        return Err(ApiError::invalid("nextToken is not one that this server gave"));
    }
    let metadata = filter.metadata.as_deref().map_or(Ok(Vec::new()), parse_metadata)?;
    let only_pending = scope.is_some_and(|it| *it == Scope::Node);
    let (checkpoints, wanted) =
        (&api.sandboxes.checkpoints, Selection { sandbox, metadata: &metadata, only_pending });
    let mut found = match name {
        _ if sandbox.is_some_and(|id| !is_id(id)) => Vec::new(),
        Some(name) => checkpoints.find(name).await?.into_iter().collect(),
        None => checkpoints.list(wanted, after, limit + 1).await?,
    };
    found.retain(|it| it.template.checkpoint.as_ref().is_some_and(|checkpoint| wanted.has(checkpoint)));
    let has_more = found.len() > limit;
    Ok(page(
        found.into_iter().take(limit).filter_map(|it| Some((it.place()?, Described::from(it)))),
        has_more,
    ))
}

/// Delete a snapshot
#[utoipa::path(delete, path = "/snapshots/{reference}", 
    responses((status = 204, description = "What was started from it goes on")))]
pub async fn delete(
    State(api): State<Arc<Api>>,
    Path(reference): Path<String>,
) -> Result<StatusCode, ApiError> {
    api.sandboxes.checkpoints.delete(&reference).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Put a sandbox back to one of its snapshots
#[utoipa::path(post, path = "/sandboxes/{id}/rollback", request_body = Rollback,
    responses((status = 200, description = "It takes commands", body = Detail)))]
pub async fn rollback(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(Rollback { snapshot_id, memory }): Body<Rollback>,
) -> Result<Json<Detail>, ApiError> {
    let sandbox = api.sandboxes.find(&id).await?;
    sandbox.roll_back(api.sandboxes.template(&snapshot_id).await?, content(memory)).await?;
    Ok(Json(Detail::new(&api, &sandbox.view().record)))
}

async fn describe(api: &Api, reference: &str, Wait { wait }: Wait) -> Result<Described, ApiError> {
    let checkpoints = &api.sandboxes.checkpoints;
    let unknown = || Error::Catalogue(aenv_registry_cache::Error::UnknownName(reference.into()));
    let mut found = checkpoints.find(reference).await?.ok_or_else(unknown)?;
    if wait == Some(Durability::Durable) && !found.is_durable {
        let id = found.template.id;
        checkpoints.await_durable(id).await?;
        found = checkpoints.find(&id.to_string()).await?.ok_or_else(unknown)?;
    }
    Ok(found.into())
}

/// In full, with its tag.
fn parse_name(text: &str) -> Result<Name, ApiError> {
    let name: Name = text.parse().map_err(|error| ApiError::invalid(format!("{error}")))?;
    Ok(name.candidates().swap_remove(0))
}
