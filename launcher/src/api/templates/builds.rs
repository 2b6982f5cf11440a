//! Asking for a build, starting it, and following it. Clients read these answers only under these statuses.

use std::sync::Arc;

use aenv_builder::Request;
use aenv_registry_cache::{Build, BuildId, BuildState, LogEntry, LogLevel};
use aenv_vmm::Shape;
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::order::StartBuild;
use super::views::{BuildLogEntry, BuildStatus, TemplateBuild};
use crate::api::Api;
use crate::api::error::ApiError;
use crate::api::requests::{Body, PAGE_SIZE, size, within};

const MAX_ENTRIES: u32 = 1000;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequestBuild {
    /// It may end in `:TAG`.
    name: Option<String>,
    /// What older clients call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct RequestedBuild {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    public: bool,
    names: Vec<String>,
    aliases: Vec<String>,
    tags: Vec<String>,
}

/// Ask for a build
#[utoipa::path(post, path = "/v3/templates", request_body = RequestBuild,
    responses((status = 202, description = "It waits for its files and its steps", body = RequestedBuild)))]
pub async fn request(
    State(api): State<Arc<Api>>,
    Body(body): Body<RequestBuild>,
) -> Result<(StatusCode, Json<RequestedBuild>), ApiError> {
    let name = body.name.into_iter().chain(body.alias).find(|name| !name.is_empty());
    let shape = size(&api, body.cpu_count, body.memory_mb)?.shape(Shape::default());
    let request = Request {
        name: name.ok_or_else(|| ApiError::invalid("a template needs a name"))?,
        tags: body.tags.unwrap_or_default(),
        shape,
        is_resizable: body.max_cpu_count > Some(shape.cpus) || body.max_memory_mb > Some(shape.memory_mib),
        min_free_disk_mib: body.min_free_disk_mb.map(Into::into),
    };
    let (Build { id, repository, tags, .. }, template) = api.builder.request(request).await?;
    let (names, public) = (vec![repository.clone()], template.is_public);
    let answer = RequestedBuild {
        template_id: repository,
        build_id: id.to_string(),
        public,
        aliases: names.clone(),
        names,
        tags,
    };
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// Start a build
#[utoipa::path(post, path = "/v2/templates/{templateID}/builds/{buildID}", request_body = StartBuild,
    params(("templateID" = String, Path), ("buildID" = String, Path)),
    responses((status = 202, description = "It has its tags, and runs when its turn comes")))]
pub async fn start(
    State(api): State<Arc<Api>>,
    Path((template, id)): Path<(String, BuildId)>,
    Body(body): Body<StartBuild>,
) -> Result<StatusCode, ApiError> {
    api.builder.start(&template, id, body.into_order(api.serving.bare_builds)?).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct StatusQuery {
    /// How many entries of this level or above the client has had.
    logs_offset: Option<u32>,
    limit: Option<u32>,
    /// The least that is shown; `info` by default.
    #[param(value_type = Option<String>)]
    level: Option<LogLevel>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildProgress {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    status: BuildStatus,
    /// The messages of `logEntries`.
    logs: Vec<String>,
    log_entries: Vec<BuildLogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<BuildFailure>,
}

#[derive(Serialize, ToSchema)]
struct BuildFailure {
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

/// How a build is going, and more of its log
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status",
    params(("templateID" = String, Path), ("buildID" = String, Path), StatusQuery),
    responses((status = 200, description = "The build", body = BuildProgress)))]
pub async fn status(
    State(api): State<Arc<Api>>,
    Path((template, id)): Path<(String, BuildId)>,
    Query(query): Query<StatusQuery>,
) -> Result<Json<BuildProgress>, ApiError> {
    let (offset, limit) = (query.logs_offset.unwrap_or(0) as usize, entry_limit(query.limit)?);
    let build = api.builder.build(&template, id).await?;
    let page = |all: &[LogEntry]| of_level(all, query.level).skip(offset).take(limit).cloned().collect();
    let page: Vec<_> = api.builder.read_log(id, page).await?;
    Ok(Json(BuildProgress {
        status: BuildStatus::of(&build),
        template_id: build.repository,
        build_id: id.to_string(),
        log_entries: page.iter().map(Into::into).collect(),
        logs: page.into_iter().map(|entry| entry.message).collect(),
        reason: match build.state {
            BuildState::Failed { step, message } => Some(BuildFailure { message, step }),
            _ => None,
        },
    }))
}

#[derive(Deserialize, IntoParams)]
pub struct LogQuery {
    /// Unix milliseconds: where the page starts.
    cursor: Option<i64>,
    limit: Option<u32>,
    #[param(inline)]
    direction: Option<LogDirection>,
    #[param(value_type = Option<String>)]
    level: Option<LogLevel>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum LogDirection {
    Forward,
    Backward,
}

#[derive(Serialize, ToSchema)]
pub struct BuildLog {
    logs: Vec<BuildLogEntry>,
}

/// A page of a build's log
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/logs",
    params(("templateID" = String, Path), ("buildID" = String, Path), LogQuery),
    responses((status = 200, description = "The entries, in the order asked for", body = BuildLog)))]
pub async fn log(
    State(api): State<Arc<Api>>,
    Path((template, id)): Path<(String, BuildId)>,
    Query(query): Query<LogQuery>,
) -> Result<Json<BuildLog>, ApiError> {
    let limit = entry_limit(query.limit)?;
    api.builder.build(&template, id).await?;
    let page = |all: &[LogEntry]| {
        let (entries, time) =
            (of_level(all, query.level), |entry: &LogEntry| entry.timestamp.as_millisecond());
        if query.direction == Some(LogDirection::Backward) {
            let last = query.cursor.unwrap_or(i64::MAX);
            entries.rev().filter(|entry| time(entry) <= last).take(limit).map(Into::into).collect()
        } else {
            entries.filter(|entry| Some(time(entry)) >= query.cursor).take(limit).map(Into::into).collect()
        }
    };
    Ok(Json(BuildLog { logs: api.builder.read_log(id, page).await? }))
}

fn entry_limit(asked: Option<u32>) -> Result<usize, ApiError> {
    Ok(within("limit", asked, 0..=MAX_ENTRIES)?.unwrap_or(PAGE_SIZE) as usize)
}

fn of_level(entries: &[LogEntry], least: Option<LogLevel>) -> impl DoubleEndedIterator<Item = &LogEntry> {
    entries.iter().filter(move |entry| entry.level >= least.unwrap_or(LogLevel::Info))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct BuildFilter {
    /// Joined by commas, as the tags are.
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

impl BuildFilter {
    /// A page, and the header that leads to the next.
    pub async fn page(&self, api: &Api, template: &str) -> Result<(Vec<TemplateBuild>, NextToken), ApiError> {
        let limit = within("limit", self.limit, 1..=PAGE_SIZE)?.unwrap_or(PAGE_SIZE) as usize;
        let [statuses, tags] = [&self.statuses, &self.tags].map(|list| {
            list.iter().flat_map(|it| it.split(',')).filter(|it| !it.is_empty()).collect::<Vec<_>>()
        });
        let statuses =
            statuses.into_iter().map(|status| BuildStatus::deserialize(status.into_deserializer()));
        let statuses: Vec<_> = (statuses.collect::<Result<_, serde::de::value::Error>>())
            .map_err(|error| ApiError::invalid(format!("statuses: {error}")))?;
        let after = self.next_token.as_deref().filter(|token| !token.is_empty()).map(str::parse).transpose();
        let after = after.map_err(|_| ApiError::invalid("nextToken is not one that this server gave"))?;
        let is_wanted = |build: &Build| {
            (statuses.is_empty() || statuses.contains(&BuildStatus::of(build)))
                && (tags.is_empty() || build.tags.iter().any(|tag| tags.contains(&&**tag)))
        };
        let page = api.builder.builds(template, after, limit + 1, is_wanted).await?;
        let token = (page.len() > limit).then(|| page[limit - 1].id.to_string());
        Ok((page.into_iter().take(limit).map(Into::into).collect(), next_token(token)))
    }
}

pub type NextToken = AppendHeaders<Option<(&'static str, String)>>;

pub fn next_token(token: Option<String>) -> NextToken {
    AppendHeaders(token.map(|token| ("x-next-token", token)))
}

/// List a template's builds
#[utoipa::path(get, path = "/templates/{templateID}/builds", params(("templateID" = String, Path), BuildFilter),
    responses((status = 200, description = "The latest first; X-Next-Token leads on", body = [TemplateBuild])))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Path(template): Path<String>,
    Query(filter): Query<BuildFilter>,
) -> Result<impl IntoResponse, ApiError> {
    let (page, token) = filter.page(&api, &template).await?;
    Ok((token, Json(page)))
}
