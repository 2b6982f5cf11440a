//! The routes for adding and revoking API keys.

use std::sync::Arc;

use aenv_routing::offered_key;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::error::ApiError;
use super::requests::Body;
use super::responses::whole_milliseconds;
use crate::key::{AddedKey, Keys, MOST_KEYS};

const MAX_NAME: usize = 200;

#[derive(Deserialize, ToSchema)]
pub struct NewKey {
    /// A label, which need not be unique.
    name: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiKey {
    id: String,
    name: String,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    /// Only in the answer that adds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

impl From<AddedKey> for ApiKey {
    fn from(AddedKey { id, name, created_at, .. }: AddedKey) -> Self {
        Self { id, name, created_at: whole_milliseconds(created_at), key: None }
    }
}

/// Add a key
#[utoipa::path(post, path = "/api-keys", request_body = NewKey,
    responses((status = 201, description = "It works at once", body = ApiKey)))]
pub async fn add(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    Body(NewKey { name }): Body<NewKey>,
) -> Result<(StatusCode, Json<ApiKey>), ApiError> {
    if !(1..=MAX_NAME).contains(&name.chars().count()) {
        return Err(ApiError::invalid(format!("a key's name has 1 to {MAX_NAME} characters")));
    }
    let (added, key) = manage(api, &headers, |keys| async move { keys.add(name).await })
        .await?
        .ok_or_else(|| ApiError::invalid(format!("there are {MOST_KEYS} keys already; revoke one first")))?;
    tracing::info!(id = added.id, name = added.name, "a key was added");
    Ok((StatusCode::CREATED, Json(ApiKey { key: Some(key), ..added.into() })))
}

/// List the keys that have been added
#[utoipa::path(get, path = "/api-keys", responses((status = 200, description = "Oldest first", body = Vec<ApiKey>)))]
pub async fn list(State(api): State<Arc<Api>>, headers: HeaderMap) -> Result<Json<Vec<ApiKey>>, ApiError> {
    Ok(Json(
        manage(api, &headers, |keys| async move { Ok(keys.list()) })
            .await?
            .into_iter()
            .map(Into::into)
            .collect(),
    ))
}

/// Revoke a key
#[utoipa::path(delete, path = "/api-keys/{id}", responses((status = 204, description = "No further request with it is taken")))]
pub async fn revoke(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<StatusCode, ApiError> {
    let wanted = id.clone();
    if !manage(api, &headers, |keys| async move { keys.revoke(&wanted).await }).await? {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "no key has that ID; `aenv key list` shows them"));
    }
    tracing::info!(id, "a key was revoked");
    Ok(StatusCode::NO_CONTENT)
}

/// A task of its own, so that a client that goes away cannot leave the keys half changed.
async fn manage<T, F>(
    api: Arc<Api>,
    headers: &HeaderMap,
    work: impl FnOnce(Arc<Keys>) -> F,
) -> Result<T, ApiError>
where
    T: Send + 'static,
    F: Future<Output = std::io::Result<T>> + Send + 'static,
{
    if !offered_key(headers).is_some_and(|key| api.keys.may_manage(key)) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "only the server's own key can manage keys"));
    }
    let done = tokio::spawn(work(api.keys.clone())).await.expect("it does not panic");
    done.map_err(|error| {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot write the keys: {error}"))
    })
}
