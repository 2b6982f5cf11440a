//! Templates and builds as E2B's clients read them.

use aenv_builder::Summary;
use aenv_registry_cache::{Build, BuildId, BuildState, LogEntry, LogLevel};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::responses::whole_milliseconds;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

impl BuildStatus {
    pub fn of(build: &Build) -> Self {
        match build.state {
            BuildState::Requested => Self::Waiting,
            BuildState::Running { .. } => Self::Building,
            BuildState::Ready { .. } => Self::Ready,
            BuildState::Failed { .. } => Self::Error,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct BuildSize {
    #[serde(rename = "buildID")]
    #[schema(value_type = String)]
    build_id: BuildId,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
}

impl BuildSize {
    fn of(build: Option<&Build>) -> Self {
        let disk_size =
            |build: &Build| if let BuildState::Ready { disk_size, .. } = build.state { disk_size } else { 0 };
        Self {
            build_id: build.map_or(BuildId([0; 16]), |build| build.id),
            cpu_count: build.map_or(0, |build| build.cpus),
            memory_mb: build.map_or(0, |build| build.memory_mib),
            disk_size_mb: build.map_or(0, disk_size) >> 20,
            envd_version: aenv_vmm::E2B_VERSION,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateBuild {
    #[serde(flatten)]
    size: BuildSize,
    status: BuildStatus,
    #[schema(value_type = String)]
    created_at: Timestamp,
    #[schema(value_type = String)]
    updated_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    finished_at: Option<Timestamp>,
    tags: Vec<String>,
}

impl From<Build> for TemplateBuild {
    fn from(build: Build) -> Self {
        let (status, updated_at) = (BuildStatus::of(&build), whole_milliseconds(build.updated_at));
        Self {
            size: BuildSize::of(Some(&build)),
            status,
            created_at: whole_milliseconds(build.created_at),
            updated_at,
            finished_at: [BuildStatus::Ready, BuildStatus::Error].contains(&status).then_some(updated_at),
            tags: build.tags,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateInfo {
    /// Its name.
    #[serde(rename = "templateID")]
    template_id: String,
    names: Vec<String>,
    aliases: Vec<String>,
    public: bool,
    is_default: bool,
    #[schema(value_type = String)]
    created_at: Timestamp,
    #[schema(value_type = String)]
    updated_at: Timestamp,
    /// aenv keeps neither this nor the next two, which clients require.
    created_by: Option<String>,
    last_spawned_at: Option<String>,
    spawn_count: u32,
    build_count: usize,
    build_status: BuildStatus,
    #[serde(flatten)]
    size: BuildSize,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<TemplateBuild>,
}

impl From<Summary> for TemplateInfo {
    fn from(
        Summary { repository, is_public, created_at, updated_at, build_count, default, latest }: Summary,
    ) -> Self {
        Self {
            names: vec![repository.clone()],
            aliases: vec![repository.clone()],
            public: is_public,
            is_default: repository == "base",
            template_id: repository,
            created_at: whole_milliseconds(created_at),
            updated_at: whole_milliseconds(updated_at),
            created_by: None,
            last_spawned_at: None,
            spawn_count: 0,
            build_count,
            build_status: latest.as_ref().map_or(BuildStatus::Waiting, BuildStatus::of),
            size: BuildSize::of(default.as_ref().or(latest.as_ref())),
            default_build: default.map(Into::into),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct BuildLogEntry {
    #[schema(value_type = String)]
    timestamp: Timestamp,
    /// `debug`, `info`, `warn` or `error`.
    #[schema(value_type = String)]
    level: LogLevel,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

impl From<&LogEntry> for BuildLogEntry {
    fn from(entry: &LogEntry) -> Self {
        let LogEntry { timestamp, level, message, step } = entry.clone();
        Self { timestamp, level, message, step }
    }
}
