//! Writing a layer: blocks are cut into chunks, and batches of chunks go to the store as packs.
//!
//! Chunks end where the content says so, on block edges, so that the same file gives the same chunks
//! wherever it lies on a disk. Full batches are deduplicated, compressed and uploaded in the background
//! while the caller goes on writing.

mod batch;
mod dedup;
mod finish;
mod merge;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use aenv_overlaybd::{BLOCK_SIZE, Extent, ExtentMap};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use dedup::{KnownChunks, publish_hooks, read_hook};

use crate::gc::{PackHolds, Sighting};
use crate::layer::record::{Chunk, Content, InChunk, LayerRecord};
use crate::pack::Location;
use crate::{BLOCK, ChunkHash, ChunkSlice, Error, Layer, MAX_CHUNK_SIZE, Registry, Result, Stack};
use batch::{Batch, StoredBatch};

/// One block in twelve ends a chunk that has at least four, which makes the mean about 64 KiB.
const MIN_CHUNK_SIZE: usize = 4 * BLOCK;
const CUT_ONE_IN: u64 = 12;
/// Uncompressed bytes per pack. With the batches in flight, this bounds a writer's memory.
const BATCH_SIZE: usize = 16 << 20;
const BATCHES_IN_FLIGHT: usize = 3;
/// Chunks are filled where they stay, end to end in buffers of this size.
const SLAB_SIZE: usize = 8 * MAX_CHUNK_SIZE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteStats {
    /// Bytes given to the writer, not counting blocks of zeros.
    pub bytes_written: u64,
    /// Those of them that the store already had.
    pub bytes_deduplicated: u64,
    /// What the store grew by: packs, the layer's record and its locator.
    pub bytes_stored: u64,
    pub new_chunks: u64,
}

impl AddAssign for WriteStats {
    fn add_assign(&mut self, other: Self) {
        self.bytes_written += other.bytes_written;
        self.bytes_deduplicated += other.bytes_deduplicated;
        self.bytes_stored += other.bytes_stored;
        self.new_chunks += other.new_chunks;
    }
}

/// Takes whole blocks in any order; later ones win. The same calls give the same layer ID.
///
/// Its methods block, so it belongs on a thread of its own, such as one of `spawn_blocking`. Dropped before
/// [`Self::finish`], it leaves only packs that nothing refers to.
pub struct LayerWriter {
    registry: Registry,
    disk_size: u64,
    search_store: bool,
    is_mergeable: bool,
    contents: ExtentMap<Content>,
    /// The latest extents, kept apart until they stop growing.
    tail: Vec<Extent<Content>>,
    /// What the numbers in `contents` mean.
    chunks: Vec<Chunk>,
    /// The bytes of the chunk that is being filled, and the number that is kept for it.
    open_chunk: BytesMut,
    open_number: u32,
    referred: HashMap<ChunkHash, u32>,
    /// The parent's chunks, which can be used if their packs can be held.
    inherited: HashMap<ChunkHash, Sighting>,
    packs: PackHolds,
    /// All are in packs that are held.
    locations: HashMap<ChunkHash, Location>,
    /// Chunks in `batch` or `uploads`, which have no location yet.
    unlocated: HashSet<ChunkHash>,
    batch: Vec<(ChunkHash, Bytes)>,
    batch_size: usize,
    uploads: VecDeque<JoinHandle<Result<StoredBatch>>>,
    stats: WriteStats,
}

impl LayerWriter {
    pub(crate) fn new(registry: Registry, disk_size: u64, parent: Option<&Stack>) -> Self {
        let inherited = parent.iter().flat_map(|stack| stack.layers()).flat_map(|layer| layer.sightings());
        Self {
            packs: PackHolds::new(registry.shared.holds.clone()),
            registry,
            disk_size,
            search_store: true,
            is_mergeable: false,
            contents: ExtentMap::default(),
            tail: Vec::new(),
            open_chunk: BytesMut::new(),
            open_number: 0,
            chunks: Vec::new(),
            referred: HashMap::new(),
            inherited: inherited.map(|(chunk, sighting)| (chunk.hash, sighting)).collect(),
            locations: HashMap::new(),
            unlocated: HashSet::new(),
            batch: Vec::new(),
            batch_size: 0,
            uploads: VecDeque::new(),
            stats: WriteStats::default(),
        }
    }

    /// Neither asks the store for duplicates nor offers it these chunks: for data that does not recur.
    pub fn without_store_search(mut self) -> Self {
        self.search_store = false;
        self
    }

    /// Marks the layer as one that may later be merged with its neighbours.
    pub fn mergeable(mut self) -> Self {
        self.is_mergeable = true;
        self
    }

    /// Blocks of zeros become zeroed extents and store nothing.
    pub fn write(&mut self, offset: u64, blocks: &[u8]) -> Result<()> {
        self.check(offset, blocks.len() as u64)?;
        for (block, start) in blocks.as_chunks::<BLOCK>().0.iter().zip((offset..).step_by(BLOCK)) {
            if *block == [0; BLOCK] {
                self.place(start, BLOCK_SIZE, Content::Zero);
                continue;
            }
            if self.open_chunk.is_empty() {
                if self.open_chunk.capacity() < MAX_CHUNK_SIZE {
                    self.open_chunk = BytesMut::with_capacity(SLAB_SIZE);
                }
                self.open_number = self.chunks.len() as u32;
                self.chunks.push(Chunk { hash: ChunkHash([0; 32]), size: 0 });
            }
            let place = InChunk { chunk: self.open_number, offset: self.open_chunk.len() as u32 };
            self.place(start, BLOCK_SIZE, Content::Data(place));
            self.open_chunk.extend_from_slice(block);
            let size = self.open_chunk.len();
            if size == MAX_CHUNK_SIZE || (size >= MIN_CHUNK_SIZE && xxh3_64(block).is_multiple_of(CUT_ONE_IN))
            {
                self.cut();
            }
            if self.batch_size >= BATCH_SIZE {
                self.send_batch()?;
            }
        }
        Ok(())
    }

    pub fn zero(&mut self, offset: u64, length: u64) -> Result<()> {
        self.check(offset, length)?;
        self.place(offset, length, Content::Zero);
        Ok(())
    }

    /// Gives the range at `offset` bytes that are stored already. Returns false, and does nothing, if a
    /// collection may be moving them.
    pub fn refer(&mut self, offset: u64, slice: ChunkSlice) -> Result<bool> {
        self.check(offset, slice.length.into())?;
        if !self.locate(slice.chunk.hash, Some(slice.sighting)) {
            return Ok(false);
        }
        let place = InChunk { chunk: self.referred_number(slice.chunk), offset: slice.offset };
        self.place(offset, slice.length.into(), Content::Data(place));
        self.stats.bytes_written += u64::from(slice.length);
        self.stats.bytes_deduplicated += u64::from(slice.length);
        Ok(true)
    }

    /// Ends the current chunk here, as where a file starts.
    pub fn cut(&mut self) {
        if self.open_chunk.is_empty() {
            return;
        }
        let (hash, size) = (ChunkHash::of(&self.open_chunk), self.open_chunk.len());
        self.chunks[self.open_number as usize] = Chunk { hash, size: size as u32 };
        self.stats.bytes_written += size as u64;
        if self.locate(hash, self.inherited.get(&hash).copied()) || !self.unlocated.insert(hash) {
            self.stats.bytes_deduplicated += size as u64;
        } else {
            self.batch.push((hash, self.open_chunk.split().freeze()));
            self.batch_size += size;
        }
        self.open_chunk.clear();
    }

    /// Returns once the layer is durable. It must be kept open until a snapshot refers to it.
    pub fn finish(mut self) -> Result<(Arc<Layer>, WriteStats)> {
        self.cut();
        self.send_batch()?;
        self.await_uploads(0)?;
        self.tail.drain(..).for_each(|extent| self.contents.insert(extent));
        let record = LayerRecord::new(self.disk_size, mem::take(&mut self.contents), &self.chunks);
        let record = LayerRecord { is_mergeable: self.is_mergeable, ..record };
        let locations: Vec<_> = record.chunks.iter().map(|chunk| self.locations[&chunk.hash]).collect();
        let (layer, size) =
            self.registry.shared.runtime.block_on(self.registry.put_layer(record, locations))?;
        self.stats.bytes_stored += size;
        Ok((layer, self.stats))
    }

    /// Takes back the zeroed extents that hide nothing.
    fn forget_zeros(&mut self, is_needless: impl Fn(Range<u64>) -> bool) {
        self.tail.drain(..).for_each(|extent| self.contents.insert(extent));
        for extent in mem::take(&mut self.contents).into_sorted() {
            if extent.value != Content::Zero || !is_needless(extent.start..extent.end()) {
                self.contents.insert(extent);
            }
        }
    }

    /// Whether a chunk has a location, or can be given the one at which it was seen.
    fn locate(&mut self, hash: ChunkHash, seen: Option<Sighting>) -> bool {
        if let Entry::Vacant(place) = self.locations.entry(hash) {
            let Some(location) = seen.and_then(|sighting| self.packs.admit(sighting)) else { return false };
            place.insert(location);
        }
        true
    }

    fn check(&self, offset: u64, length: u64) -> Result<()> {
        let inside = offset.checked_add(length).is_some_and(|end| end <= self.disk_size);
        if inside && (offset | length).is_multiple_of(BLOCK_SIZE) {
            return Ok(());
        }
        Err(Error::OutOfRange { offset, length, disk_size: self.disk_size })
    }

    fn place(&mut self, start: u64, length: u64, value: Content) {
        Extent { start, length, value }.append_to(&mut self.tail);
        if self.tail.len() > 1 {
            self.contents.insert(self.tail.remove(0));
        }
    }

    fn referred_number(&mut self, chunk: Chunk) -> u32 {
        *self.referred.entry(chunk.hash).or_insert_with(|| {
            self.chunks.push(chunk);
            self.chunks.len() as u32 - 1
        })
    }

    fn send_batch(&mut self) -> Result<()> {
        if !self.batch.is_empty() {
            let buffer = self.await_uploads(BATCHES_IN_FLIGHT - 1)?;
            let batch = Batch {
                chunks: mem::take(&mut self.batch),
                search_store: self.search_store,
                packs: self.packs.clone(),
                buffer,
            };
            self.batch_size = 0;
            self.uploads.push_back(self.registry.shared.runtime.spawn(batch.store(self.registry.clone())));
        }
        Ok(())
    }

    /// Returns the buffer of the last that it waited for.
    fn await_uploads(&mut self, leave: usize) -> Result<Vec<u8>> {
        let mut buffer = Vec::new();
        for upload in self.uploads.drain(..self.uploads.len().saturating_sub(leave)) {
            let stored = self.registry.shared.runtime.block_on(upload)??;
            self.stats += stored.stats;
            buffer = stored.buffer;
            for (hash, location) in stored.locations {
                self.unlocated.remove(&hash);
                self.locations.insert(hash, location);
            }
        }
        Ok(buffer)
    }
}
