//! The bounded disk cache of uncompressed chunks and layer records.
//!
//! Entries are appended to segment files, and space comes back a segment at a time, so the bound is a count
//! of files and holds whatever readers do. One idea keeps the rest simple: **every cached block proves what
//! it is**, by a key and a checksum that are compared on each read. Nothing else then has to be right. The
//! index may be stale, a segment may be evicted under a reader, the process may die mid-write and files may
//! be damaged or deleted: each of these is a miss. So readers take no part in eviction, nothing is synced,
//! and opening reads no entry.

mod index;
mod log;
mod segment;

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::layer::record::Chunk;
use crate::{BLOCK, ChunkHash, Error, MAX_CHUNK_SIZE, Result};
use index::{Contents, Index};
use log::Log;
use segment::{SLOT_SIZE, Segment, Slot, encode_slots};

/// An eviction frees a thirty-second of the cache, within these limits.
const SEGMENT_SLOTS: Range<u64> = 2 * (MAX_CHUNK_SIZE / BLOCK) as u64..8192;
/// Allowed for each segment's rounding, extent tree and directory entry, and once more for the directory.
const FILE_OVERHEAD: u64 = 16 << 10;

type Key = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Address {
    segment: u32,
    slot: u32,
}

impl From<u64> for Address {
    fn from(word: u64) -> Self {
        Self { segment: (word >> 32) as u32, slot: word as u32 }
    }
}

impl From<Address> for u64 {
    fn from(address: Address) -> Self {
        u64::from(address.segment) << 32 | u64::from(address.slot)
    }
}

/// The counts are since the cache was opened.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CacheStats {
    pub bound_bytes: u64,
    pub used_bytes: u64,
    /// Times that a read found its chunk here.
    pub hits: u64,
    /// Chunks that had to be fetched.
    pub misses: u64,
    /// Segments evicted.
    pub evictions: u64,
}

#[derive(Debug, Default)]
struct Counters {
    hits: AtomicU64,
    misses: AtomicU64,
    evictions: AtomicU64,
}

/// Only one process may have a folder open.
#[derive(Debug)]
pub struct Cache {
    folder: PathBuf,
    /// Chunks are the same in every store, but records are not.
    store_url: String,
    bound: u64,
    segment_slots: u32,
    max_segments: usize,
    index: Index,
    segments: DashMap<u32, Arc<Segment>>,
    head_number: AtomicU32,
    log: Mutex<Log>,
    counters: Counters,
    /// Set while writes fail, so that a full disk is logged once.
    failing: AtomicBool,
}

impl Cache {
    /// Opens a cache whose files never take more than `bound` bytes. With another bound, it starts empty.
    pub fn open(folder: &Path, bound: u64) -> Result<Self> {
        Self::try_open(folder, bound)
            .map_err(|error| Error::Cache { path: folder.into(), source: error.into() })
    }

    fn try_open(folder: &Path, bound: u64) -> io::Result<Self> {
        let segment_slots =
            (bound / 32 / SLOT_SIZE as u64).clamp(SEGMENT_SLOTS.start, SEGMENT_SLOTS.end) as u32;
        let room = bound.saturating_sub(Index::file_size(bound) + FILE_OVERHEAD);
        let max_segments = (room / (Segment::position(segment_slots) + FILE_OVERHEAD)) as usize;
        if max_segments < 2 {
            return Err(io::Error::other(format!("a bound of {bound} bytes is too small")));
        }
        fs::create_dir_all(folder)?;
        let (index, contents) = Index::open(&folder.join("index"), bound)?;
        let mut segments = Vec::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".segment"));
            if let Some(number) = name.and_then(|name| u32::from_str_radix(name, 16).ok()) {
                segments.push(Arc::new(Segment::existing(number, path, segment_slots)));
            }
        }
        segments.sort_unstable_by_key(|segment| segment.number);
        // Too many are left only by a crash between a change of bound and this clean-up.
        if contents == Contents::New || segments.len() > max_segments {
            segments.drain(..).for_each(|segment| segment.destroy());
        }
        Ok(Self {
            folder: folder.into(),
            store_url: String::new(),
            bound,
            segment_slots,
            max_segments,
            index,
            head_number: AtomicU32::new(segments.last().map_or(0, |last| last.number)),
            log: Mutex::new(Log::resume(&segments)),
            segments: segments.into_iter().map(|segment| (segment.number, segment)).collect(),
            counters: Counters::default(),
            failing: AtomicBool::new(false),
        })
    }

    pub(crate) fn for_store(self, url: &str) -> Self {
        Self { store_url: url.into(), ..self }
    }

    pub fn stats(&self) -> CacheStats {
        CacheStats {
            bound_bytes: self.bound,
            used_bytes: self.log.lock().slots_in_use(self.segment_slots) * SLOT_SIZE as u64,
            hits: self.counters.hits.load(Relaxed),
            misses: self.counters.misses.load(Relaxed),
            evictions: self.counters.evictions.load(Relaxed),
        }
    }

    /// Finds where `bytes` of a chunk should be. `hint` remembers the answer for the next time.
    pub(crate) fn locate(&self, chunk: Chunk, hint: &AtomicU64, bytes: Range<usize>) -> Option<CacheRead> {
        let (segment, first) = self.segment_at(hint.load(Relaxed).into()).or_else(|| {
            let address = self.index.get(&chunk.hash.0)?;
            hint.store(address.into(), Relaxed);
            self.segment_at(address)
        })?;
        segment.file()?;
        self.touch(&segment, first, chunk.size / BLOCK as u32);
        self.counters.hits.fetch_add(1, Relaxed);
        Some(CacheRead { segment, first, key: chunk.hash.0, bytes })
    }

    /// Keeps a chunk that missed. Any copy that the index knows of is thereby known to be bad.
    pub(crate) fn put_fetched(&self, hash: ChunkHash, data: &[u8], hint: &AtomicU64) {
        self.counters.misses.fetch_add(1, Relaxed);
        hint.store(self.put(hash.0, data).map_or(0, u64::from), Relaxed);
    }

    pub(crate) fn put_written(&self, hash: ChunkHash, data: &[u8]) {
        if self.index.get(&hash.0).and_then(|address| self.segment_at(address)).is_none() {
            self.put(hash.0, data);
        }
    }

    /// The bytes last kept for an object of the store.
    pub(crate) fn get_record(&self, store_key: &str) -> Option<Vec<u8>> {
        let key = self.record_key(store_key);
        let (segment, first) = self.segment_at(self.index.get(&key)?)?;
        let count = Slot::check(&segment.read(first, 1)?)?.count.min(self.segment_slots);
        self.touch(&segment, first, count);
        let mut blocks = vec![0; count as usize * BLOCK];
        CacheRead { segment, first, key, bytes: 0..blocks.len() }
            .run(&mut Vec::new(), &mut blocks)
            .then_some(())?;
        let (length, rest) = blocks.split_first_chunk()?;
        rest.get(..u64::from_le_bytes(*length) as usize).map(<[u8]>::to_vec)
    }

    pub(crate) fn put_record(&self, store_key: &str, bytes: &[u8]) {
        let mut blocks = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
        blocks.resize(blocks.len().next_multiple_of(BLOCK), 0);
        self.put(self.record_key(store_key), &blocks);
    }

    /// A failure only means a later miss, so it is logged and not passed on.
    fn put(&self, key: Key, blocks: &[u8]) -> Option<Address> {
        if blocks.len() / BLOCK > self.segment_slots as usize / 2 {
            return None;
        }
        let slots = encode_slots(key, blocks);
        let result = self.log.lock().append(self, &key, &slots);
        if let (Err(error), false) = (&result, self.failing.swap(result.is_err(), Relaxed)) {
            tracing::warn!(%error, folder = %self.folder.display(), "cannot write to the cache; reads will be slower");
        }
        result.ok()
    }

    /// Reads that follow a fill at once are the rest of the same use, and earn no second chance.
    fn touch(&self, segment: &Segment, first: u32, count: u32) {
        if segment.number != self.head_number.load(Relaxed) {
            segment.mark_used(first..first + count);
        }
    }

    fn segment_at(&self, address: Address) -> Option<(Arc<Segment>, u32)> {
        let segment = self.segments.get(&address.segment).filter(|_| address.slot < self.segment_slots)?;
        Some((segment.clone(), address.slot))
    }

    /// In a domain of its own, so that no chunk that a guest writes can have a record's key.
    fn record_key(&self, store_key: &str) -> Key {
        blake3::derive_key("aenv cache record", format!("{}/{store_key}", self.store_url).as_bytes())
    }

    fn segment_path(&self, number: u32) -> PathBuf {
        self.folder.join(format!("{number:08x}.segment"))
    }
}

/// A read from a cache file, which the caller may perform itself, as through io_uring.
#[derive(Debug)]
pub struct CacheRead {
    segment: Arc<Segment>,
    /// The entry's first slot.
    first: u32,
    key: Key,
    /// The wanted part of the entry.
    bytes: Range<usize>,
}

impl CacheRead {
    /// The file, and the position and length to read from it.
    pub fn source(&self) -> (&File, u64, usize) {
        let (file, blocks) = (self.segment.file().expect("it was opened when located"), self.blocks());
        (file, Segment::position(self.first + blocks.start as u32), blocks.len() * SLOT_SIZE)
    }

    /// How many bytes it supplies.
    pub fn length(&self) -> usize {
        self.bytes.len()
    }

    /// Checks what was read from [`Self::source`] and copies the wanted bytes out. False means a miss.
    #[must_use]
    pub fn finish(&self, slots: &[u8], mut target: &mut [u8]) -> bool {
        let mut slots = slots.chunks_exact(SLOT_SIZE);
        self.blocks().all(|number| {
            let slot = slots.next().and_then(Slot::check);
            let Some(slot) = slot.filter(|slot| slot.key == self.key && slot.number as usize == number)
            else {
                return false;
            };
            let base = number * BLOCK;
            let wanted =
                &slot.block[self.bytes.start.saturating_sub(base)..(self.bytes.end - base).min(BLOCK)];
            target
                .split_off_mut(..wanted.len())
                .expect("the target has the read's length")
                .copy_from_slice(wanted);
            true
        })
    }

    /// Performs the read with an ordinary call. False means a miss.
    #[must_use]
    pub fn run(&self, scratch: &mut Vec<u8>, target: &mut [u8]) -> bool {
        let (file, position, length) = self.source();
        if scratch.len() < length {
            *scratch = vec![0; length];
        }
        file.read_exact_at(&mut scratch[..length], position).is_ok()
            && self.finish(&scratch[..length], target)
    }

    fn blocks(&self) -> Range<usize> {
        self.bytes.start / BLOCK..self.bytes.end.div_ceil(BLOCK)
    }
}
