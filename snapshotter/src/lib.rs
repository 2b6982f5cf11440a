//! Writable volumes, and their deltas as deduplicated layers.
//!
//! A [`Volume`] is a disk or a guest's memory. From the bottom up it is stored layers, then sealed
//! [`Delta`]s that so far exist only on this node, then one delta that takes the writes:
//!
//! ```text
//! write ──▶ writable delta ──seal──▶ sealed delta ──store──▶ layer in the store
//!                         constant time         in the background
//! ```
//!
//! Sealing returns [`Layers`], a fixed view that can be read or built on at once: that is a capture, and a
//! fork is just several volumes on one. [`Layers::store`] later turns its deltas into layers that hold only
//! what changed, and every volume on them can then [`Volume::rebase`] to let the local files go.

mod convert;
mod delta;
mod differences;
mod free_blocks;
mod layers;
mod merge;
mod process_pages;
mod volume;

use std::io;
use std::path::PathBuf;

pub use convert::{Content, DiskBlocks};
pub use delta::{Delta, DeltaId, Scratch};
pub use layers::{Layers, LayersRecord, ReadStep};
pub use process_pages::{Copied, ProcessMemory, copy_changed_pages};
pub use volume::{Volume, WriteGuard};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
    #[error(transparent)]
    Delta(#[from] aenv_overlaybd::WritableError),
    #[error("cannot use {path}")]
    Io { path: PathBuf, source: io::Error },
    #[error("the node's disk is full")]
    DiskFull(#[source] io::Error),
    #[error("the volume is read-only")]
    ReadOnly,
    #[error("{length} bytes at {offset} do not lie inside a volume of {size} bytes")]
    OutOfRange { offset: u64, length: u64, size: u64 },
    #[error("process {pid} maps {mapped} of the memory file's {size} bytes privately")]
    NotMapped { pid: u32, mapped: u64, size: u64 },
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { path: path.into(), source }
    }
}

const BLOCK: usize = aenv_overlaybd::BLOCK_SIZE as usize;
