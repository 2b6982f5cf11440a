//! The routes for one sandbox. Clients parse a body only under the exact status that each has here.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Serialize;

use super::Api;
use super::error::ApiError;
use super::repeats::{Marked, mark};
use super::requests::{self, Body, DEFAULT_TIMEOUT_SECONDS, Wait, content, retention};
use super::responses::{Connection, Detail, Durability};
use crate::error::Error;
use crate::sandbox::{Amendment, Born, Connect, Connected, EndReason, Fork, OnTimeout, Pause, Sandbox};

const DEFAULT_REFRESH_SECONDS: u32 = 15;

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Child {
    Sandbox(Connection),
    Error(ApiError),
}

/// Describe a sandbox
#[utoipa::path(get, path = "/sandboxes/{id}", params(Wait), 
    responses((status = 200, description = "Running or paused", body = Detail)))]
pub async fn info(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Answer<Detail> {
    let sandbox = api.sandboxes.find_current(&id).await?;
    await_pause(&sandbox, wait).await?;
    Ok((StatusCode::OK, Json(Detail::new(&api, &sandbox.view().record))))
}

/// Resume a sandbox if it is paused, and let it live at least this long
#[utoipa::path(post, path = "/sandboxes/{id}/connect", request_body = Option<requests::Connect>,
    responses((status = 200, description = "It was running", body = Connection),
        (status = 201, description = "It was resumed", body = Connection)))]
pub async fn connect(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Connect>,
) -> Answer<Connection> {
    let (connected, connection) = take_up(&api, &id, body).await?;
    Ok((if connected == Connected::Resumed { StatusCode::CREATED } else { StatusCode::OK }, connection))
}

/// Resume a paused sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/resume", request_body = Option<requests::Connect>,
    responses((status = 201, description = "It takes commands", body = Connection)))]
pub async fn resume(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Connect>,
) -> Answer<Connection> {
    if !api.sandboxes.find(&id).await?.view().record.is_paused() {
        return Err(ApiError::new(StatusCode::CONFLICT, format!("the sandbox {id} is running already")));
    }
    Ok((StatusCode::CREATED, take_up(&api, &id, body).await?.1))
}

/// Let a running sandbox live at least this long
#[utoipa::path(post, path = "/sandboxes/{id}/refreshes", request_body = Option<requests::Refresh>,
    responses((status = 204, description = "Done")))]
pub async fn refresh(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Refresh>,
) -> Result<StatusCode, ApiError> {
    amend(&api, &id, Amendment::Extension(body.duration.unwrap_or(DEFAULT_REFRESH_SECONDS))).await
}

/// Set how long a sandbox is kept after it pauses
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", request_body = requests::SetRetention,
    responses((status = 204, description = "Done")))]
pub async fn set_retention(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::SetRetention>,
) -> Result<StatusCode, ApiError> {
    amend(&api, &id, Amendment::Retention(retention(body.paused_retention_seconds)?)).await
}

/// Let a running sandbox live this long from now
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", request_body = requests::SetTimeout,
    responses((status = 204, description = "Done")))]
pub async fn set_timeout(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::SetTimeout>,
) -> Result<StatusCode, ApiError> {
    amend(&api, &id, Amendment::Timeout(body.timeout)).await
}

/// Save a sandbox, and stop its VM
#[utoipa::path(post, path = "/sandboxes/{id}/pause", params(Wait), request_body = Option<requests::Pause>,
    responses((status = 204, description = "Paused; 409 if it was already")))]
pub async fn pause(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    Body(body): Body<requests::Pause>,
) -> Result<StatusCode, ApiError> {
    let sandbox = api.sandboxes.find_current(&id).await?;
    let require_healthy = body.require_healthy_guest == Some(true);
    let paused = sandbox.pause(Pause { content: content(body.memory), require_healthy }).await;
    // Whoever hears "paused already" must be able to rely on the wait too.
    if let Ok(()) | Err(Error::Paused(_)) = paused {
        await_pause(&sandbox, wait)
            .await
            .map_err(|error| error.because("the sandbox was paused, but the wait failed"))?;
    }
    paused?;
    Ok(StatusCode::NO_CONTENT)
}

/// Start copies of a sandbox as it is now
#[utoipa::path(post, path = "/sandboxes/{id}/fork", request_body = Option<requests::Fork>,
    responses((status = 201, description = "One item for each child", body = Vec<Child>)))]
pub async fn fork(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    marked: Marked,
    Body(body): Body<requests::Fork>,
) -> Answer<Vec<Child>> {
    let (count, mark) = (body.count()?, mark(marked));
    let mut children: Vec<_> =
        api.sandboxes.marked(mark.as_deref()).into_iter().map(Born::Here).map(Ok).collect();
    if children.is_empty() {
        children =
            api.sandboxes.find(&id).await?.fork(Fork { count, timeout_seconds: body.timeout, mark }).await?;
    }
    // The parent has moved on, so those that an earlier server did not start cannot be made up for.
    children.resize_with(count, || Err(Error::Interrupted));
    let children = children.into_iter().map(|child| match child {
        Ok(born) => Child::Sandbox(Connection::new(&api, &born.record())),
        Err(error) => Child::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

/// End a sandbox, and discard its state
#[utoipa::path(delete, path = "/sandboxes/{id}", 
    responses((status = 204, description = "Nothing is left of it")))]
pub async fn kill(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Result<StatusCode, ApiError> {
    api.sandboxes.find(&id).await?.end(EndReason::Killed).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn take_up(
    api: &Api,
    id: &str,
    body: requests::Connect,
) -> Result<(Connected, Json<Connection>), ApiError> {
    let connect = Connect {
        timeout_seconds: body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
        content: content(body.memory),
        size: requests::size(api, body.cpu_count, body.memory_mb)?,
        on_timeout: body.auto_pause.map(|pauses| if pauses { OnTimeout::Pause } else { OnTimeout::Kill }),
    };
    let sandbox = api.sandboxes.find(id).await?;
    Ok((sandbox.connect(connect).await?, Json(Connection::new(api, &sandbox.view().record))))
}

async fn amend(api: &Api, id: &str, amendment: Amendment) -> Result<StatusCode, ApiError> {
    api.sandboxes.find_current(id).await?.amend(amendment).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn await_pause(sandbox: &Sandbox, Wait { wait }: Wait) -> Result<(), ApiError> {
    Ok(match wait {
        None | Some(Durability::Frozen) => Ok(()),
        Some(Durability::Captured) => sandbox.await_captured().await,
        Some(Durability::Durable) => sandbox.await_durable().await,
    }?)
}
