//! The bodies that E2B's clients send, and their limits. What aenv cannot do is refused by name.

use std::ops::RangeInclusive;

pub use aenv_routing::PAGE_SIZE;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::responses::Durability;
use crate::sandbox::{Content, Size};

pub const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
/// Firecracker's limit.
const CPUS: RangeInclusive<u32> = 1..=32;
const MIN_MEMORY_MIB: u32 = 128;
const RETENTION_SECONDS: RangeInclusive<u32> = 3600..=100 * 366 * 86400;
const FORKS: RangeInclusive<u32> = 1..=100;

/// A JSON body. Clients differ in content type, and some send no body where others send `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|why| ApiError::new(why.status(), why.body_text()))?;
        let json = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            b"" | b"null" => b"{}",
            json => json,
        };
        let invalid = |why: String| ApiError::invalid(format!("the request's body is not valid: {why}"));
        let value: serde_json::Map<_, _> =
            serde_json::from_slice(json).map_err(|why| invalid(why.to_string()))?;
        serde_path_to_error::deserialize(Value::Object(value))
            .map(Self)
            .map_err(|why| invalid(why.to_string()))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    pub timeout: Option<u32>,
    /// If false, a paused sandbox starts from its disk alone, and can change its size.
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub auto_pause: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Refresh {
    /// Seconds; 15 by default.
    pub duration: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetRetention {
    /// Null is for ever.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub paused_retention_seconds: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
pub struct SetTimeout {
    pub timeout: u32,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Fork {
    count: Option<u32>,
    pub timeout: Option<u32>,
}

impl Fork {
    pub fn count(&self) -> Result<usize, ApiError> {
        Ok(within("count", self.count, FORKS)?.unwrap_or(1) as usize)
    }
}

/// The query of a request that can wait for a capture to become safer.
#[derive(Clone, Copy, Deserialize, IntoParams)]
pub struct Wait {
    #[param(inline)]
    pub wait: Option<Durability>,
}

/// What a `memory` field asks for.
pub fn content(memory: Option<bool>) -> Content {
    if memory == Some(false) { Content::DiskOnly } else { Content::Full }
}

pub fn size(api: &Api, cpu_count: Option<u32>, memory_mb: Option<u32>) -> Result<Size, ApiError> {
    Ok(Size {
        cpus: within("cpuCount", cpu_count, CPUS)?,
        memory_mib: within("memoryMB", memory_mb, MIN_MEMORY_MIB..=api.max_memory_mib)?,
        disk_bytes: None,
    })
}

pub fn retention(seconds: Option<u32>) -> Result<Option<u32>, ApiError> {
    within("pausedRetentionSeconds", seconds, RETENTION_SECONDS)
}

/// Rounded up to a whole second, which is all that the store keeps.
pub fn expiry(seconds: Option<u32>) -> Result<Option<Timestamp>, ApiError> {
    let seconds = within("expiresInSeconds", seconds, 1..=*RETENTION_SECONDS.end())?;
    let after = |seconds| Timestamp::from_second(Timestamp::now().as_second() + 1 + i64::from(seconds));
    Ok(seconds.map(|seconds| after(seconds).unwrap_or(Timestamp::MAX)))
}

/// Clients send an empty list or object for a feature that they do not use.
pub fn has_content(value: &Option<Value>) -> bool {
    match value {
        Some(Value::Object(fields)) => !fields.is_empty(),
        Some(Value::Array(items)) => !items.is_empty(),
        other => other.is_some(),
    }
}

pub fn refuse(feature: &str, asked_for: bool) -> Result<(), ApiError> {
    if asked_for { Err(ApiError::invalid(format!("aenv does not support `{feature}`"))) } else { Ok(()) }
}

pub fn within(field: &str, value: Option<u32>, range: RangeInclusive<u32>) -> Result<Option<u32>, ApiError> {
    match value {
        Some(value) if !range.contains(&value) => Err(ApiError::invalid(format!(
            "{field} is {value}, but must be from {} to {}",
            range.start(),
            range.end()
        ))),
        _ => Ok(value),
    }
}
