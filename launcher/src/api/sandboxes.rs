//! The routes for one sandbox. Clients parse a body only under the exact status that each has here.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Serialize;

use super::Api;
use super::error::ApiError;
use super::requests::{self, Body, DEFAULT_TIMEOUT_SECONDS, refuse};
use super::responses::{Connection, Detail};
use crate::sandbox::Connected;

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Child {
    Sandbox(Connection),
    Error(ApiError),
}

pub async fn create(State(api): State<Arc<Api>>, Body(body): Body<requests::Create>) -> Answer<Connection> {
    let sandbox = api.sandboxes.create(body.into_wish(api.max_memory_mib)?).await?;
    Ok((StatusCode::CREATED, Json(Connection::new(&api, &sandbox.view().record))))
}

pub async fn info(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Answer<Detail> {
    Ok((StatusCode::OK, Json(Detail::new(&api, &api.sandboxes.get(&id)?.view().record))))
}

pub async fn connect(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Connect>,
) -> Answer<Connection> {
    let sandbox = api.sandboxes.get(&id)?;
    let record = sandbox.view().record;
    refuse("memory: false", body.memory == Some(false))?;
    refuse("cpuCount on connect", body.cpu_count.is_some_and(|cpus| cpus != record.spec.shape.cpus))?;
    refuse("memoryMB on connect", body.memory_mb.is_some_and(|mib| mib != record.spec.shape.memory_mib))?;
    let status = match sandbox.connect(body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)).await? {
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
    api.sandboxes.get(&id)?.set_timeout(body.timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Pause>,
) -> Result<StatusCode, ApiError> {
    let sandbox = api.sandboxes.get(&id)?;
    refuse("memory: false", body.memory == Some(false))?;
    sandbox.pause(body.require_healthy_guest == Some(true)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn fork(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<requests::Fork>,
) -> Answer<Vec<Child>> {
    let children = api.sandboxes.get(&id)?.fork(body.count()?, body.timeout).await?;
    let children = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Connection::new(&api, &sandbox.view().record)),
        Err(error) => Child::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

pub async fn kill(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Result<StatusCode, ApiError> {
    api.sandboxes.get(&id)?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}
