//! What kind of request this is.

use std::sync::Arc;

use aenv_cluster::{CallError, Contact};
use aenv_routing::ids::{Tag, is_id, sandbox_of_token};
use aenv_routing::{Route, sandbox_in};
use aenv_telemetry::request::{count_for_guest, observe};
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use serde_json::json;

use crate::call::Call;
use crate::failure::{Answer, Failure};
use crate::gateway::{Gateway, no_node};
use crate::lists::Listing;
use crate::{cache, create, jobs, keys, lists, metrics, nodes, sandbox};

pub async fn serve(State(gateway): State<Arc<Gateway>>, mut request: Request) -> Answer {
    // The node must see it as it came.
    let uri = request.uri().clone();
    let route = Route::of(&mut request).map_err(|error| Failure::invalid(error.to_string()))?;
    *request.uri_mut() = uri.clone();
    if let Some(route) = route {
        let pass_on = async {
            let id = identify(&gateway, &route).await?;
            sandbox::pass_on(&gateway, &id, Call::for_guest(request).await?).await
        };
        let response = pass_on.await.into_response();
        count_for_guest(response.status());
        return Ok(response);
    }
    let answer = |request| async move { serve_api(gateway, request).await.into_response() };
    Ok(observe(request, &metrics::route_of(uri.path()), sandbox_in(uri.path()), answer).await)
}

async fn serve_api(gateway: Arc<Gateway>, request: Request) -> Answer {
    let uri = request.uri().clone();
    let parts: Vec<_> = uri.path().split('/').skip(1).collect();
    match parts[..] {
        ["health"] => return health(&gateway),
        ["v2", "uploads", _] if request.method() == Method::PUT => {}
        _ => keys::require(&gateway, request.headers()).await?,
    }
    let call = Call::for_api(request).await?;
    let method = call.method.clone();
    match (&method, &parts[..]) {
        (&Method::POST, ["sandboxes" | "sandboxes-cold"] | ["v2", "sandboxes"]) => {
            create::create(&gateway, call).await
        }
        (&Method::GET, ["sandboxes"] | ["v2", "sandboxes"]) => {
            lists::list(&gateway, call, Listing::Sandboxes).await
        }
        (&Method::GET, ["metrics"]) => Ok(aenv_telemetry::respond(metrics::scrape(&gateway))),
        (&Method::GET, ["outcomes"]) => lists::list(&gateway, call, Listing::Outcomes).await,
        (&Method::GET, ["snapshots"]) if lists::parameter(&call, "name").is_none() => {
            lists::list(&gateway, call, Listing::Snapshots).await
        }
        (&Method::GET, ["sandboxes", "metrics"]) => lists::metrics(&gateway, call).await,
        (_, ["sandboxes", id, ..] | ["v2", "sandboxes", id, ..]) if is_id(id) => {
            sandbox::pass_on(&gateway, id, call).await
        }
        (&Method::POST, ["jobs", action]) => jobs::act(gateway, action.to_string(), call).await,
        (&Method::POST | &Method::DELETE, ["api-keys", ..]) => keys::change(gateway, call).await,
        (&Method::GET, ["cache"]) | (&Method::POST, ["cache", _]) => cache::act(gateway, call).await,
        (_, ["nodes", rest @ ..]) => nodes::serve(&gateway, call, rest).await,
        // So that a build's log is read where it is written.
        (_, [.., "builds", build] | [.., "builds", build, _]) => {
            to_first(&gateway, gateway.roster().ranked(build.as_bytes()), &call).await
        }
        _ => to_any(&gateway, &call).await,
    }
}

/// For what lives in the store. A snapshot that is not there yet is on the node that took it.
pub async fn to_any(gateway: &Gateway, call: &Call) -> Answer {
    let roster = gateway.roster();
    let takers = call
        .snapshots()
        .take(1)
        .flat_map(|id| roster.tagged(Tag::of_snapshot(id)))
        .filter(|it| it.is_alive());
    let nodes = takers.map(|taker| taker.contact()).chain(gateway.some_nodes(&[])).collect();
    to_first(gateway, nodes, call).await
}

async fn to_first(gateway: &Gateway, nodes: Vec<Contact>, call: &Call) -> Answer {
    let mut failure = no_node();
    for node in nodes {
        match gateway.forward(&node, call).await {
            Ok(reply) => return Ok(reply.response),
            Err(error @ CallError::Unreached { .. }) => failure = error.into(),
            Err(error @ CallError::Cut { .. }) if call.method == Method::GET => failure = error.into(),
            Err(error) => return Err(error.into()),
        }
    }
    Err(failure)
}

async fn identify(gateway: &Gateway, route: &Route) -> Result<String, Failure> {
    let gone = || Failure::new(StatusCode::BAD_GATEWAY, "the sandbox with this token was not found");
    match (&route.sandbox, &route.token, &route.signed) {
        (Some(id), ..) => Ok(id.clone()),
        (None, None, Some(signed)) => sandbox::signer(gateway, signed).await,
        (None, token, _) => token.as_deref().and_then(sandbox_of_token).map(Into::into).ok_or_else(gone),
    }
}

/// A gateway that knows of no node is of no use to a load balancer.
fn health(gateway: &Gateway) -> Answer {
    match gateway.roster().members().any(|member| member.state != aenv_cluster::State::Lost) {
        true => Ok(Json(json!({ "status": "ok" })).into_response()),
        false => Err(no_node()),
    }
}
