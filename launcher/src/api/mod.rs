//! The HTTP front: E2B's control plane and the proxy to guests, on one port.

mod cache;
mod cluster;
mod create;
mod diff;
mod drives;
mod error;
mod jobs;
mod journal;
mod keys;
mod limits;
mod list;
mod network;
mod observe;
mod openapi;
mod outcomes;
mod proxy;
mod pull;
mod repeats;
mod requests;
mod responses;
mod sandboxes;
mod snapshots;
mod templates;

use std::sync::Arc;

use aenv_routing::{MAX_BODY, is_api_path, offered_key};
use aenv_settings::{Containment, ServerSettings, Serving, Settings};
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::sync::Semaphore;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::imports::Imports;
use crate::key::Keys;
use crate::sandbox::Sandboxes;
use error::ApiError;

/// An extension of the requests that clients sent over TLS.
#[derive(Clone)]
pub struct OverTls;

pub struct Api {
    settings: Settings,
    serving: Serving,
    containment: Containment,
    imports: Arc<Imports>,
    builder: Arc<aenv_builder::Builder>,
    sandboxes: Arc<Sandboxes>,
    keys: Arc<Keys>,
    /// What clients build a sandbox's host names from. Without one they would use E2B's.
    domain: String,
    /// The largest guest that this host could hold.
    max_memory_mib: u32,
    park_seconds: Option<u32>,
    repeats: repeats::Repeats,
    warms: Arc<Semaphore>,
    diffs: Semaphore,
}

pub struct Routers {
    pub for_clients: Router,
    /// There is one on a node of a cluster.
    pub for_cluster: Option<Router>,
}

pub fn routers(
    settings: &Settings,
    server: &ServerSettings,
    sandboxes: Arc<Sandboxes>,
    keys: Arc<Keys>,
    port: u16,
) -> std::io::Result<Routers> {
    let host_memory_mib =
        nix::sys::sysinfo::sysinfo().ok().and_then(|host| (host.ram_total() >> 20).try_into().ok());
    let imports = Imports::new(settings.clone(), server.serving.registries.clone());
    let api = Arc::new(Api {
        settings: settings.clone(),
        serving: server.serving.clone(),
        containment: server.containment,
        builder: sandboxes.builder(imports.clone()),
        imports,
        sandboxes,
        keys,
        domain: server.serving.domain.clone().unwrap_or_else(|| format!("localhost:{port}")),
        max_memory_mib: host_memory_mib.unwrap_or(u32::MAX),
        park_seconds: server.park_seconds,
        repeats: repeats::Repeats::open(
            settings.home.server().join("answers"),
            server.containment.keep_outcomes,
        )?,
        diffs: Semaphore::new(diff::CONCURRENT_DIFFS),
        warms: Arc::new(Semaphore::new(cache::CONCURRENT_WARMS)),
    });
    let kept = api.clone();
    tokio::spawn(crate::ledger::keep_synced(move || {
        kept.sandboxes.outcomes.sync();
        kept.repeats.sync();
    }));
    let (keyed, keyed_paths) = keyed_routes().split_for_parts();
    let (open, open_paths) = templates::open_routes().routes(routes!(health)).split_for_parts();
    let document = axum::Json(openapi::document(&keyed_paths, &open_paths));
    let known = observe::Routes::new(keyed_paths.paths.paths.keys().chain(open_paths.paths.paths.keys()));
    let control = keyed
        .route("/openapi.json", get(document))
        .route("/metrics", get(observe::metrics))
        .fallback(unknown_route)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(api.clone(), repeats::answer_once))
        .layer(from_fn_with_state(api.clone(), require_key))
        .merge(open)
        .layer(map_response(error::ensure_json))
        .layer(from_fn_with_state(known, observe::call))
        .with_state(api.clone());
    // Outside the routing, which would add its own headers to a guest's answers.
    let for_clients =
        Router::new().fallback_service(control).layer(from_fn_with_state(api.clone(), proxy::divert));
    Ok(Routers { for_cluster: cluster::router(&api, for_clients.clone()), for_clients })
}

impl Api {
    fn is_in_cluster(&self) -> bool {
        self.sandboxes.node().cluster.is_some()
    }
}

fn keyed_routes() -> OpenApiRouter<Arc<Api>> {
    // Current SDKs use the `/v2` forms, and E2B's CLI and older SDKs the others.
    let both_generations =
        OpenApiRouter::new().routes(routes!(create::create, list::list)).routes(routes!(sandboxes::connect));
    OpenApiRouter::new()
        .nest("/v2", both_generations.clone())
        .merge(both_generations)
        .routes(routes!(create::create_cold))
        .routes(routes!(sandboxes::info, sandboxes::kill))
        .routes(routes!(sandboxes::set_timeout))
        .routes(routes!(sandboxes::refresh))
        .routes(routes!(sandboxes::set_retention))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::resume))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(network::update))
        .routes(routes!(proxy::tunnel))
        .routes(routes!(journal::metrics))
        .routes(routes!(journal::latest_metrics))
        .routes(routes!(journal::log))
        .routes(routes!(journal::log_entries))
        .routes(routes!(snapshots::take))
        .routes(routes!(snapshots::rollback))
        .routes(routes!(snapshots::list))
        .routes(routes!(snapshots::info, snapshots::delete))
        .routes(routes!(diff::diff))
        .routes(routes!(outcomes::info))
        .routes(routes!(outcomes::list))
        .routes(routes!(jobs::act))
        .routes(routes!(keys::add, keys::list))
        .routes(routes!(keys::revoke))
        .routes(routes!(pull::pull))
        .routes(routes!(cluster::nodes))
        .merge(cache::routes())
        .merge(templates::routes())
}

/// Whether the server answers
#[utoipa::path(get, path = "/health", responses((status = 200, description = "It does", body = Object)))]
async fn health() -> axum::Json<serde_json::Value> {
    axum::Json(serde_json::json!({ "status": "ok" }))
}

async fn require_key(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let message = match offered_key(request.headers()) {
        Some(key) if api.keys.accepts(key) => return next.run(request).await,
        Some(_) => "the API key is wrong or revoked; the server says where it keeps its key when it starts",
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
