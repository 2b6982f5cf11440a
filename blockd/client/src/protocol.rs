//! What is said on blockd's socket: one line of JSON each way, then the connection closes. A job's
//! reply may have lines of progress before it.
//!
//! Every request is safe to repeat, so a client whose blockd died simply asks again.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;

use aenv_guest_pages::Layout;
use aenv_registry_cache::peers::PeerStats;
use aenv_registry_cache::{CacheStats, Checkpoint, LayerId, MemberId, RunConfig, SnapshotId, StoreStats};
use aenv_settings::Credentials;
use serde::{Deserialize, Serialize};

use crate::cache::{Job, Progress};

pub const VERSION: u32 = 2;
/// The cause of every device's fault on a node that was fenced.
pub const GIVEN_UP: &str = "this node was given up, so its layers may have been collected";
/// The socket's name in blockd's folder.
pub const SOCKET: &str = "socket";
/// The name of the socket on which blockd asks who has layers. It writes one line, a JSON list of their IDs. The
/// answer is one line too: for each layer, a list of the addresses of nodes that came by it earlier.
pub const SOURCES_SOCKET: &str = "sources";
/// The longest line. A VMM's state is the largest thing said, at well under a megabyte.
pub const MAX_MESSAGE: u64 = 64 << 20;
/// A message with a VMM's state takes a read or two.
pub const BUFFER_SIZE: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    /// The store that the client means, since an ID makes sense only in one.
    pub store: String,
    pub request: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Attach(Attach),
    Detach { owner: String },
    Capture(Box<Capture>),
    AwaitDurable { snapshot: SnapshotId, hurry: bool },
    AwaitRoom,
    Release { snapshot: SnapshotId },
    AwaitFaults { known: Vec<Fault> },
    Stalled { owner: String, process: Option<u32> },
    Status,
    Metrics,
    Confirm,
    AwaitLife { known: u64 },
    Share(Sharing),
    CacheStatus,
    Job(Job),
    EvictAll,
    Resize { bytes: u64 },
    Label { snapshot: SnapshotId, name: String },
    Exit,
}

pub type Reply<T> = Result<T, Refusal>;

/// A line that is not the reply yet.
#[derive(Debug, Serialize, Deserialize)]
pub enum Interim {
    Progress(Progress),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// The snapshot or the owner does not exist.
    NotFound,
    /// The store cannot be reached; trying again later may help.
    StoreUnavailable,
    /// The request can never succeed as it is.
    Invalid,
    /// Pins are in the way.
    Pinned,
    /// The disk that holds `AENV_HOME` is full.
    DiskFull,
    #[serde(other)]
    Failed,
}

/// Asks for a set of devices, which belong to `owner` until it detaches. Any that it had are removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    /// Letters, digits and `-`.
    pub owner: String,
    /// The snapshot whose disks are served.
    pub disks: Option<SnapshotId>,
    /// Snapshots whose root disks are served after those.
    #[serde(default)]
    pub more_disks: Vec<SnapshotId>,
    pub writable: bool,
    pub memory: Option<MemorySource>,
    /// Whether more guests are likely to start from that memory, unlike from a pause's.
    #[serde(default)]
    pub is_template: bool,
    pub on_fault: OnFault,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemorySource {
    Zeros { size: u64 },
    Snapshot(SnapshotId),
}

/// What becomes of a request that storage has failed for longer than the stall limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFault {
    /// It gets an I/O error.
    Fail,
    /// It is never answered, and the owner is reported: a guest must not carry on after an I/O error.
    Hold,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attached {
    /// Block devices or files, the root first.
    pub disks: Vec<PathBuf>,
    pub memory: Option<AttachedMemory>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachedMemory {
    /// To be mapped privately. Owners that start from one snapshot get the same file, and share its pages.
    pub file: PathBuf,
    /// Where a VMM writes its changed pages, each at its own offset, before a capture.
    pub sink: PathBuf,
    /// `None` for [`MemorySource::Zeros`].
    pub machine: Option<MachineState>,
}

/// What a VMM needs besides memory. blockd keeps it without reading it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineState {
    #[serde(with = "const_hex::serde::no_prefix")]
    pub state: Vec<u8>,
    pub description: serde_json::Value,
}

/// Makes a snapshot of an owner's devices. It can be attached as soon as this is answered, and is uploaded
/// in the background. This node keeps it from being collected until it is released.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capture {
    pub owner: String,
    pub id: SnapshotId,
    pub parent: Option<SnapshotId>,
    pub config: RunConfig,
    pub memory: Option<MemoryCapture>,
    /// The root disk's filesystem is frozen, so its free blocks need not be kept.
    pub is_clean: bool,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryCapture {
    pub machine: MachineState,
    /// A stopped process from whose private mapping of the memory file the changed pages are taken.
    /// `None` if they have been written to the sink.
    pub from_process: Option<GuestProcess>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestProcess {
    pub pid: u32,
    /// The addresses that the memory file was mapped to, in the file's order.
    pub regions: Vec<Range<u64>>,
    /// With it, the pages that the guest has free are left out.
    pub layout: Option<Layout>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fault {
    pub subject: Subject,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Owner(String),
    /// It has waited too long for a page of a memory file. Others who share that file may be unaffected.
    Process(u32),
}

/// Has blockd give chunks to other nodes, and ask them before the store, until it ends or is told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    /// With `None` it neither gives nor asks.
    pub address: Option<SocketAddr>,
    pub credentials: Credentials,
    /// The folder that has [`SOURCES_SOCKET`].
    pub directory: PathBuf,
}

/// A layer of which the cache has a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub layer: LayerId,
    pub cached_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    /// This node's ID in the store.
    pub node: MemberId,
    /// Changes whenever the node starts anew after it was given up.
    #[serde(default)]
    pub life: u64,
    /// `ublk` or `fuse`.
    pub front_end: String,
    pub front_end_reason: String,
    pub store_url: String,
    /// Since blockd started.
    pub store: StoreStats,
    /// Startup records and their copies, which `store` leaves out.
    #[serde(default)]
    pub startup_bytes_stored: u64,
    /// Chunks from and to other nodes, which `store` leaves out too.
    #[serde(default)]
    pub peers: PeerStats,
    pub cache: CacheStats,
    /// Writes and captures that exist only on this node.
    pub not_durable_bytes: u64,
    /// Captures that are not durable yet.
    pub pending_snapshots: Vec<SnapshotId>,
    /// Captures of guests that have not been released.
    pub kept_snapshots: Vec<SnapshotId>,
    pub attachments: Vec<AttachmentStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachmentStatus {
    pub owner: String,
    pub on_fault: OnFault,
    /// Why requests are waiting, if storage is failing them.
    pub stall: Option<String>,
    pub disks: Vec<PathBuf>,
    #[serde(default)]
    pub writable: bool,
}
