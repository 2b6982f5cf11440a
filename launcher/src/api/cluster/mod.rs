//! The cluster port: all that clients can do, for a gateway to pass on, and the calls of the other parts.

mod calls;

use std::sync::Arc;

use aenv_cluster::wire::{self, Hint, NodeStatus, Scope, take_reserved};
use aenv_registry_cache::MemberId;
use aenv_transport::Trust;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::Api;
use super::error::ApiError;
use super::list::Places;
use crate::cluster::{host_name, measure};

/// An extension of a create whose idempotency key was that of a node which has been given up.
#[derive(Clone)]
pub struct GivenUp(pub MemberId);

struct Port {
    me: String,
    trust: Trust,
    for_clients: Router,
    calls: Router,
}

pub fn router(api: &Arc<Api>, for_clients: Router) -> Option<Router> {
    let node = api.sandboxes.node();
    let (me, trust) = (node.deeds.node().to_string(), node.cluster.as_ref()?.trust.clone());
    let calls = Router::new().nest(wire::ROOT, calls::routes()).with_state(api.clone());
    Some(Router::new().fallback(serve).with_state(Arc::new(Port { me, trust, for_clients, calls })))
}

/// List the nodes
///
/// A gateway lists those of its cluster, and can drain them. A server lists itself.
#[utoipa::path(get, path = "/nodes", responses((status = 200, description = "By name", body = Vec<Object>)))]
pub async fn nodes(State(api): State<Arc<Api>>) -> Json<Value> {
    let node = api.sandboxes.node();
    let name = node.cluster.as_ref().map_or_else(host_name, |ties| ties.name.clone());
    let state = if node.is_draining() { "draining" } else { "ready" };
    let (id, version) = (node.deeds.node(), env!("CARGO_PKG_VERSION"));
    Json(json!([{ "nodeID": id, "name": name, "state": state, "version": version, "status": status(&api) }]))
}

fn status(api: &Api) -> NodeStatus {
    let (node, views) = (api.sandboxes.node(), api.sandboxes.list());
    let (load, paused) = (measure(node), views.iter().filter(|view| view.record.is_paused()).count());
    let unfinished = api.sandboxes.checkpoints.count_pending() + api.builder.count_under_way();
    NodeStatus {
        running: views.len() - paused,
        paused,
        unfinished,
        starting: load.starting,
        room: load.room,
        cpu_count: load.cores,
        cpu_used: load.cpu_used,
        memory_used: load.memory_used,
        memory_mib: load.memory_mib,
        vmm: node.vmm.identity().to_string(),
        drained: node.is_draining() && views.is_empty() && unfinished == 0 && load.starting == 0,
    }
}

async fn serve(State(port): State<Arc<Port>>, mut request: Request) -> Response {
    let ours = take_reserved(request.headers_mut());
    let header = |name| ours.get(name).map(HeaderValue::as_bytes);
    let stranger = |status, message| ApiError::new(status, message).with_hint(Hint::Stranger).into_response();
    let mut response = if !header(Trust::HEADER).is_some_and(|secret| port.trust.accepts(secret)) {
        stranger(StatusCode::UNAUTHORIZED, "the cluster's secret is missing or wrong")
    } else if header(wire::NODE) != Some(port.me.as_bytes()) {
        stranger(StatusCode::MISDIRECTED_REQUEST, "another node has its address now")
    } else {
        let given_up = header(wire::GIVEN_UP).and_then(|id| str::from_utf8(id).ok()?.parse().ok());
        given_up.map(|node| request.extensions_mut().insert(GivenUp(node)));
        header(wire::SCOPE).and_then(Scope::named).map(|scope| request.extensions_mut().insert(scope));
        let router = if header(wire::CALL).is_some() { &port.calls } else { &port.for_clients };
        router.clone().oneshot(request).await.into_response()
    };

    // A guest must not be able to speak for its node.
    take_reserved(response.headers_mut());
    let hint = response.extensions().get::<Hint>().map(|hint| (wire::HINT, json!(hint).to_string()));
    let places = response.extensions().get().map(|Places(places)| (wire::PLACES, places.join(",")));
    for (name, value) in hint.into_iter().chain(places) {
        response.headers_mut().insert(name, value.try_into().expect("it is ASCII"));
    }
    response
}
