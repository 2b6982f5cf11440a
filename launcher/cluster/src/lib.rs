//! What a cluster's parts say to each other and to etcd.
//!
//! ```text
//! client ──▶ gateway ──HTTP──▶ node ──▶ store      gateway, node ──gRPC──▶ scheduler ──HTTP──▶ node
//! ```
//!
//! etcd holds the [`Roster`]: which nodes there are, and which of them live. Nodes report what they have to each of
//! the [`Schedulers`], which keep that in memory only. [`Nodes`] calls a node, with the messages in [`wire`].
//! None of them decides who has a sandbox: its deed in the store does.

mod etcd;
mod nodes;
mod roster;
mod schedulers;
pub mod wire;

#[allow(clippy::all, reason = "generated")]
pub mod proto {
    tonic::include_proto!("aenv.v1");
}

use aenv_registry_cache::{LayerId, MemberId};

pub use etcd::{Etcd, Lease};
pub use nodes::{CallError, Contact, Nodes};
pub use roster::{Entries, Member, Registration, Roster, State};
pub use schedulers::{Scheduler, Schedulers};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("etcd cannot be used: {0}")]
    Etcd(String),
    #[error("no scheduler answers: {0}")]
    NoScheduler(String),
    #[error("the cluster has no node that takes sandboxes; `aenv node list` shows why")]
    NoNode,
    #[error("cannot read {path}")]
    Read { path: std::path::PathBuf, source: std::io::Error },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// As the scheduler's protocol has it.
pub fn node_number(MemberId(id): MemberId) -> u64 {
    u64::from_be_bytes(id)
}

pub fn node_id(number: u64) -> MemberId {
    MemberId(number.to_be_bytes())
}

pub fn layer_number(LayerId(id): LayerId) -> u64 {
    u64::from_be_bytes(*id.first_chunk().expect("an ID is longer"))
}

/// Whoever sorts the same choices by this gets the same order, which changes little when a choice comes or goes.
pub fn rank(key: &[u8], choice: &[u8]) -> [u8; 32] {
    blake3::Hasher::new().update(key).update(choice).finalize().into()
}
