//! The HTTP front: E2B's control plane and the proxy to envd, on one port.

mod cache;
mod error;
mod list;
mod proxy;
mod pull;
mod requests;
mod responses;
mod sandboxes;
mod snapshots;

use std::sync::Arc;

use aenv_settings::{ServerSettings, Settings};
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use tokio::sync::Semaphore;

use crate::key::KeyPolicy;
use crate::sandbox::Sandboxes;
use error::ApiError;

const API_KEY: &str = "x-api-key";
/// Far above any real request. Environment variables and metadata make up nearly all of one.
const MAX_BODY: usize = 1 << 20;
/// The first parts of the control plane's paths, those that aenv does not serve included.
const API_ROOTS: [&str; 10] =
    ["sandboxes", "v2", "v3", "templates", "snapshots", "volumes", "secrets", "teams", "images", "cache"];

pub struct Api {
    settings: Settings,
    sandboxes: Arc<Sandboxes>,
    keys: KeyPolicy,
    /// What clients build a sandbox's host names from. Without one they would use E2B's.
    domain: String,
    /// The largest guest that this host could hold.
    max_memory_mib: u32,
    park_seconds: Option<u32>,
    pulls: Semaphore,
    warms: Arc<Semaphore>,
}

pub fn router(
    settings: &Settings,
    server: &ServerSettings,
    sandboxes: Arc<Sandboxes>,
    keys: KeyPolicy,
    port: u16,
) -> Router {
    let host_memory_mib =
        nix::sys::sysinfo::sysinfo().ok().and_then(|host| (host.ram_total() >> 20).try_into().ok());
    let api = Arc::new(Api {
        settings: settings.clone(),
        sandboxes,
        keys,
        domain: format!("localhost:{port}"),
        max_memory_mib: host_memory_mib.unwrap_or(u32::MAX),
        park_seconds: server.park_seconds,
        pulls: Semaphore::new(pull::CONCURRENT_PULLS),
        warms: Arc::new(Semaphore::new(cache::CONCURRENT_WARMS)),
    });
    // Current SDKs use the `/v2` forms, and E2B's CLI and older SDKs the others.
    let both_generations = Router::new()
        .route("/sandboxes", post(sandboxes::create).get(list::list))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect));
    Router::new()
        .nest("/v2", both_generations.clone())
        .merge(both_generations)
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/sandboxes/{id}/rollback", post(snapshots::rollback))
        .route("/snapshots", get(snapshots::list))
        .route("/snapshots/{reference}", get(snapshots::info).delete(snapshots::delete))
        .route("/templates/{reference}", delete(snapshots::delete).fallback(unknown_route))
        .route("/images/pull", post(pull::pull))
        .merge(cache::routes())
        .fallback(unknown_route)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(api.clone(), require_key))
        .route("/health", get(async || axum::Json(serde_json::json!({ "status": "ok" }))))
        .layer(map_response(error::ensure_json))
        .layer(from_fn_with_state(api.clone(), proxy::divert))
        .with_state(api)
}

fn offered_key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    headers.get(API_KEY).map(|key| key.as_bytes()).or_else(bearer)
}

fn is_api_path(path: &str) -> bool {
    path.split('/').nth(1).is_some_and(|root| API_ROOTS.contains(&root))
}

async fn require_key(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let message = match offered_key(request.headers()) {
        Some(key) if api.keys.accepts(key) => return next.run(request).await,
        Some(_) => "the API key is wrong; the server says where it keeps its key when it starts",
        None => "the request has no API key; send it as the header X-API-Key",
    };
    ApiError::new(StatusCode::UNAUTHORIZED, message).into_response()
}

/// A 404 under one of E2B's paths would tell its clients that their sandbox or template is gone.
async fn unknown_route(request: Request) -> ApiError {
    let (method, path) = (request.method(), request.uri().path());
    let status = if is_api_path(path) { StatusCode::NOT_IMPLEMENTED } else { StatusCode::NOT_FOUND };
    ApiError::new(status, format!("aenv does not serve {method} {path}"))
}
