//! The routes that say what became of sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::SnapshotId;
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use futures::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::list::{page, parse_metadata, parse_token, token};
use super::requests::{PAGE_SIZE, within};
use super::responses::{state_name, whole_milliseconds};
use crate::sandbox::{EndReason, Outcome, View};

/// The reason must be had while the store is down, which may be the reason.
const STORE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
#[schema(as = Outcome)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    /// `running`, `paused` or `ended`.
    state: &'static str,
    /// `killed`, `timeout`, `retention_over`, `guest_out_of_memory`, `guest_panic`, `guest_shutdown`, `vmm_crash`,
    /// `storage_fault`, `node_lost`, `node_out_of_memory` or `moved`. Null until it ends.
    reason: Option<&'static str>,
    /// Whether it ended by no doing of its client or its guest.
    platform_fault: bool,
    message: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    ended_at: Option<Timestamp>,
    /// How long its guest has waited for storage, in all.
    storage_stall_ms: u64,
    /// Whether a shutdown or a drain of its node has paused it, and cut off its commands' streams.
    paused_by_node: bool,
    /// Whether its VMM gives no answer now, or gave none when the sandbox was killed or timed out.
    vmm_unresponsive: bool,
    /// Its latest snapshot that still exists. Left out if the store does not answer.
    #[serde(rename = "lastSnapshotID", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    last_snapshot_id: Option<Option<SnapshotId>>,
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    metadata: Option<String>,
    platform_fault: Option<bool>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// Say why a sandbox ended, or that it has not
#[utoipa::path(get, path = "/sandboxes/{id}/outcome", responses((status = 200, description = "It is known", body = Described)))]
pub async fn info(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Result<Json<Described>, ApiError> {
    Ok(Json(match api.sandboxes.find_current(&id).await {
        Ok(sandbox) => of_living(&api, &sandbox.view()).await,
        // The node where it did end knows why.
        Err(error) if error.is_missing() && api.is_in_cluster() => return Err(error.into()),
        Err(error) => of_ended(&api, &*api.sandboxes.outcomes.get(&id).ok_or(error)?).await,
    }))
}

/// List the sandboxes that have ended, the earliest first
#[utoipa::path(get, path = "/outcomes", params(Filter),
    responses((status = 200, description = "The header `X-Next-Token` leads to the next page", body = Vec<Described>)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Query(filter): Query<Filter>,
) -> Result<impl IntoResponse, ApiError> {
    let limit = within("limit", filter.limit, 1..=PAGE_SIZE)?.unwrap_or(PAGE_SIZE) as usize;
    let metadata = filter.metadata.as_deref().map_or(Ok(Vec::new()), parse_metadata)?;
    let after =
        filter.next_token.as_deref().filter(|token| !token.is_empty()).map(parse_token).transpose()?;
    fn place(outcome: &Outcome) -> (i128, &str) {
        (outcome.ended_at.as_nanosecond(), &outcome.id)
    }
    let mut rest = api.sandboxes.outcomes.filter(|it| {
        after.as_ref().is_none_or(|(time, id)| (*time, id.as_str()) < place(it))
            && filter.platform_fault.is_none_or(|wanted| it.reason.is_platform_fault() == wanted)
            && metadata.iter().all(|(key, value)| it.metadata.get(key) == Some(value))
    });
    // One that had moved, or lost its record, may be back.
    rest.retain(|it| !api.sandboxes.has(&it.id));
    rest.retain(|it| !(api.is_in_cluster() && matches!(it.reason, EndReason::Moved(_))));
    rest.sort_unstable_by(|a, b| place(a).cmp(&place(b)));
    let described = join_all(rest.iter().take(limit).map(|it| of_ended(&api, it))).await;
    Ok(page(rest.iter().map(|it| token(place(it).0, &it.id)).zip(described), rest.len() > limit))
}

async fn of_living(api: &Api, view: &View) -> Described {
    let record = &view.record;
    Described {
        sandbox_id: record.id.clone(),
        state: state_name(record),
        reason: None,
        platform_fault: false,
        message: None,
        started_at: Some(whole_milliseconds(record.started_at)),
        ended_at: None,
        storage_stall_ms: api.sandboxes.stalled_ms(record).await,
        paused_by_node: record.was_paused_by_node,
        vmm_unresponsive: view.is_vmm_unresponsive().await,
        last_snapshot_id: last_snapshot(api, &record.id).await,
        metadata: record.spec.terms.metadata.clone(),
    }
}

async fn of_ended(api: &Api, outcome: &Outcome) -> Described {
    Described {
        sandbox_id: outcome.id.clone(),
        state: "ended",
        reason: Some(outcome.reason.code()),
        platform_fault: outcome.reason.is_platform_fault(),
        message: Some(outcome.reason.to_string()),
        started_at: outcome.started_at.map(whole_milliseconds),
        ended_at: Some(whole_milliseconds(outcome.ended_at)),
        storage_stall_ms: outcome.stalled_ms,
        paused_by_node: outcome.was_paused_by_node,
        vmm_unresponsive: outcome.was_unresponsive,
        last_snapshot_id: last_snapshot(api, &outcome.id).await,
        metadata: outcome.metadata.clone(),
    }
}

async fn last_snapshot(api: &Api, sandbox: &str) -> Option<Option<SnapshotId>> {
    tokio::time::timeout(STORE_PATIENCE, api.sandboxes.checkpoints.latest_of(sandbox)).await.ok()?.ok()
}
