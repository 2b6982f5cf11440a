//! Bytes at rest: the store, chunks and packs, the catalogue and the local cache.
//!
//! A [`Store`] is an S3 bucket or a folder, and the only state that nodes share. A [`Registry`] reads and
//! writes what is in it:
//!
//! ```text
//! name ──▶ snapshot ──▶ layer ──────▶ chunks, by hash
//!                         └─ locator ──▶ packs, which hold the chunks
//! ```
//!
//! A [`LayerWriter`] cuts blocks into chunks, leaves out those that the store already has, and uploads the
//! rest in packs. A [`Stack`] reads a list of layers as one disk, through the [`Cache`] if there is one.
//! The [`Catalogue`] keeps snapshots and their names. Writers always go from right to left in the picture,
//! so whatever can be reached from a name is complete. [`gc`] removes the rest, from left to right.
//!
//! A layer may instead be a stock overlaybd blob, read from its [`Origin`] until [`Registry::verify`] has
//! copied it into the store. Only such reads are taken on trust.
//!
//! In a cluster, [`peers`] are asked for chunks before the store.
//!
//! Nothing read from the store, a peer or the cache is believed: each record, chunk and cached block is checked
//! against both its checksum and the identity under which it was asked for.

pub mod audit;
pub mod cache;
mod catalogue;
mod error;
mod fetch;
pub mod format;
pub mod gc;
mod ids;
mod layer;
mod pack;
pub mod peers;
pub mod prefetch;
mod registry;
mod reserve;
mod shelf;
mod stack;
mod stock;
mod store;
mod write;

pub use aenv_overlaybd::BLOCK_SIZE;
pub use cache::{Cache, CacheRead, CacheStats};
pub use catalogue::{
    Assignment, Blob, Build, BuildId, BuildState, BuildVersion, Built, Catalogue, Checkpoint, Context,
    ContextWriter, Deed, DeedVersion, Disk, Drive, Holder, LogEntry, LogLevel, Memory, Name, NameError,
    Named, RunConfig, Snapshot, Tag, TemplateRecord,
};
pub use error::{Error, Result, describe};
pub use fetch::Tenant;
pub use ids::{ChunkHash, ContextId, IdError, LayerId, MemberId, PackId, SnapshotId};
pub use layer::{ChunkSlice, Layer};
pub use registry::Registry;
pub use reserve::Reserve;
pub use stack::{Provenance, Stack};
pub use stock::{Origin, RemoteBlob};
pub use store::{Durability, S3Access, Store, StoreStats, StoreUrl};
pub use write::{LayerWriter, WriteStats};

/// [`BLOCK_SIZE`] for indexing.
const BLOCK: usize = BLOCK_SIZE as usize;

/// The most that one chunk holds, which bounds what a 4 KiB miss has to fetch.
const MAX_CHUNK_SIZE: usize = 64 * BLOCK;
