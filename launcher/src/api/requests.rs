//! The bodies that E2B's clients send, and their limits. What aenv cannot do is refused by name.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Api;
use super::error::ApiError;
use super::responses::Durability;
use crate::sandbox::{Content, OnTimeout, Terms, Wish};

pub const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
pub const PAGE_SIZE: u32 = 100;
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

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template_id: String,
    memory: Option<bool>,
    park_seconds: Option<u32>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    network: Option<Value>,
    volume_mounts: Option<Value>,
    iam: Option<Value>,
    mcp: Option<Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

impl Create {
    pub fn into_wish(self, api: &Api) -> Result<Wish, ApiError> {
        let has_content = |value: &Option<Value>| match value {
            Some(Value::Object(fields)) => !fields.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            other => other.is_some(),
        };
        let (auto_pause, auto_resume) =
            (self.auto_pause == Some(true), self.auto_resume.is_some_and(|it| it.enabled));
        refuse("network", has_content(&self.network))?;
        refuse("volumeMounts", has_content(&self.volume_mounts))?;
        refuse("iam", has_content(&self.iam))?;
        refuse("mcp", self.mcp.is_some())?;
        if auto_resume && (!auto_pause || self.auto_pause_memory == Some(false)) {
            return Err(ApiError::invalid("autoResume needs autoPause, with memory"));
        }
        let env = self.env_vars.unwrap_or_default();
        let unfit = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = env.iter().find(unfit) {
            return Err(ApiError::invalid(format!(
                "envVars: {name:?} is empty or has '=', or it or its value has a NUL"
            )));
        }
        Ok(Wish {
            template: self.template_id,
            content: content(self.memory),
            cpus: within("cpuCount", self.cpu_count, CPUS)?,
            memory_mib: within("memoryMB", self.memory_mb, MIN_MEMORY_MIB..=api.max_memory_mib)?,
            terms: Terms {
                env,
                metadata: self.metadata.unwrap_or_default(),
                timeout_seconds: self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
                on_timeout: if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill },
                timeout_keeps: content(self.auto_pause_memory),
                park_seconds: self.park_seconds.or(api.park_seconds).filter(|&seconds| seconds > 0),
                auto_resume,
                retention_seconds: within(
                    "pausedRetentionSeconds",
                    self.paused_retention_seconds,
                    RETENTION_SECONDS,
                )?,
            },
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    pub timeout: Option<u32>,
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
}

#[derive(Deserialize)]
pub struct SetTimeout {
    pub timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
}

#[derive(Deserialize)]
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
#[derive(Deserialize)]
pub struct Wait {
    pub wait: Option<Durability>,
}

/// What a `memory` field asks for.
pub fn content(memory: Option<bool>) -> Content {
    if memory == Some(false) { Content::DiskOnly } else { Content::Full }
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
