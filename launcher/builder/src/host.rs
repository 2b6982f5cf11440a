//! What the builder needs of the launcher.

use aenv_registry_cache::{RunConfig, Snapshot, SnapshotId};
use aenv_vmm::{Guest, Shape};
use async_trait::async_trait;

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    /// There may be room for a VM later.
    #[error("the node is full: {0}")]
    Full(String),
    /// Only the snapshot's disk can be used here.
    #[error("{0}")]
    Incompatible(String),
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
    #[error("{0}")]
    Failed(String),
}

/// For a registry. Not `Debug`, so that it cannot end up in a log.
#[derive(Clone)]
pub struct Login {
    pub username: String,
    pub password: String,
}

/// What a VM starts as.
#[derive(Clone)]
pub struct Origin {
    pub snapshot: SnapshotId,
    pub disk_size: u64,
    pub config: RunConfig,
}

#[async_trait]
pub trait Host: Send + Sync {
    /// What a name or an ID means. It is durable when this returns.
    async fn find(&self, reference: &str) -> Result<Option<Snapshot>, HostError>;

    /// Deletes one name or checkpoint. Returns whether there was one.
    async fn delete(&self, reference: &str) -> Result<bool, HostError>;

    /// Imports an image under its reference, and reports the bytes done and in all.
    async fn import(
        &self,
        reference: &str,
        login: Option<Login>,
        report: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<SnapshotId, HostError>;

    /// An image with no files.
    async fn empty(&self) -> Result<SnapshotId, HostError>;

    /// The size of a snapshot's sandboxes, unless they ask for another.
    fn shape_of(&self, snapshot: &Snapshot) -> Shape;

    /// Starts a VM of this shape from the disk alone, or with no shape, from the snapshot's memory too.
    async fn start(&self, origin: &Origin, shape: Option<Shape>) -> Result<Box<dyn Workshop>, HostError>;

    async fn await_durable(&self, captured: SnapshotId) -> Result<(), HostError>;

    async fn release(&self, captured: SnapshotId);
}

/// A build's VM. It is no sandbox, so no client sees it, and a server that starts ends it.
#[async_trait]
pub trait Workshop: Send + Sync {
    fn guest(&self) -> Guest;

    fn token(&self) -> &str;

    /// Waits until it cannot go on.
    async fn failure(&self) -> HostError;

    /// Freezes it for good. The result must be released.
    async fn capture(&self, with_memory: bool, config: RunConfig) -> Result<SnapshotId, HostError>;

    /// A drop does not do this.
    async fn stop(self: Box<Self>);
}
