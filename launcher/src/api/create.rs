//! Creating a sandbox: from what a client asks for to a wish, importing what the store lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_registry_cache::Error::UnknownName;
use aenv_settings::TimeoutChoice;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::Api;
use super::drives::{self, AttachedDrive};
use super::error::ApiError;
use super::limits::Limits;
use super::network::NetworkConfig;
use super::repeats::{Marked, mark};
use super::requests::{Body, DEFAULT_TIMEOUT_SECONDS, content, has_content, refuse, retention, size};
use super::responses::Connection;
use crate::error::Error;
use crate::imports::Import;
use crate::sandbox::{OnTimeout, Size, Terms, Wish};

/// That of an import which is not told another.
pub const USUAL_DISK_BYTES: u64 = 64 << 30;
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    /// A template, an image, a snapshot or a registry's reference. `/sandboxes` needs it.
    #[serde(rename = "templateID")]
    #[schema(example = "base")]
    template_id: Option<String>,
    /// `/sandboxes-cold` needs this in its place, and imports it if the store lacks it.
    image: Option<String>,
    /// If false, a snapshot's memory is left aside.
    memory: Option<bool>,
    park_seconds: Option<u32>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    attached_drives: Option<Vec<AttachedDrive>>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkConfig>,
    limits: Option<Limits>,
    /// Refused.
    volume_mounts: Option<Value>,
    /// Refused.
    iam: Option<Value>,
    /// Refused.
    mcp: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct AutoResume {
    enabled: bool,
}

/// Whether the client said that a name is that of an image in a registry.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Template,
    Image,
}

type Answer = Result<(StatusCode, Json<Connection>), ApiError>;

/// Start a sandbox
#[utoipa::path(post, path = "/sandboxes", request_body = Create,
    responses((status = 201, description = "It takes commands", body = Connection)))]
pub async fn create(State(api): State<Arc<Api>>, marked: Marked, Body(body): Body<Create>) -> Answer {
    let (template, naming) = match body.metadata_value(&api.serving.image_key) {
        Some(image) if api.serving.registries.is_empty() => (image.into(), Naming::Template),
        Some(image) => (image.into(), Naming::Image),
        None => (body.template_id.clone().ok_or_else(|| lacks("templateID"))?, Naming::Template),
    };
    start(&api, template, naming, body, mark(marked)).await
}

/// Start a sandbox from an image's disk
///
/// It pauses at its timeout, unless `autoPause` is false.
#[utoipa::path(post, path = "/sandboxes-cold", request_body = Create,
    responses((status = 201, description = "It takes commands", body = Connection)))]
pub async fn create_cold(State(api): State<Arc<Api>>, marked: Marked, Body(body): Body<Create>) -> Answer {
    let image = body.image.as_deref().ok_or_else(|| lacks("image"))?;
    let image = image.strip_prefix("docker://").unwrap_or(image).into();
    let body = Create { memory: Some(false), auto_pause: body.auto_pause.or(Some(true)), ..body };
    start(&api, image, Naming::Image, body, mark(marked)).await
}

fn lacks(field: &str) -> ApiError {
    ApiError::invalid(format!("the request's body lacks {field}"))
}

async fn start(
    api: &Api,
    template: String,
    naming: Naming,
    mut options: Create,
    mark: Option<String>,
) -> Answer {
    if let Some(made) = api.sandboxes.marked(mark.as_deref()).first() {
        return Ok((StatusCode::CREATED, Json(Connection::new(api, &made.view().record))));
    }
    let (size, content, drives) =
        (options.size(api)?, content(options.memory), options.attached_drives.take());
    let terms = options.into_terms(api)?;
    let drives = drives::resolve(api, drives.unwrap_or_default(), naming).await?;
    let wish = Wish { template, content, size, drives, terms, mark };
    let sandbox = match api.sandboxes.create(wish.clone()).await {
        Err(Error::Catalogue(UnknownName(_))) => {
            import(api, &wish.template, naming, size.disk_bytes).await?;
            api.sandboxes.create(wish).await
        }
        outcome => outcome,
    };
    let record = sandbox?.view().record;
    aenv_telemetry::request::name_sandbox(&record.id);
    Ok((StatusCode::CREATED, Json(Connection::new(api, &record))))
}

/// Imports a name that the store lacks, if that is wanted. The import goes on if the client leaves.
pub async fn import(
    api: &Api,
    reference: &str,
    naming: Naming,
    disk_bytes: Option<u64>,
) -> Result<(), Error> {
    if naming == Naming::Template && !api.imports.is_automatic(reference) {
        return Err(UnknownName(reference.into()).into());
    }
    let disk_size = disk_bytes.filter(|&bytes| bytes > USUAL_DISK_BYTES);
    let import = Import { reference: Some(reference.into()), disk_size, ..Import::default() };
    api.imports.start(import)?.outcome().await.map(drop)
}

impl Create {
    fn metadata_value(&self, key: &Option<String>) -> Option<&str> {
        Some(self.metadata.as_ref()?.get(key.as_ref()?)?.trim()).filter(|value| !value.is_empty())
    }

    fn size(&self, api: &Api) -> Result<Size, ApiError> {
        let (mut cpus, mut memory_mib, mut disk_mib) = (self.cpu_count, self.memory_mb, self.disk_size_mb);
        if let Some(name) = self.metadata_value(&api.serving.size_key) {
            let named = api.serving.sizes.get(name).ok_or_else(|| {
                let known: Vec<_> = api.serving.sizes.keys().map(String::as_str).collect();
                ApiError::invalid(format!("the size {name:?} is none of this server's: {}", known.join(", ")))
            })?;
            cpus.get_or_insert(named.cpus);
            memory_mib.get_or_insert(named.memory_mib);
            disk_mib = disk_mib.or(named.disk_mib);
        }
        Ok(Size { disk_bytes: drives::disk_bytes(disk_mib)?, ..size(api, cpus, memory_mib)? })
    }

    fn into_terms(self, api: &Api) -> Result<Terms, ApiError> {
        refuse("volumeMounts", has_content(&self.volume_mounts))?;
        refuse("iam", has_content(&self.iam))?;
        refuse("mcp", self.mcp.is_some())?;
        let auto_pause = self.auto_pause.unwrap_or(api.serving.on_timeout == TimeoutChoice::Pause);
        let auto_resume = self.auto_resume.is_some_and(|it| it.enabled);
        if auto_resume && (!auto_pause || self.auto_pause_memory == Some(false)) {
            return Err(ApiError::invalid("autoResume needs autoPause, with memory"));
        }
        let env = self.env_vars.unwrap_or_default();
        for (name, value) in &env {
            let flaw = if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                "is empty or has '=', or it or its value has a NUL"
            } else if name.len() + value.len() > MAX_VARIABLE_BYTES {
                "is longer, with its value, than the 128 KiB that Linux allows"
            } else {
                continue;
            };
            return Err(ApiError::invalid(format!("envVars: {name:.100?} {flaw}")));
        }
        Ok(Terms {
            env,
            metadata: self.metadata.unwrap_or_default(),
            timeout_seconds: self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
            on_timeout: if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill },
            timeout_keeps: content(self.auto_pause_memory),
            park_seconds: self.park_seconds.or(api.park_seconds).filter(|&seconds| seconds > 0),
            auto_resume,
            retention_seconds: retention(self.paused_retention_seconds)?,
            network: self.network.unwrap_or_default().into_terms(self.allow_internet_access)?,
            allowance: self.limits.unwrap_or_default().into_allowance(&api.containment)?,
        })
    }
}
