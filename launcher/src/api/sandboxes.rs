//! The routes for one sandbox. Clients parse a body only under the exact status that each has here.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Serialize;

use super::Api;
use super::error::ApiError;
use super::requests::{self, Body, DEFAULT_TIMEOUT_SECONDS, Wait, content, refuse};
use super::responses::{Connection, Detail, Durability};
use crate::error::Error;
use crate::sandbox::{Connect, Connected, EndReason, Pause, Sandbox};

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Child {
    Sandbox(Connection),
    Error(ApiError),
}

pub async fn create(State(api): State<Arc<Api>>, Body(body): Body<requests::Create>) -> Answer<Connection> {
    let sandbox = api.sandboxes.create(body.into_wish(&api)?).await?;
    Ok((StatusCode::CREATED, Json(Connection::new(&api, &sandbox.view().record))))
}

pub async fn info(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Answer<Detail> {
    let sandbox = api.sandboxes.find_current(&id).await?;
    await_pause(&sandbox, wait).await?;
    Ok((StatusCode::OK, Json(Detail::new(&api, &sandbox.view().record))))
}

pub async fn connect(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Connect>,
) -> Answer<Connection> {
    let sandbox = api.sandboxes.find(&id).await?;
    let record = sandbox.view().record;
    refuse("cpuCount on connect", body.cpu_count.is_some_and(|cpus| cpus != record.spec.shape.cpus))?;
    refuse("memoryMB on connect", body.memory_mb.is_some_and(|mib| mib != record.spec.shape.memory_mib))?;
    let timeout_seconds = body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let status = match sandbox.connect(Connect { timeout_seconds, content: content(body.memory) }).await? {
        Connected::WasRunning => StatusCode::OK,
        Connected::Resumed => StatusCode::CREATED,
    };
    Ok((status, Json(Connection::new(&api, &record))))
}

pub async fn set_timeout(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::SetTimeout>,
) -> Result<StatusCode, ApiError> {
    api.sandboxes.find(&id).await?.set_timeout(body.timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    Body(body): Body<requests::Pause>,
) -> Result<StatusCode, ApiError> {
    let sandbox = api.sandboxes.find(&id).await?;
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

pub async fn fork(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Fork>,
) -> Answer<Vec<Child>> {
    let children = api.sandboxes.find(&id).await?.fork(body.count()?, body.timeout).await?;
    let children = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Connection::new(&api, &sandbox.view().record)),
        Err(error) => Child::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

pub async fn kill(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Result<StatusCode, ApiError> {
    api.sandboxes.find(&id).await?.end(EndReason::Killed).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn await_pause(sandbox: &Sandbox, Wait { wait }: Wait) -> Result<(), ApiError> {
    Ok(match wait {
        None | Some(Durability::Frozen) => Ok(()),
        Some(Durability::Captured) => sandbox.await_captured().await,
        Some(Durability::Durable) => sandbox.await_durable().await,
    }?)
}
