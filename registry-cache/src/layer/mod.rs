//! A stored layer, open for reading.

pub(crate) mod locator;
pub(crate) mod record;
pub(crate) mod stored;

use std::sync::atomic::AtomicU64;
use std::time::Instant;

use aenv_overlaybd::{BLOCK_SIZE, Extent, Index, SealedLayer, Target};
use parking_lot::{Mutex, RwLock};

use crate::format::FormatError;
use crate::gc::{Generation, Hold, Sighting};
use crate::pack::Location;
use crate::stock::Stock;
use crate::store::keys;
use crate::{Cache, Error, LayerId, RemoteBlob, Result, Store};
use record::{Chunk, InChunk, LayerRecord};

/// For as long as it is open, it is not collected.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    hold: Hold,
    record: LayerRecord,
    locations: RwLock<Locations>,
    /// When all of its packs were last known to be there.
    whole_in: Mutex<Generation>,
    /// For a stock layer, whose pieces are windows of a blob, and which has no chunks or locations.
    stock: Option<Stock>,
    /// Where the cache last had each chunk, which spares a warm read the cache's index.
    cache_hints: Vec<AtomicU64>,
    /// When the cache last had all that a start expects of it, and the cache's count of removals then.
    pub(crate) found_ready: Mutex<Option<(Instant, u64)>>,
}

#[derive(Debug, Default)]
struct Locations {
    of_chunks: Vec<Location>,
    /// When the store itself said so. What came from the cache may be of any age.
    generation: Generation,
}

/// Stored bytes that a new layer can refer to in place of storing them again.
#[derive(Clone, Copy, Debug)]
pub struct ChunkSlice {
    pub(crate) chunk: Chunk,
    pub(crate) sighting: Sighting,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

impl Layer {
    pub(crate) fn new(
        id: LayerId,
        hold: Hold,
        record: LayerRecord,
        locations: Vec<Location>,
        generation: Generation,
    ) -> Result<Self> {
        let cache_hints = record.chunks.iter().map(|_| AtomicU64::new(0)).collect();
        let layer = Self {
            id,
            record,
            locations: RwLock::default(),
            hold,
            whole_in: Mutex::default(),
            stock: None,
            cache_hints,
            found_ready: Mutex::default(),
        };
        layer.relocate(locations, generation).map(|()| layer)
    }

    pub(crate) fn of_blob(id: LayerId, hold: Hold, blob: RemoteBlob) -> Self {
        let RemoteBlob { digest, size, salt, layer: SealedLayer { packing, disk_size, index } } = blob;
        let stock = Stock::new(id, salt, digest, size, packing);
        let disk_size = disk_size.div_ceil(BLOCK_SIZE).saturating_mul(BLOCK_SIZE);
        let record =
            LayerRecord { is_mergeable: false, disk_size, chunks: Vec::new(), pieces: stock.pieces(), index };
        let cache_hints = record.pieces.iter().map(|_| AtomicU64::new(0)).collect();
        Self {
            id,
            record,
            locations: RwLock::default(),
            hold,
            whole_in: Mutex::default(),
            stock: Some(stock),
            cache_hints,
            found_ready: Mutex::default(),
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

    /// Whether it is a step of one sandbox, and no layer of an image or a blank, which many share.
    pub fn is_mergeable(&self) -> bool {
        self.record.is_mergeable
    }

    /// Whether a new layer could refer to all of its chunks now. Not while a collection is moving some.
    pub fn is_referable(&self) -> bool {
        let packs: Vec<_> = self
            .locations
            .read()
            .of_chunks
            .chunk_by(|a, b| a.pack == b.pack)
            .map(|run| run[0].pack)
            .collect();
        self.is_confirmed() && packs.into_iter().all(|pack| self.hold.is_clear(pack))
    }

    /// Roughly, the size of its records.
    pub fn weight(&self) -> u64 {
        let LayerRecord { chunks, pieces, index, .. } = &self.record;
        (256 + 46 * chunks.len() + 8 * pieces.len() + 16 * index.extents().len()) as u64
    }

    /// The bytes of the disk that this layer supplies, not counting zeroed ones.
    pub fn data_size(&self) -> u64 {
        let data = self.index().extents().iter().filter(|extent| extent.value != Target::Zero);
        data.map(|extent| extent.length).sum()
    }

    /// The compressed size of its chunks or its blob, whether or not other layers share them.
    pub fn stored_size(&self) -> u64 {
        let chunks = self.locations.read().of_chunks.iter().map(|location| u64::from(location.length)).sum();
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

    pub(crate) fn chunk_count(&self) -> u32 {
        self.cache_hints.len() as u32
    }

    pub(crate) fn chunk(&self, number: u32) -> Chunk {
        self.stock().map_or_else(|| self.record.chunks[number as usize], |stock| stock.chunk(number))
    }

    pub(crate) fn location(&self, number: u32) -> Location {
        self.locations.read().of_chunks[number as usize]
    }

    pub(crate) fn cache_hint(&self, number: u32) -> &AtomicU64 {
        &self.cache_hints[number as usize]
    }

    pub(crate) fn sightings(&self) -> Vec<(Chunk, Sighting)> {
        let Locations { of_chunks, generation } = &*self.locations.read();
        let sightings = of_chunks.iter().map(|&location| Sighting { location, generation: *generation });
        self.record.chunks.iter().copied().zip(sightings).collect()
    }

    /// `length` bytes of one of its chunks.
    pub(crate) fn slice(&self, InChunk { chunk, offset }: InChunk, length: u32) -> ChunkSlice {
        let Locations { of_chunks, generation } = &*self.locations.read();
        let sighting = Sighting { location: of_chunks[chunk as usize], generation: *generation };
        ChunkSlice { chunk: self.chunk(chunk), sighting, offset, length }
    }

    /// Whether its locator has come from the store since the last collection.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.locations.read().generation == self.hold.generation()
    }

    pub(crate) fn is_whole_in(&self, generation: Generation) -> bool {
        *self.whole_in.lock() == generation
    }

    pub(crate) fn set_whole_in(&self, generation: Generation) {
        *self.whole_in.lock() = generation;
    }

    /// Reads its locator from the store, whatever the cache has.
    pub(crate) async fn reload_locator(&self, store: &Store, cache: Option<&Cache>) -> Result<()> {
        let (key, generation) = (keys::locator(self.id), self.hold.generation());
        if self.stock.is_some() {
            // A stock layer's never changes, but it may have been collected.
            let is_lost = self.is_verified() && !store.has(&key).await?;
            return if is_lost { Err(Error::Missing { key }) } else { self.relocate(Vec::new(), generation) };
        }
        let found = store.get(&key, |bytes| Ok((locator::decode(self.id, &bytes)?, bytes))).await?;
        let (locations, bytes) = found.ok_or_else(|| Error::Missing { key: key.clone() })?;
        self.relocate(locations, generation)?;
        if let Some(cache) = cache.filter(|cache| cache.get_record(&key).as_deref() != Some(&bytes)) {
            cache.put_record(&key, &bytes);
        }
        Ok(())
    }

    fn relocate(&self, locations: Vec<Location>, generation: Generation) -> Result<()> {
        if locations.len() != self.record.chunks.len() {
            let source = FormatError::damaged("it does not list the layer's chunks");
            return Err(Error::Format { key: keys::locator(self.id), source });
        }
        *self.locations.write() = Locations { of_chunks: locations, generation };
        Ok(())
    }

    /// The pieces that make up positions `start..end` of the layer's data.
    pub(crate) fn pieces(&self, start: u64, end: u64) -> impl Iterator<Item = Extent<InChunk>> {
        aenv_overlaybd::overlapping(&self.record.pieces, start, end)
    }
}
