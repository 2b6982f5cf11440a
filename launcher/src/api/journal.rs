//! The routes for a sandbox's metrics and log.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::requests::{PAGE_SIZE, within};
use super::responses::whole_milliseconds;
use crate::sandbox::{Entry, Record, Sample, Sandbox};

const MAX_ENTRIES: u32 = 1000;

#[derive(Deserialize, IntoParams)]
pub struct Period {
    /// Unix seconds.
    start: Option<i64>,
    /// Unix seconds.
    end: Option<i64>,
}

#[derive(Deserialize, IntoParams)]
pub struct Several {
    /// At most 100, joined by commas.
    sandbox_ids: String,
}

#[derive(Deserialize, IntoParams)]
pub struct Excerpt {
    /// Unix milliseconds.
    #[serde(alias = "cursor")]
    start: Option<i64>,
    limit: Option<u32>,
    #[param(inline)]
    direction: Option<Direction>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

/// Sizes are bytes. All but the time and the count of CPUs is the guest's own word.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f32,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

#[derive(Serialize, ToSchema)]
pub struct LatestMetrics {
    sandboxes: BTreeMap<String, Metric>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxLog {
    logs: Vec<SandboxLogLine>,
    log_entries: Vec<SandboxLogEntry>,
}

#[derive(Serialize, ToSchema)]
pub struct SandboxLogEntries {
    logs: Vec<SandboxLogEntry>,
}

#[derive(Serialize, ToSchema)]
struct SandboxLogLine {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    /// A JSON object.
    line: String,
}

#[derive(Serialize, ToSchema)]
struct SandboxLogEntry {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    level: &'static str,
    message: String,
    fields: BTreeMap<String, String>,
}

impl Metric {
    fn new(record: &Record, Sample { at, cpu_percent, usage }: Sample) -> Self {
        Self {
            timestamp: whole_milliseconds(at),
            timestamp_unix: at.as_second(),
            cpu_count: record.spec.shape.cpus,
            cpu_used_pct: cpu_percent,
            mem_used: usage.memory_used,
            mem_total: usage.memory_total,
            mem_cache: usage.memory_cache,
            disk_used: usage.disk_used,
            disk_total: usage.disk_total.min(record.spec.config.disk_limit.unwrap_or(u64::MAX)),
        }
    }
}

impl From<Entry> for SandboxLogEntry {
    fn from(Entry { at, pid, message }: Entry) -> Self {
        let logger = ("logger".into(), if pid.is_some() { "process" } else { "sandbox" }.into());
        let fields = pid.map(|pid| ("pid".into(), pid.to_string())).into_iter().chain([logger]).collect();
        Self { timestamp: at, level: "info", message, fields }
    }
}

impl SandboxLogEntry {
    fn as_line(&self) -> SandboxLogLine {
        let mut line = json!(self.fields);
        (line["level"], line["message"]) = (self.level.into(), self.message.as_str().into());
        SandboxLogLine { timestamp: self.timestamp, line: line.to_string() }
    }
}

/// What a sandbox has used lately
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", params(Period),
    responses((status = 200, description = "The oldest first", body = Vec<Metric>)))]
pub async fn metrics(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>, ApiError> {
    let seconds = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let mut metrics = metrics_of(&api.sandboxes.find(&id).await?).await;
    metrics.retain(|metric| seconds.contains(&metric.timestamp_unix));
    Ok(Json(metrics))
}

/// What each of several running sandboxes uses now
#[utoipa::path(get, path = "/sandboxes/metrics", params(Several),
    responses((status = 200, description = "Those that do not run are left out", body = LatestMetrics)))]
pub async fn latest_metrics(
    State(api): State<Arc<Api>>,
    Query(several): Query<Several>,
) -> Result<Json<LatestMetrics>, ApiError> {
    let ids: Vec<_> = several.sandbox_ids.split(',').collect();
    within("the count of sandbox_ids", ids.len().try_into().ok(), 1..=PAGE_SIZE)?;
    let latest = ids.into_iter().map(async |id| {
        let sandbox = api.sandboxes.get(id).ok().filter(|it| !it.view().record.is_paused())?;
        Some((id.to_owned(), metrics_of(&sandbox).await.pop()?))
    });
    Ok(Json(LatestMetrics {
        sandboxes: futures::future::join_all(latest).await.into_iter().flatten().collect(),
    }))
}

/// A sandbox's changes of state, and the starts and ends of its commands
#[utoipa::path(get, path = "/sandboxes/{id}/logs", params(Excerpt),
    responses((status = 200, description = "The same entries in two forms", body = SandboxLog)))]
pub async fn log(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(excerpt): Query<Excerpt>,
) -> Result<Json<SandboxLog>, ApiError> {
    let log_entries = entries_of(&api, &id, excerpt).await?;
    Ok(Json(SandboxLog { logs: log_entries.iter().map(SandboxLogEntry::as_line).collect(), log_entries }))
}

/// A sandbox's changes of state, and the starts and ends of its commands
#[utoipa::path(get, path = "/v2/sandboxes/{id}/logs", params(Excerpt),
    responses((status = 200, description = "No two have the same time", body = SandboxLogEntries)))]
pub async fn log_entries(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(excerpt): Query<Excerpt>,
) -> Result<Json<SandboxLogEntries>, ApiError> {
    Ok(Json(SandboxLogEntries { logs: entries_of(&api, &id, excerpt).await? }))
}

async fn metrics_of(sandbox: &Sandbox) -> Vec<Metric> {
    let view = sandbox.view();
    if let Some(guest) = &view.guest {
        sandbox.journal.refresh(guest).await;
    }
    sandbox.journal.samples().into_iter().map(|sample| Metric::new(&view.record, sample)).collect()
}

async fn entries_of(api: &Api, id: &str, excerpt: Excerpt) -> Result<Vec<SandboxLogEntry>, ApiError> {
    let limit = within("limit", excerpt.limit, 0..=MAX_ENTRIES)?.unwrap_or(MAX_ENTRIES) as usize;
    let sandbox = api.sandboxes.find(id).await?;
    if let Some(guest) = sandbox.view().guest {
        sandbox.journal.ask(&guest).await;
    }
    let mut entries = sandbox.journal.entries();
    if excerpt.direction == Some(Direction::Backward) {
        entries.retain(|entry| excerpt.start.is_none_or(|start| entry.at.as_millisecond() <= start));
        entries.reverse();
    } else {
        entries.retain(|entry| excerpt.start.is_none_or(|start| entry.at.as_millisecond() >= start));
    }
    Ok(entries.into_iter().take(limit).map(Into::into).collect())
}
