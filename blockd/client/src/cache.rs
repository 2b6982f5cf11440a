//! Looking at the cache and controlling it: what is asked, what is answered, and the calls.

use std::num::NonZeroU64;

use aenv_registry_cache::SnapshotId;
use aenv_registry_cache::cache::{Pin, User};
use aenv_registry_cache::prefetch::Extent;
use serde::{Deserialize, Serialize};

use crate::protocol::Request;
use crate::{Client, Error, Refusal, Status};

/// A job for each of a list of images. One that fails does not stop the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub action: Action,
    /// Names or snapshot IDs.
    pub names: Vec<String>,
    /// Each stands for all names that start with it.
    pub prefixes: Vec<String>,
    /// For all of the job's fetches together.
    pub bytes_per_second: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Warm(Extent),
    Pin,
    Unpin,
    Evict,
}

/// Bytes are as stored. What is planned grows as images are looked at.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub found: u64,
    pub done: u64,
    pub failed: u64,
    pub bytes_planned: u64,
    pub bytes_fetched: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub progress: Progress,
    /// The first hundred.
    pub failures: Vec<Failure>,
    pub warning: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub name: String,
    #[serde(flatten)]
    pub refusal: Refusal,
}

impl Outcome {
    /// What went wrong, a line for each name; `None` if nothing did.
    pub fn problem(&self) -> Option<String> {
        let Progress { failed, found, .. } = self.progress;
        let lines =
            self.failures.iter().map(|Failure { name, refusal }| match refusal.message.contains(name) {
                true => refusal.message.clone(),
                false => format!("{name}: {refusal}"),
            });
        let heading = (found > 1).then(|| format!("{failed} of {found} failed:"));
        (failed > 0).then(|| heading.into_iter().chain(lines).collect::<Vec<_>>().join("\n  "))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    #[serde(flatten)]
    pub daemon: Status,
    /// The share of reads that did not wait for the store; `None` before the first.
    pub hit_rate: Option<f64>,
    pub pins: Vec<Pin>,
    pub largest_users: Vec<User>,
}

impl Client {
    pub async fn cache_status(&self) -> Result<CacheStatus, Error> {
        self.call(Request::CacheStatus).await
    }

    /// Warming stops if this is dropped. The other actions run to their end.
    pub async fn run_job(&self, job: Job, report: impl FnMut(Progress)) -> Result<Outcome, Error> {
        self.call_with_progress(Request::Job(job), report).await
    }

    /// Drops all that is not pinned.
    pub async fn evict_all(&self) -> Result<(), Error> {
        self.call(Request::EvictAll).await
    }

    pub async fn resize_cache(&self, bytes: u64) -> Result<(), Error> {
        self.call(Request::Resize { bytes }).await
    }

    /// Says what to call a snapshot that is about to be attached, among the cache's users.
    pub async fn label(&self, snapshot: SnapshotId, name: &str) -> Result<(), Error> {
        self.call(Request::Label { snapshot, name: name.into() }).await
    }
}
