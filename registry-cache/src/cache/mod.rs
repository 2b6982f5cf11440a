//! The bounded disk cache of uncompressed chunks and layer records.
//!
//! Entries are appended to segment files, and room is made before each write, so the bound holds whatever
//! readers do. One idea keeps the rest simple: **every cached block proves what it is**, by a key and a
//! checksum that are compared on each read. Nothing else then has to be right. The index may be stale, a
//! segment may be evicted under a reader, the process may die mid-write and files may be damaged or deleted:
//! each of these is a miss. So readers take no part in eviction, no data is synced, and opening reads one
//! header.
//!
//! Readers go from a hint or the `index` to a `segment`. Writers take turns at the `log`, which evicts.

mod control;
mod holdings;
mod images;
mod index;
mod log;
mod marks;
mod pins;
mod read;
mod records;
mod segment;
mod users;

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use control::ControlError;
pub use images::Target;
pub use pins::Pin;
pub use read::CacheRead;
pub use users::User;

use crate::layer::record::Chunk;
use crate::{BLOCK, ChunkHash, Error, Reserve, Result};
use index::{Bounds, Index};
use log::Log;
use segment::{Class, Segment, encode_slots};

/// How long a fill waits for the log, as during a resize, before its reader goes on without it.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

type Key = [u8; 32];
/// The start of a key. Two keys with one tag only push each other out of the index.
type Tag = u64;

fn tag_of(key: &Key) -> Tag {
    u64::from_le_bytes(key.as_chunks().0[0])
}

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
    /// The part of `used_bytes` that pins hold.
    #[serde(default)]
    pub pinned_bytes: u64,
    /// Times that a read found its chunk here.
    pub hits: u64,
    /// Times that a read had to wait for its chunk.
    pub misses: u64,
    /// Segments evicted.
    pub evictions: u64,
}

/// What segments share with the cache.
#[derive(Debug, Default)]
struct Common {
    folder: PathBuf,
    hits: AtomicU64,
    misses: AtomicU64,
    evictions: AtomicU64,
    /// Times that entries were removed, for any reason.
    removals: AtomicU64,
}

/// Only one process may have a folder open.
#[derive(Debug)]
pub struct Cache {
    common: Arc<Common>,
    /// Chunks are the same in every store, but records are not.
    store_url: String,
    kept_records: Option<records::Kept>,
    holdings: holdings::Holdings,
    reserve: Reserve,
    index: RwLock<Index>,
    segments: DashMap<u32, Arc<Segment>>,
    /// Loaded on first need, since that lists the folder. Until then, readers find segments by their names.
    log: Mutex<Option<Log>>,
    listed: AtomicBool,
    /// Copies of what the log and the index know, for those who must not wait for them.
    bound: AtomicU64,
    used: AtomicU64,
    pinned: AtomicU64,
    /// Set while writes fail, so that nothing is fetched ahead in vain.
    failing: AtomicBool,
    warned: Mutex<Option<Instant>>,
}

impl Cache {
    /// Opens a cache whose files never take more than its bound. That is `configured`, unless the cache was
    /// resized since it was first opened with that value. With another bound it keeps what fits.
    pub fn open(folder: &Path, configured: u64) -> Result<Self> {
        Self::try_open(folder, configured)
            .map_err(|error| Error::Cache { path: folder.into(), source: error.into() })
    }

    fn try_open(folder: &Path, configured: u64) -> io::Result<Self> {
        control::check_bound(configured).map_err(io::Error::other)?;
        fs::create_dir_all(folder)?;
        let (path, bounds) = (folder.join("index"), Bounds { configured, current: configured });
        remove_file(&path.with_extension("new"))?;
        let found = Index::open(&path)?;
        let is_new = found.is_none();
        let index = found.map_or_else(|| Index::create(&path, bounds), Ok)?;
        let changed = index.bounds.configured != configured;
        let cache = Self {
            common: Arc::new(Common { folder: folder.into(), ..Common::default() }),
            store_url: String::new(),
            kept_records: None,
            holdings: Default::default(),
            reserve: Reserve::new(folder),
            bound: index.bounds.current.into(),
            index: index.into(),
            segments: DashMap::new(),
            log: Mutex::default(),
            listed: false.into(),
            used: 0.into(),
            pinned: 0.into(),
            failing: false.into(),
            warned: Mutex::default(),
        };
        if is_new || changed {
            cache.with_log(|log| cache.start_with(log, bounds, is_new))?;
        }
        Ok(cache)
    }

    pub(crate) fn for_store(self, url: &str) -> Self {
        Self { store_url: url.into(), ..self }
    }

    /// Ends a round; see [`Warmth::cool`](aenv_overlaybd::Warmth::cool). It blocks.
    pub fn cool(&self) {
        let segments: Vec<_> = self.segments.iter().map(|segment| segment.clone()).collect();
        segments.iter().for_each(|segment| segment.cool());
        self.index.read().cool();
    }

    pub fn bound(&self) -> u64 {
        self.bound.load(Relaxed)
    }

    pub fn stats(&self) -> CacheStats {
        if !self.listed.load(Acquire) {
            let _ = self.with_log(|_| io::Result::Ok(()));
        }
        CacheStats {
            bound_bytes: self.bound(),
            used_bytes: self.used.load(Relaxed),
            pinned_bytes: self.pinned.load(Relaxed),
            hits: self.common.hits.load(Relaxed),
            misses: self.common.misses.load(Relaxed),
            evictions: self.common.evictions.load(Relaxed),
        }
    }

    /// While this stays the same, the cache has removed nothing.
    pub(crate) fn removals(&self) -> u64 {
        self.common.removals.load(Relaxed)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    pub(crate) fn count_misses(&self, count: usize) {
        self.common.misses.fetch_add(count as u64, Relaxed);
    }

    /// Finds where `bytes` of a chunk should be. `hint` remembers the answer for the next time.
    pub(crate) fn locate(&self, chunk: Chunk, hint: &AtomicU64, bytes: Range<usize>) -> Option<CacheRead> {
        let at = |address: Address| Some((self.segment_at(address)?, address.slot));
        let (segment, first) = at(hint.load(Relaxed).into()).or_else(|| {
            let address = self.index.read().get(tag_of(&chunk.hash.0))?;
            hint.store(address.into(), Relaxed);
            at(address)
        })?;
        segment.file().ok()?;
        Some(CacheRead { segment, slots: first..first + chunk.size / BLOCK as u32, key: chunk.hash.0, bytes })
    }

    /// Whether a chunk seems to be here. Being wanted again after a read counts as its second use.
    pub(crate) fn expect(&self, hash: ChunkHash) -> bool {
        self.find(&hash.0).inspect(|read| read.keep_if_read(read.slots.clone())).is_some()
    }

    /// Whether a chunk seems to be here. This is not a use.
    pub(crate) fn has_chunk(&self, hash: ChunkHash) -> bool {
        self.find(&hash.0).is_some()
    }

    /// A whole chunk, checked. This is not a use.
    pub(crate) fn get_chunk(&self, hash: ChunkHash, hint: &AtomicU64) -> Option<Vec<u8>> {
        let (read, blocks) = self.get(&hash.0)?;
        hint.store(Address { segment: read.segment.number, slot: read.slots.start }.into(), Relaxed);
        Some(blocks)
    }

    /// Keeps a chunk that missed. Any copy that the index knows of is thereby known to be bad.
    pub(crate) fn put_fetched(&self, hash: ChunkHash, data: &[u8], hint: &AtomicU64) -> bool {
        let address = self.put(hash.0, data);
        hint.store(address.map_or(0, u64::from), Relaxed);
        address.is_some()
    }

    pub(crate) fn put_written(&self, hash: ChunkHash, data: &[u8]) {
        if self.find(&hash.0).is_none() {
            self.put(hash.0, data);
        }
    }

    /// The whole of an entry whose first slot has its label.
    fn find(&self, key: &Key) -> Option<CacheRead> {
        let address = self.index.read().get(tag_of(key))?;
        let segment = self.segment_at(address)?;
        let count = segment.label(address.slot).filter(|label| label.key == *key && label.number == 0)?.count;
        let (slots, bytes) = (address.slot..address.slot + count, 0..count as usize * BLOCK);
        Some(CacheRead { segment, slots, key: *key, bytes })
    }

    fn get(&self, key: &Key) -> Option<(CacheRead, Vec<u8>)> {
        let read = self.find(key)?;
        let (mut slots, mut blocks) = (Vec::new(), vec![0; read.length()]);
        // The count came from a label that nothing had checked.
        let whole = read.peek(&mut slots, &mut blocks)
            && segment::check_slot(&slots[..segment::SLOT_SIZE])?.1.count as usize == read.slots.len();
        whole.then_some((read, blocks))
    }

    /// A failure only means a later miss, so it is logged and not passed on.
    fn put(&self, key: Key, blocks: &[u8]) -> Option<Address> {
        let slots = encode_slots(key, blocks);
        let patience = if self.is_failing() { WRITE_PATIENCE / 50 } else { WRITE_PATIENCE };
        let result = match self.log.try_lock_for(patience) {
            Some(mut log) => self.with_locked_log(&mut log, |log| {
                self.tidy_pins(log);
                log.append(self, &key, &slots)
            }),
            None => Err(io::Error::other("it is busy")),
        };
        self.failing.store(result.is_err(), Relaxed);
        if let Err(error) = &result {
            let mut warned = self.warned.lock();
            if warned.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                *warned = Some(Instant::now());
                let folder = self.common.folder.display();
                tracing::warn!(%error, %folder, "cannot write to the cache; reads will be slower");
            }
        }
        result.ok()
    }

    fn with_log<T, E: From<io::Error>>(&self, work: impl FnOnce(&mut Log) -> Result<T, E>) -> Result<T, E> {
        self.with_locked_log(&mut self.log.lock(), work)
    }

    fn with_locked_log<T, E: From<io::Error>>(
        &self,
        log: &mut Option<Log>,
        work: impl FnOnce(&mut Log) -> Result<T, E>,
    ) -> Result<T, E> {
        let log = match log {
            Some(log) => log,
            None => log.insert(Log::load(self)?),
        };
        self.listed.store(true, Release);
        let outcome = work(log);
        self.used.store(log.used(), Relaxed);
        self.pinned.store(log.cost(Class::Pinned), Relaxed);
        outcome
    }

    fn segment_at(&self, Address { segment: number, slot }: Address) -> Option<Arc<Segment>> {
        let listed = self.listed.load(Acquire);
        let known = self.segments.get(&number).map(|segment| segment.clone());
        let by_name = || {
            let found =
                Class::ALL.iter().find_map(|&class| Segment::existing(&self.common, class, number).ok())?;
            Some(self.segments.entry(number).or_insert(Arc::new(found)).clone())
        };
        known.or_else(|| (!listed && number != 0).then(by_name)?).filter(|segment| slot < segment.slots())
    }

    /// The `wanted` entries among some slots, less those that have a newer copy.
    fn current_entries(
        &self,
        segment: &Segment,
        slots: Range<u32>,
        wanted: impl Fn(u32) -> bool,
    ) -> Vec<(Key, Range<u32>)> {
        let (mut entries, index) = (segment.entries(slots, wanted), self.index.read());
        entries.retain(|(key, slots)| {
            index.get(tag_of(key)) == Some(Address { segment: segment.number, slot: slots.start })
        });
        entries
    }
}

/// Removing what is not there succeeds.
fn remove_file(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
