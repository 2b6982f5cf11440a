//! Stock layers: overlaybd blobs that are read where they are, with no conversion.
//!
//! An import records only a blob's description, and its [`Origin`]. Fixed windows of the expanded blob then
//! act as the layer's chunks on the one read path.
//!
//! A registry may delete a blob, and a range of one cannot be checked against its digest. So such a layer is
//! *unverified* until [`Registry::verify`](crate::Registry::verify) has copied the blob into the store and
//! written the layer's locator. Four rules keep what an origin said before that from outliving it:
//!
//! - A layer's ID covers its whole description, and the locator is written only if the checked copy gives the
//!   same ID. A false description is a layer of its own, which can never be verified.
//! - Unverified and verified windows are cached under different keys, and a verified key is filled only from
//!   the store.
//! - No chunked layer refers to a window, and none is made on top of an unverified layer.
//! - Imports write the origin and never the locator, so no race makes a layer unverified again.

mod copy;
mod origin;
pub(crate) mod record;
mod register;
pub(crate) mod windows;

use std::ops::Range;
use std::sync::OnceLock;

use aenv_oci::Digest;
use aenv_overlaybd::{Extent, Packing};

pub use origin::Origin;
pub(crate) use origin::Origins;
pub use register::RemoteBlob;

use crate::format::FormatError;
use crate::layer::record::{Chunk, InChunk};
use crate::store::keys;
use crate::{BLOCK, ChunkHash, Error, LayerId, MAX_CHUNK_SIZE, Result};

/// As large as a chunk can be, since a registry is slow to answer. Every ZFile block size divides it.
const WINDOW_SIZE: u64 = 256 << 10;
const _: () = assert!(WINDOW_SIZE <= MAX_CHUNK_SIZE as u64);

#[derive(Debug)]
pub(crate) struct Stock {
    pub id: LayerId,
    salt: u32,
    pub digest: Digest,
    pub blob_size: u64,
    packing: Packing,
    /// What the cache keys of its windows are derived from.
    unverified_key: [u8; 32],
    verified_key: [u8; 32],
    /// From the locator: for each window, the checksum of its bytes in the store's copy.
    checksums: OnceLock<Vec<u64>>,
    origin: parking_lot::Mutex<Option<origin::Connection>>,
    /// Held while the blob is being copied.
    refusal: tokio::sync::Mutex<Option<copy::Refusal>>,
}

impl Stock {
    pub fn new(id: LayerId, salt: u32, digest: Digest, blob_size: u64, packing: Packing) -> Self {
        Self {
            id,
            salt,
            digest,
            blob_size,
            packing,
            // In domains of their own, so that no chunk can have a window's key.
            unverified_key: blake3::derive_key("aenv unverified window", &id.0),
            verified_key: blake3::derive_key("aenv verified window", &id.0),
            checksums: OnceLock::new(),
            origin: Default::default(),
            refusal: Default::default(),
        }
    }

    /// Once true, it stays so.
    pub fn is_verified(&self) -> bool {
        self.checksums.get().is_some()
    }

    /// Takes what the layer's locator says.
    pub fn set_verified(&self, checksums: Vec<u64>) -> Result<()> {
        if checksums.len() != self.windows().len() {
            let source = FormatError::damaged("it does not list the layer's windows");
            return Err(Error::Format { key: keys::locator(self.id), source });
        }
        self.checksums.get_or_init(|| checksums);
        Ok(())
    }

    /// A window as the cache knows it, filled up to whole blocks. Its key changes when the layer is verified.
    pub fn chunk(&self, window: u32) -> Chunk {
        let key = if self.is_verified() { &self.verified_key } else { &self.unverified_key };
        let Range { start, end } = self.expanded_range(window);
        let size = ((end - start) as u32).next_multiple_of(BLOCK as u32);
        Chunk { hash: ChunkHash(blake3::keyed_hash(key, &window.to_le_bytes()).into()), size }
    }

    /// The windows, over positions in the layer's data.
    pub fn pieces(&self) -> Vec<Extent<InChunk>> {
        let piece = |chunk| {
            let Range { start, end } = self.expanded_range(chunk);
            Extent { start, length: end - start, value: InChunk { chunk, offset: 0 } }
        };
        self.windows().map(piece).collect()
    }

    fn windows(&self) -> Range<u32> {
        0..self.packing.size().div_ceil(WINDOW_SIZE) as u32
    }

    fn expanded_range(&self, window: u32) -> Range<u64> {
        let start = u64::from(window) * WINDOW_SIZE;
        start..self.packing.size().min(start + WINDOW_SIZE)
    }

    /// Where a window lies in the blob. Each starts where the one before it ends.
    fn stored_range(&self, window: u32) -> Range<u64> {
        self.packing.stored_range(self.expanded_range(window))
    }
}
