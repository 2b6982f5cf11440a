//! The way from clients to guests' ports: envd's, and any other.

mod dial;
mod exchange;

use std::io;
use std::sync::Arc;

use aenv_cluster::wire::Hint;
use aenv_registry_cache::describe;
use aenv_routing::{Route, TRAFFIC_TOKEN};
use aenv_vmm::{AGENT_PORT, Guest};
use axum::body::HttpBody;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{StatusCode, Version};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;

use super::Api;
use super::error::ApiError;
use super::requests::DEFAULT_TIMEOUT_SECONDS;
use crate::error::Error;
use crate::sandbox::State::Parked;
use crate::sandbox::{Connect, Content, Sandbox, Size, Visit};
use aenv_transport::same_secret;
use exchange::Target;

/// Takes the requests that are meant for a sandbox, and lets the others go on to the API.
pub async fn divert(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    match Route::of(&mut request) {
        Ok(Some(route)) => {
            // A body that is left unread may end the connection, so the client must not send more on it.
            let has_body = request.version() == Version::HTTP_11 && !request.body().is_end_stream();
            let response = match pass_on(&api, route, request).await {
                Err(refusal) if has_body => ([(CONNECTION, "close")], refusal).into_response(),
                outcome => outcome.into_response(),
            };
            aenv_telemetry::request::count_for_guest(response.status());
            response
        }
        Ok(None) => next.run(request).await,
        Err(error) => ApiError::from(error).into_response(),
    }
}

/// Turn this connection into one to a port of the sandbox
///
/// The request needs the headers `Connection: upgrade` and `Upgrade: tcp`.
#[utoipa::path(get, path = "/sandboxes/{id}/ports/{port}", responses((status = 101, description = "Connected")))]
pub async fn tunnel(
    State(api): State<Arc<Api>>,
    Path((id, port)): Path<(String, u16)>,
    mut request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let sandbox = api.sandboxes.find(&id).await?;
    let client = request.extensions_mut().remove::<OnUpgrade>();
    let client = client.ok_or_else(|| ApiError::invalid("the request lacks the header `Upgrade: tcp`"))?;
    let (guest, visit) = enter(&sandbox).await?;
    let server = dial::plain(&guest, &sandbox.view().record.spec.terms.network, port).await;
    let server = server.map_err(|error| unreachable_port(&api, &id, port, &error))?;
    tokio::spawn(exchange::splice(client, server, visit));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "tcp")]))
}

async fn pass_on(api: &Api, route: Route, request: Request) -> Result<Response, ApiError> {
    let (id, port) = (identify(api, &route)?, route.port);
    let sandbox = api.sandboxes.get(&id).map_err(refusal)?;
    // A gateway that remembers this node must not hear "paused" of a sandbox that runs on another.
    let sandbox = if api.is_in_cluster() {
        api.sandboxes.unless_taken(sandbox).await.map_err(refusal)?
    } else {
        sandbox
    };
    let record = sandbox.view().record;
    if let Some(token) = record.traffic_token().filter(|_| port != AGENT_PORT)
        && !request
            .headers()
            .get(TRAFFIC_TOKEN)
            .is_some_and(|it| same_secret(token.as_bytes(), it.as_bytes()))
    {
        let message =
            "the sandbox's ports are private, and the header E2B-Traffic-Access-Token is missing or wrong";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    if port == AGENT_PORT
        && request.uri().path() == "/health"
        && (matches!(record.state, Parked) || record.is_moving)
    {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    // envd checks its token itself, but a stranger is not to cost a restore.
    let (guest, visit) = if port != AGENT_PORT || route.proves(&record.token) {
        enter(&sandbox).await?
    } else {
        match sandbox.try_visit() {
            Some(visit) => (sandbox.view().guest.ok_or_else(|| paused(&id))?, visit),
            None if request.uri().path() == "/health" => return Ok(StatusCode::NO_CONTENT.into_response()),
            None => {
                return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the access token is missing or wrong"));
            }
        }
    };
    let target = Target { guest, network: &record.spec.terms.network, port, visit };
    exchange::exchange(target, &api.keys, request)
        .await
        .map_err(|error| unreachable_port(api, &id, port, &error))
}

fn identify(api: &Api, route: &Route) -> Result<String, ApiError> {
    match (&route.sandbox, &route.token) {
        (Some(id), _) => Ok(id.clone()),
        // Old SDKs send only the token after a connect.
        (None, Some(token)) => api
            .sandboxes
            .id_with_token(token)
            .ok_or_else(|| gone("the sandbox with this token was not found").with_hint(Hint::Missing)),
        (None, None) => {
            let signer = api.sandboxes.list().into_iter().find(|view| route.proves(&view.record.token));
            let unknown =
                || ApiError::new(StatusCode::UNAUTHORIZED, "the signature is not that of any sandbox");
            Ok(signer.ok_or_else(unknown)?.record.id.clone())
        }
    }
}

/// Resumes it if its terms say so, and wakes it if it is parked.
async fn enter(sandbox: &Sandbox) -> Result<(Guest, Visit), ApiError> {
    let record = sandbox.view().record;
    if record.is_paused() && record.spec.terms.auto_resume {
        let timeout_seconds = record.spec.terms.timeout_seconds.max(DEFAULT_TIMEOUT_SECONDS);
        let connect =
            Connect { timeout_seconds, content: Content::Full, size: Size::default(), on_timeout: None };
        sandbox.connect(connect).await.map_err(refusal)?;
    }
    let visit = sandbox.visit().await.map_err(refusal)?;
    Ok((sandbox.view().guest.ok_or_else(|| paused(&record.id))?, visit))
}

fn unreachable_port(api: &Api, id: &str, port: u16, error: &io::Error) -> ApiError {
    match api.sandboxes.get(id) {
        // Part of the request may have arrived, so it is not for another node to try.
        Err(ended) => refusal(ended).without_hint(),
        Ok(sandbox) if sandbox.view().record.is_paused() => paused(id),
        Ok(_) if error.kind() == io::ErrorKind::ConnectionRefused => {
            gone(format!("the sandbox is running, but the port is not open: nothing listens on {port}"))
        }
        Ok(_) => gone(format!("the sandbox's port {port} gave no answer: {}", describe(error))),
    }
}

fn refusal(error: Error) -> ApiError {
    if let Error::NotFound { .. } = error {
        ApiError::from(error).with_status(StatusCode::BAD_GATEWAY)
    } else {
        error.into()
    }
}

fn paused(id: &str) -> ApiError {
    gone(format!("the sandbox {id} was not found running: it is paused"))
}

/// Clients tell a dead sandbox from an unreachable one by the words "was not found" in a 502.
fn gone(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}
