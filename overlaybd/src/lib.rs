//! The overlaybd LSMT layer format. No network and no policy.
//!
//! A layer records changes to a virtual disk: an [`Index`] says which ranges it holds and where in the
//! layer's own data each one lies, or that a range became zeros. A disk is a stack of layers in which the
//! highest entry for a byte wins, and [`MergedIndex`] flattens such a stack once so that a read costs one
//! binary search however deep the stack is. A [`WritableLayer`] sits on top and takes the writes.
//!
//! This crate does not say where a sealed layer's data is kept: it hands out positions in it. All offsets
//! and lengths in the API are bytes; only the encoded entries count in sectors.

mod entry;
mod extent_map;
mod header;
mod index;
mod writable;

pub use entry::{ENTRY_SIZE, Target};
pub use extent_map::{Extent, ExtentMap, Sliceable, overlapping};
pub use index::{Index, IndexError, MergedIndex, Place};
pub use writable::{BlockState, WritableError, WritableLayer};

/// The unit in which LSMT counts.
pub const SECTOR_SIZE: u64 = 512;

/// The unit in which aenv writes: a guest's page, and its filesystem's block.
pub const BLOCK_SIZE: u64 = 4096;

/// The position of a layer's first data byte, just after its header.
pub const DATA_START: u64 = header::SIZE as u64;
