//! Bringing chunks from the store.
//!
//! Chunks that one read needs and that lie together in a pack become one ranged request. Each request runs
//! as a task of its own, which every read that needs one of its chunks joins, and which fills the cache even
//! if those reads are given up. The windows of stock layers are shared and coalesced in the same way.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::format::FormatError;
use crate::layer::record::Chunk;
use crate::pack::{self, Location};
use crate::stock::{Origins, windows};
use crate::store::keys;
use crate::{Cache, ChunkHash, Error, Layer, Result, Store};

/// Unwanted bytes between two chunks that cost less to fetch than another request does.
const MAX_GAP: u64 = 16 << 10;
/// The most chunk bytes, uncompressed, that one request brings.
pub const MAX_REQUEST: usize = 4 << 20;
const CONCURRENT_REQUESTS: usize = 64;
/// The latest chunks stay in memory, at most 32 MiB: for readers with no cache, or whose cache disk is full.
const RECENT_CHUNKS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

/// One chunk of a layer.
#[derive(Clone)]
pub struct Wanted {
    pub layer: Arc<Layer>,
    pub number: u32,
    /// Taken once, because a window's key changes when its layer is verified.
    pub chunk: Chunk,
}

impl Wanted {
    pub fn new(layer: Arc<Layer>, number: u32) -> Self {
        Self { chunk: layer.chunk(number), layer, number }
    }
}

pub type Chunks = HashMap<ChunkHash, Bytes>;
type Read = BoxFuture<'static, Result<Chunks>>;
type Request = Shared<BoxFuture<'static, Result<Arc<Chunks>>>>;
/// Chunks of one pack, in the pack's order.
type Run = Vec<(Location, Wanted)>;

pub struct Fetcher {
    pub store: Store,
    pub origins: Origins,
    cache: Option<Arc<Cache>>,
    pub permits: Semaphore,
    /// Apart from the store's, so that a registry that hangs holds up only its own layers.
    pub origin_permits: Semaphore,
    state: Mutex<State>,
}

struct State {
    in_flight: HashMap<ChunkHash, Request>,
    recent: LruCache<ChunkHash, Bytes>,
}

impl Fetcher {
    pub fn new(store: Store, cache: Option<Arc<Cache>>) -> Self {
        let state = State { in_flight: HashMap::new(), recent: LruCache::new(RECENT_CHUNKS) };
        Self {
            store,
            origins: Origins::default(),
            cache,
            permits: Semaphore::new(CONCURRENT_REQUESTS),
            origin_permits: Semaphore::new(CONCURRENT_REQUESTS),
            state: Mutex::new(state),
        }
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_deref()
    }

    /// Returns the chunks in the order asked, each checked against its hash.
    pub async fn fetch(self: &Arc<Self>, wanted: Vec<Wanted>) -> Result<Vec<Bytes>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let hashes: Vec<_> = wanted.iter().map(|wanted| wanted.chunk.hash).collect();
        let (mut found, awaited) = self.start(wanted);
        for (hash, request) in awaited {
            found.insert(hash, request.await?[&hash].clone());
        }
        Ok(hashes.iter().map(|hash| found[hash].clone()).collect())
    }

    /// Sorts the chunks into those at hand and those on their way, starting requests for the rest.
    fn start(self: &Arc<Self>, wanted: Vec<Wanted>) -> (Chunks, Vec<(ChunkHash, Request)>) {
        let (mut found, mut awaited, mut absent) = (Chunks::new(), Vec::new(), HashMap::new());
        let mut state = self.state.lock();
        for wanted in wanted {
            let hash = wanted.chunk.hash;
            if let Some(bytes) = state.recent.get(&hash) {
                found.insert(hash, bytes.clone());
            } else if let Some(request) = state.in_flight.get(&hash) {
                awaited.push((hash, request.clone()));
            } else {
                absent.insert(hash, wanted);
            }
        }
        for (hashes, read) in self.plan(absent.into_values()) {
            let task = tokio::spawn(self.clone().request(hashes.clone(), read));
            let request = async { task.await? }.boxed().shared();
            for hash in hashes {
                state.in_flight.insert(hash, request.clone());
                awaited.push((hash, request.clone()));
            }
        }
        (found, awaited)
    }

    /// The reads that bring these chunks, each with those that it brings.
    fn plan(self: &Arc<Self>, wanted: impl Iterator<Item = Wanted>) -> Vec<(Vec<ChunkHash>, Read)> {
        let (in_blobs, in_packs): (Vec<_>, _) = wanted.partition(|wanted| wanted.layer.stock().is_some());
        let from_packs = into_runs(in_packs.into_iter()).into_iter().map(|run| {
            (run.iter().map(|(_, wanted)| wanted.chunk.hash).collect(), self.clone().read_pack(run).boxed())
        });
        let from_blobs = windows::into_runs(in_blobs).into_iter().map(|run| {
            let (hashes, fetcher) = (run.iter().map(|wanted| wanted.chunk.hash).collect(), self.clone());
            (hashes, async move { windows::read(&fetcher, &run).await }.boxed())
        });
        from_packs.chain(from_blobs).collect()
    }

    async fn request(self: Arc<Self>, hashes: Vec<ChunkHash>, read: Read) -> Result<Arc<Chunks>> {
        let result = read.await;
        let mut state = self.state.lock();
        for hash in &hashes {
            state.in_flight.remove(hash);
        }
        for (hash, bytes) in result.iter().flatten() {
            state.recent.put(*hash, bytes.clone());
        }
        result.map(Arc::new)
    }

    async fn read_pack(self: Arc<Self>, run: Run) -> Result<Chunks> {
        let _permit = self.permits.acquire().await;
        match self.read_run(&run).await {
            Err(Error::Missing { .. }) => self.read_relocated(&run).await,
            result => result,
        }
    }

    /// The pack is gone, which is what a reader sees after its chunks were moved to another.
    async fn read_relocated(&self, run: &Run) -> Result<Chunks> {
        for (old, Wanted { layer, number, .. }) in run {
            if layer.location(*number) != *old {
                continue;
            }
            layer.reload_locator(&self.store, self.cache()).await?;
            if layer.location(*number) == *old {
                return Err(Error::Missing { key: keys::pack(old.pack) });
            }
        }
        let mut chunks = Chunks::new();
        for run in into_runs(run.iter().map(|(_, wanted)| wanted.clone())) {
            chunks.extend(self.read_run(&run).await?);
        }
        Ok(chunks)
    }

    async fn read_run(&self, run: &Run) -> Result<Chunks> {
        let first = run[0].0;
        let end = run.iter().map(|(location, _)| location.range().end).fold(0, u64::max);
        let decode = |bytes: Bytes| {
            let (run, cache) = (run.clone(), self.cache.clone());
            async move { Ok(tokio::task::spawn_blocking(move || expand(&run, &bytes, cache.as_deref())).await?) }
        };
        self.store.get_checked(&keys::pack(first.pack), Some(first.range().start..end), decode).await
    }
}

/// Decompresses and checks the chunks of a run, and caches those that pass.
fn expand(run: &Run, bytes: &[u8], cache: Option<&Cache>) -> Result<Chunks, FormatError> {
    let mut decompressor = zstd::bulk::Decompressor::default();
    let mut chunks = Chunks::new();
    for (location, wanted) in run {
        let Chunk { hash, size } = wanted.chunk;
        let from = (location.offset - run[0].0.offset) as usize;
        let frame = bytes
            .get(from..from + location.length as usize)
            .ok_or_else(|| FormatError::damaged("too short"))?;
        let data = pack::decode_chunk(&mut decompressor, frame, hash, size as usize)?;
        if let Some(cache) = cache {
            cache.put_fetched(hash, &data, wanted.layer.cache_hint(wanted.number));
        }
        chunks.insert(hash, data);
    }
    Ok(chunks)
}

fn into_runs(wanted: impl Iterator<Item = Wanted>) -> Vec<Run> {
    let mut located: Run = wanted.map(|wanted| (wanted.layer.location(wanted.number), wanted)).collect();
    located.sort_unstable_by_key(|(location, _)| *location);
    let (mut runs, mut run_size): (Vec<Run>, usize) = (Vec::new(), 0);
    for (location, wanted) in located {
        let size = wanted.chunk.size as usize;
        let near = |(last, _): &(Location, Wanted)| {
            last.pack == location.pack && location.range().start <= last.range().end + MAX_GAP
        };
        match runs.last_mut() {
            Some(run) if run.last().is_some_and(near) && run_size + size <= MAX_REQUEST => {
                run.push((location, wanted));
                run_size += size;
            }
            _ => {
                runs.push(vec![(location, wanted)]);
                run_size = size;
            }
        }
    }
    runs
}
