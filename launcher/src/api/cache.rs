//! `/cache`: what `aenv-cache` does, for a trainer that knows its next batch.

use std::convert::Infallible;
use std::num::NonZeroU64;
use std::sync::Arc;

use aenv_blockd_client::cache::{Action, CacheStatus, Job, Outcome};
use aenv_blockd_client::{Error, Refusal, RefusalKind};
use aenv_cluster::wire::Scope;
use aenv_registry_cache::prefetch::Extent;
use aenv_registry_cache::{Name, describe};
use aenv_settings::{parse_cache_size, parse_rate};
use axum::body::Body as Stream;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Api;
use super::error::ApiError;
use super::requests::Body;

/// Warming goes on without its client, so there has to be an end to what can pile up.
pub const CONCURRENT_WARMS: usize = 64;

type Answer<T> = Result<Json<T>, ApiError>;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Warm {
    names: Vec<String>,
    prefixes: Vec<String>,
    startup: bool,
    rate: Option<Value>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Pin {
    names: Vec<String>,
    prefixes: Vec<String>,
    rate: Option<Value>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Unpin {
    names: Vec<String>,
    prefixes: Vec<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Evict {
    names: Vec<String>,
    prefixes: Vec<String>,
    all: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Resize {
    size: Value,
}

pub fn routes() -> OpenApiRouter<Arc<Api>> {
    let all = [routes!(status), routes!(warm), routes!(pin), routes!(unpin), routes!(evict), routes!(resize)];
    all.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::routes)
}

/// Describe this node's cache
#[utoipa::path(get, path = "/cache", 
    responses((status = 200, description = "Its use and its hit rate", body = Object)))]
async fn status(State(api): State<Arc<Api>>) -> Answer<CacheStatus> {
    api.sandboxes.blockd().cache_status().await.map(Json).map_err(failed)
}

/// Fetch images and snapshots into the cache
#[utoipa::path(post, path = "/cache/warm", request_body = Warm,
    responses((status = 200, content_type = "application/x-ndjson",
        description = "Lines of JSON: `progress` events, then one `done` or one `error`")))]
async fn warm(State(api): State<Arc<Api>>, Body(request): Body<Warm>) -> Result<Response, ApiError> {
    let extent = if request.startup { Extent::Startup } else { Extent::Whole };
    let job = job(Action::Warm(extent), request.names, request.prefixes, request.rate)?;
    let busy = format!("{CONCURRENT_WARMS} lists are being warmed already");
    let turn = api.warms.clone().try_acquire_owned();
    let turn = turn.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, busy))?;
    // Only the latest line is kept, so a slow client skips progress and never holds the job up.
    let (latest, lines) = watch::channel(Value::Null);
    tokio::spawn(async move {
        let report = |progress| drop(latest.send_replace(event("progress", progress)));
        let last = match api.sandboxes.blockd().run_job(job, report).await {
            Ok(outcome) => match outcome.problem() {
                None => event("done", outcome),
                Some(message) => with(event("error", outcome), "message", &message),
            },
            Err(error) => json!({ "event": "error", "message": describe(&error) }),
        };
        latest.send_replace(last);
        drop(turn);
    });
    let lines = futures::stream::unfold(lines, async |mut lines| {
        lines.changed().await.ok()?;
        let line = format!("{}\n", *lines.borrow_and_update());
        Some((Ok::<_, Infallible>(line), lines))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Stream::from_stream(lines)).into_response())
}

/// Fetch images and snapshots, and keep them in the cache
#[utoipa::path(post, path = "/cache/pin", request_body = Pin,
    responses((status = 200, description = "Done", body = Object)))]
async fn pin(State(api): State<Arc<Api>>, Body(request): Body<Pin>) -> Answer<Outcome> {
    run(&api, job(Action::Pin, request.names, request.prefixes, request.rate)?).await
}

/// Let pinned images and snapshots be evicted
#[utoipa::path(post, path = "/cache/unpin", request_body = Unpin,
    responses((status = 200, description = "Done", body = Object)))]
async fn unpin(
    State(api): State<Arc<Api>>,
    scope: Option<Extension<Scope>>,
    Body(request): Body<Unpin>,
) -> Answer<Outcome> {
    let job = job(Action::Unpin, request.names, request.prefixes, None)?;
    match scope {
        // What is not pinned here may be on another node, so the gateway judges the failures.
        Some(_) => api.sandboxes.blockd().run_job(job, drop).await.map(Json).map_err(failed),
        None => run(&api, job).await,
    }
}

/// Drop images and snapshots from the cache
#[utoipa::path(post, path = "/cache/evict", request_body = Evict,
    responses((status = 200, description = "Done", body = Object)))]
async fn evict(State(api): State<Arc<Api>>, Body(request): Body<Evict>) -> Result<Response, ApiError> {
    let Evict { names, prefixes, all } = request;
    if !all {
        return Ok(run(&api, job(Action::Evict, names, prefixes, None)?).await.into_response());
    }
    if !names.is_empty() || !prefixes.is_empty() {
        return Err(ApiError::invalid("give either all, or names and prefixes"));
    }
    api.sandboxes.blockd().evict_all().await.map_err(failed)?;
    Ok(status(State(api)).await.into_response())
}

/// Change the cache's bound
#[utoipa::path(post, path = "/cache/resize", request_body = Resize,
    responses((status = 200, description = "Done", body = Object)))]
async fn resize(State(api): State<Arc<Api>>, Body(request): Body<Resize>) -> Answer<CacheStatus> {
    let bytes = parse_cache_size(text(request.size)).map_err(|error| ApiError::invalid(error.to_string()))?;
    api.sandboxes.blockd().resize_cache(bytes).await.map_err(failed)?;
    status(State(api)).await
}

fn job(
    action: Action,
    names: Vec<String>,
    prefixes: Vec<String>,
    rate: Option<Value>,
) -> Result<Job, ApiError> {
    if names.is_empty() && prefixes.is_empty() {
        return Err(ApiError::invalid("give names or prefixes"));
    }
    for name in &names {
        name.parse::<Name>().map_err(|error| ApiError::invalid(error.to_string()))?;
    }
    let bytes_per_second: Option<NonZeroU64> =
        rate.map(|rate| parse_rate(&text(rate))).transpose().map_err(ApiError::invalid)?;
    Ok(Job { action, names, prefixes, bytes_per_second })
}

/// If any name failed, the status is that of the first, and the message names them all.
async fn run(api: &Api, job: Job) -> Answer<Outcome> {
    let outcome = api.sandboxes.blockd().run_job(job, drop).await.map_err(failed)?;
    match outcome.failures.first().zip(outcome.problem()) {
        Some((first, message)) => Err(failed(Refusal { kind: first.refusal.kind, message }.into())),
        None => Ok(Json(outcome)),
    }
}

fn failed(error: Error) -> ApiError {
    let status = match &error {
        Error::Refused(Refusal { kind: RefusalKind::NotFound, .. }) => StatusCode::NOT_FOUND,
        Error::Refused(Refusal { kind: RefusalKind::Invalid, .. }) => StatusCode::BAD_REQUEST,
        Error::Refused(Refusal { kind: RefusalKind::Pinned, .. }) => StatusCode::CONFLICT,
        _ => return crate::error::Error::from(error).into(),
    };
    ApiError::new(status, describe(&error))
}

/// A size is a number of bytes, or a text such as `2GiB`.
fn text(size: Value) -> String {
    size.as_str().map_or_else(|| size.to_string(), Into::into)
}

fn event(kind: &str, fields: impl Serialize) -> Value {
    with(json!(fields), "event", kind)
}

fn with(mut object: Value, key: &str, value: &str) -> Value {
    object[key] = value.into();
    object
}
