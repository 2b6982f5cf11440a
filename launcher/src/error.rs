//! Why an operation on a sandbox failed. `api::error` decides what a client sees of it.

use std::io;

use crate::sandbox::EndReason;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// E2B's clients look for the words "was not found", so no other error may contain them.
    #[error("the sandbox {id} was not found{}", .ended.as_ref().map(|why| format!(": {why}")).unwrap_or_default())]
    NotFound { id: String, ended: Option<EndReason> },
    #[error("the sandbox {0} is paused")]
    Paused(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("the import failed: {0}")]
    Import(String),
    #[error(
        "the snapshot was made by {made_by}, and this node runs {here}; with `memory: false` it starts from its disk alone, as after a power cut"
    )]
    Incompatible { made_by: String, here: String },
    #[error("the sandbox {0} is running, so it has no pause to wait for")]
    Resumed(String),
    #[error("it lacks {missing_mib} MiB of memory for another, after reclaiming and parking what it could")]
    NoMemory { missing_mib: u64 },
    #[error("the deed of the sandbox {id} cannot be read; a newer aenv may have written it")]
    Deed { id: String, source: serde_json::Error },
    #[error("the guest's agent does not answer")]
    Unresponsive(#[source] aenv_vmm::GuestError),
    #[error("an earlier attempt at this fork was cut short, and this child is not known to have started")]
    Interrupted,
    #[error("the node is shutting down")]
    ShuttingDown,
    #[error("the node is being drained, and no other has taken this")]
    Draining,
    #[error("storage failed: {0}")]
    StorageFault(String),
    #[error("cannot write the sandbox's record")]
    Record(#[source] io::Error),

    #[error(transparent)]
    Catalogue(#[from] aenv_registry_cache::Error),
    #[error(transparent)]
    Cluster(#[from] aenv_cluster::Error),
    #[error(transparent)]
    OtherNode(#[from] aenv_cluster::CallError),
    #[error(transparent)]
    Blockd(#[from] aenv_blockd_client::Error),
    #[error("the sandbox's network cannot be set up")]
    Network(#[from] aenv_network::Error),
    #[error(transparent)]
    Vmm(#[from] aenv_vmm::Error),
    #[error(transparent)]
    Guest(#[from] aenv_vmm::GuestError),
}

impl Error {
    /// Whether all that is known is that the sandbox is not on this node.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::NotFound { ended: None | Some(EndReason::Moved(_)), .. })
    }
}
