//! The overlaybd layer formats. No network and no policy.
//!
//! A layer records changes to a virtual disk: an [`Index`] says which ranges it holds and where in the
//! layer's own data each one lies, or that a range became zeros. A disk is a stack of layers in which the
//! highest entry for a byte wins, and [`MergedIndex`] flattens such a stack once so that a read costs one
//! binary search however deep the stack is. A [`WritableLayer`] sits on top and takes the writes.
//!
//! A stock layer is one blob: an LSMT file, usually compressed as a ZFile and wrapped in a tar. A
//! [`SealedLayer`] describes such a blob wherever it is kept, since its caller fetches the bytes;
//! [`FileStack`] does that for local files. A [`SealedWriter`] makes a blob.
//!
//! All offsets and lengths in the API are bytes; only the encoded entries count in sectors.

mod entry;
mod error;
mod extent_map;
mod header;
mod index;
mod reader;
mod sealed;
mod tar;
mod warmth;
mod writable;
mod writer;
mod zfile;

pub use entry::{ENTRY_SIZE, Target};
pub use error::{LayerError, ReadError, StackError, WriteError};
pub use extent_map::{Extent, ExtentMap, Sliceable, overlapping};
pub use index::{Index, IndexError, MergedIndex, Place};
pub use reader::{FileStack, LayerFile};
pub use sealed::{MAX_ENTRIES, MAX_LAYERS, Packing, SealedLayer, stacked_size};
pub use warmth::Warmth;
pub use writable::{BlockState, WritableError, WritableLayer};
pub use writer::{SAFE_CALLS, SAFE_LENGTH, SealedWriter};
pub use zfile::{Algorithm, BlockTable, Coding, ZFILE_BLOCK_SIZES};

/// The unit in which LSMT counts.
pub const SECTOR_SIZE: u64 = 512;

/// The unit in which aenv writes: a guest's page, and its filesystem's block.
pub const BLOCK_SIZE: u64 = 4096;

/// The position of a layer's first data byte, just after its header.
pub const DATA_START: u64 = header::SIZE as u64;
