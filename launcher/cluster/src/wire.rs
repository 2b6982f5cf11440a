//! What is said to a node on its cluster port.
//!
//! That port serves the node's whole API and proxy, with the headers below added, and the routes under [`ROOT`].

use std::collections::BTreeMap;

use aenv_registry_cache::{Deed, MemberId, SnapshotId};
use axum::http::HeaderMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Only for a request that has the header [`CALL`], since a guest's server may have any path.
pub const ROOT: &str = "/cluster/v1";

/// No header that starts with this passes between a client and a guest.
pub const RESERVED: &str = "x-aenv-cluster";
/// In every request: the node that is meant, since its address may have gone to another.
pub const NODE: &str = "x-aenv-cluster-node";
pub const CALL: &str = "x-aenv-cluster-call";
/// In a request for a list or a job: which [`Scope`].
pub const SCOPE: &str = "x-aenv-cluster-scope";
/// In a create: a node that has been given up, and had this idempotency key.
pub const GIVEN_UP: &str = "x-aenv-cluster-given-up";
/// In an error: the [`Hint`], in JSON.
pub const HINT: &str = "x-aenv-cluster-hint";
/// In a page of a list: what each item is sorted by, with commas between. Each would do as the next page's token.
pub const PLACES: &str = "x-aenv-cluster-places";

/// Moves the headers that start with [`RESERVED`] out.
pub fn take_reserved(headers: &mut HeaderMap) -> HeaderMap {
    let names: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with(RESERVED)).cloned().collect();
    names.into_iter().filter_map(|name| Some((name.clone(), headers.remove(name)?))).collect()
}

/// Which part of a list or a job a node is to deal with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Its own sandboxes, and its snapshots that are not durable yet.
    Node,
    /// The snapshots in the store.
    Store,
}

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Store => "store",
        }
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        [Self::Node, Self::Store].into_iter().find(|it| it.name().as_bytes() == name)
    }
}

/// Why a request that did nothing here might succeed on another node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hint {
    /// The sandbox is not here, and did not end here.
    Missing,
    /// The same, but it was here, and another node took it.
    Left,
    /// The node is full, draining or shutting down.
    Refused,
    /// Its VMM cannot restore that memory.
    Incompatible,
    /// The idempotency key is this node's.
    AnsweredBy(MemberId),
    /// The request was meant for another node, or has the wrong secret.
    Stranger,
    #[serde(other)]
    Unknown,
}

/// What a sandbox's deed says.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Whereabouts {
    NoDeed,
    HeldBy(MemberId),
    Offered { keeper: Option<MemberId>, pause: Pause },
}

/// What it takes to resume a paused sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pause {
    pub snapshot: SnapshotId,
    pub memory_mib: u32,
}

/// A sandbox that ended with its node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Casualty {
    pub id: String,
    pub started_at: Timestamp,
    pub metadata: BTreeMap<String, String>,
}

impl Casualty {
    /// A deed has its sandbox's record, once that has been offered.
    pub fn of(Deed { sandbox, description, .. }: &Deed) -> Self {
        Self {
            id: sandbox.clone(),
            started_at: Timestamp::deserialize(&description["started_at"])
                .unwrap_or_else(|_| Timestamp::now()),
            metadata: BTreeMap::deserialize(&description["spec"]["terms"]["metadata"]).unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub running: usize,
    pub paused: usize,
    /// Snapshots that are not durable yet, and builds.
    pub unfinished: usize,
    pub starting: u32,
    /// How many more VMs it could start.
    pub room: u32,
    pub cpu_count: u32,
    /// Shares, from 0 to 1.
    pub cpu_used: f32,
    pub memory_used: f32,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    pub vmm: String,
    /// Whether it knows that it is to be drained, and is empty.
    pub drained: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeyRights {
    /// It is the nodes' own, and not one that was added.
    pub may_manage: bool,
}
