//! A sandbox as E2B's clients read it. Some keys must be there even when null, and others must then be absent.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::drives::AttachedDrive;
use super::limits::Limits;
use super::network::NetworkConfig;
use crate::sandbox::{Content, OnTimeout, Publication, Record, State};

/// How safe a pause or a snapshot is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The guest is stopped, and its VM still has its memory.
    Frozen,
    /// It survives the death of any process.
    Captured,
    /// It survives the loss of the node.
    Durable,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Summary {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    /// Obsolete, but required.
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: &'static str,
    alias: String,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Access {
    envd_access_token: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
    domain: String,
}

/// The answer to a create, a connect or a fork.
#[derive(Serialize, ToSchema)]
pub struct Connection {
    #[serde(flatten)]
    summary: Summary,
    #[serde(flatten)]
    access: Access,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(flatten)]
    summary: Summary,
    #[schema(value_type = String, format = DateTime)]
    started_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    end_at: Timestamp,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    state: &'static str,
    metadata: BTreeMap<String, String>,
    paused_retention_seconds: Option<u32>,
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
    /// Of its pause.
    durability: Option<Durability>,
    parked: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    listed: Listed,
    #[serde(flatten)]
    access: Access,
    allow_internet_access: bool,
    network: NetworkConfig,
    attached_drives: Vec<AttachedDrive>,
    limits: Limits,
    lifecycle: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    #[schema(value_type = String)]
    on_timeout: OnTimeout,
}

pub fn state_name(record: &Record) -> &'static str {
    if record.is_paused() { "paused" } else { "running" }
}

impl Summary {
    fn new(record: &Record) -> Self {
        Self {
            template_id: record.spec.shown_template_id(),
            sandbox_id: record.id.clone(),
            client_id: "aenv",
            envd_version: aenv_vmm::E2B_VERSION,
            alias: record.spec.template.clone(),
            cpu_count: record.spec.shape.cpus,
            memory_mb: record.spec.shape.memory_mib,
        }
    }
}

impl Access {
    fn new(api: &Api, record: &Record) -> Self {
        Self {
            envd_access_token: record.token.clone(),
            traffic_access_token: record.traffic_token(),
            domain: api.domain.clone(),
        }
    }
}

impl Connection {
    pub fn new(api: &Api, record: &Record) -> Self {
        Self { summary: Summary::new(record), access: Access::new(api, record) }
    }
}

impl Listed {
    pub fn new(record: &Record) -> Self {
        Self {
            summary: Summary::new(record),
            started_at: whole_milliseconds(record.started_at),
            end_at: whole_milliseconds(record.deadline),
            disk_size_mb: record.spec.config.disk_limit.unwrap_or(record.spec.disk_size) >> 20,
            state: state_name(record),
            metadata: record.spec.terms.metadata.clone(),
            paused_retention_seconds: record.spec.terms.retention_seconds,
            expires_at: record.expires_at().map(whole_milliseconds),
            durability: match (&record.state, record.publication) {
                _ if !record.is_paused() => None,
                (State::Pausing { .. }, _) => Some(Durability::Frozen),
                (_, Publication::Offered) => Some(Durability::Durable),
                _ => Some(Durability::Captured),
            },
            parked: matches!(record.state, State::Parked),
        }
    }
}

impl Detail {
    pub fn new(api: &Api, record: &Record) -> Self {
        let terms = &record.spec.terms;
        Self {
            listed: Listed::new(record),
            access: Access::new(api, record),
            allow_internet_access: terms.network.egress.internet() != Some(false),
            network: (&terms.network).into(),
            attached_drives: record.spec.config.drives.iter().map(Into::into).collect(),
            limits: terms.allowance.on(&api.containment).into(),
            lifecycle: Lifecycle { auto_resume: terms.auto_resume, on_timeout: terms.on_timeout },
            pause_mode: match (&record.state, record.content) {
                _ if !record.is_paused() => None,
                (State::Pausing { content: Content::Full, .. }, _)
                | (State::Paused { .. }, Content::Full) => Some("full"),
                _ => Some("filesystem"),
            },
        }
    }
}

/// As fine as every client keeps, so that a time that comes back in a filter compares as it was shown.
pub fn whole_milliseconds(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}
