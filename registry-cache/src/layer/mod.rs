//! A stored layer, open for reading.

pub(crate) mod locator;
pub(crate) mod record;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Release};

use aenv_overlaybd::{BLOCK_SIZE, Extent, Index, SealedLayer, Target};
use parking_lot::RwLock;

use crate::format::FormatError;
use crate::pack::Location;
use crate::stock::Stock;
use crate::store::keys;
use crate::{Cache, Error, LayerId, RemoteBlob, Result, Store};
use record::{Chunk, InChunk, LayerRecord};

#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    record: LayerRecord,
    locations: RwLock<Vec<Location>>,
    /// Whether this process has had `locations` from the store itself, and not only from the cache.
    pub(crate) confirmed: AtomicBool,
    /// For a stock layer, whose pieces are windows of a blob, and which has no chunks or locations.
    stock: Option<Stock>,
    /// Where the cache last had each chunk, which spares a warm read the cache's index.
    cache_hints: Vec<AtomicU64>,
}

/// Stored bytes that a new layer can refer to in place of storing them again.
#[derive(Clone, Copy, Debug)]
pub struct ChunkSlice {
    pub(crate) chunk: Chunk,
    pub(crate) location: Location,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

impl Layer {
    pub(crate) fn new(id: LayerId, record: LayerRecord, locations: Vec<Location>) -> Result<Self> {
        let cache_hints = record.chunks.iter().map(|_| AtomicU64::new(0)).collect();
        let layer = Self {
            id,
            record,
            locations: RwLock::default(),
            confirmed: false.into(),
            stock: None,
            cache_hints,
        };
        layer.relocate(locations).map(|()| layer)
    }

    pub(crate) fn of_blob(id: LayerId, blob: RemoteBlob) -> Self {
        let RemoteBlob { digest, size, layer: SealedLayer { packing, disk_size, index } } = blob;
        let stock = Stock::new(id, digest, size, packing);
        let disk_size = disk_size.div_ceil(BLOCK_SIZE).saturating_mul(BLOCK_SIZE);
        let record = LayerRecord { disk_size, chunks: Vec::new(), pieces: stock.pieces(), index };
        let cache_hints = record.pieces.iter().map(|_| AtomicU64::new(0)).collect();
        Self {
            id,
            record,
            locations: RwLock::default(),
            confirmed: true.into(),
            stock: Some(stock),
            cache_hints,
        }
    }

    pub fn id(&self) -> LayerId {
        self.id
    }

    pub fn disk_size(&self) -> u64 {
        self.record.disk_size
    }

    pub fn index(&self) -> &Index {
        &self.record.index
    }

    /// The bytes of the disk that this layer supplies, not counting zeroed ones.
    pub fn data_size(&self) -> u64 {
        let data = self.index().extents().iter().filter(|extent| extent.value != Target::Zero);
        data.map(|extent| extent.length).sum()
    }

    /// The compressed size of its chunks or its blob, whether or not other layers share them.
    pub fn stored_size(&self) -> u64 {
        let chunks = self.locations.read().iter().map(|location| u64::from(location.length)).sum();
        self.stock().map_or(chunks, |stock| stock.blob_size)
    }

    /// The digest of its blob, if it is a stock overlaybd layer.
    pub fn blob_digest(&self) -> Option<&aenv_oci::Digest> {
        self.stock().map(|stock| &stock.digest)
    }

    /// False for a stock layer that is still read from its origin.
    pub fn is_verified(&self) -> bool {
        self.stock().is_none_or(Stock::is_verified)
    }

    pub(crate) fn stock(&self) -> Option<&Stock> {
        self.stock.as_ref()
    }

    pub(crate) fn chunk(&self, number: u32) -> Chunk {
        self.stock().map_or_else(|| self.record.chunks[number as usize], |stock| stock.chunk(number))
    }

    pub(crate) fn location(&self, number: u32) -> Location {
        self.locations.read()[number as usize]
    }

    pub(crate) fn cache_hint(&self, number: u32) -> &AtomicU64 {
        &self.cache_hints[number as usize]
    }

    pub(crate) fn located_chunks(&self) -> Vec<(Chunk, Location)> {
        self.record.chunks.iter().copied().zip(self.locations.read().iter().copied()).collect()
    }

    /// `length` bytes of one of its chunks.
    pub(crate) fn slice(&self, InChunk { chunk, offset }: InChunk, length: u32) -> ChunkSlice {
        ChunkSlice { chunk: self.chunk(chunk), location: self.location(chunk), offset, length }
    }

    /// Reads its locator from the store, whatever the cache has.
    pub(crate) async fn reload_locator(&self, store: &Store, cache: Option<&Cache>) -> Result<()> {
        let key = keys::locator(self.id);
        let found = store.get(&key, |bytes| Ok((locator::decode(self.id, &bytes)?, bytes))).await?;
        let (locations, bytes) = found.ok_or_else(|| Error::Missing { key: key.clone() })?;
        self.relocate(locations)?;
        self.confirmed.store(true, Release);
        if let Some(cache) = cache.filter(|cache| cache.get_record(&key).as_deref() != Some(&bytes)) {
            cache.put_record(&key, &bytes);
        }
        Ok(())
    }

    fn relocate(&self, locations: Vec<Location>) -> Result<()> {
        if locations.len() != self.record.chunks.len() {
            let source = FormatError::damaged("it does not list the layer's chunks");
            return Err(Error::Format { key: keys::locator(self.id), source });
        }
        *self.locations.write() = locations;
        Ok(())
    }

    /// The pieces that make up positions `start..end` of the layer's data.
    pub(crate) fn pieces(&self, start: u64, end: u64) -> impl Iterator<Item = Extent<InChunk>> {
        aenv_overlaybd::overlapping(&self.record.pieces, start, end)
    }
}
