//! Bringing chunks from peers and from the store.
//!
//! Whoever wants a chunk that is not on its way *claims* it, and must then deliver it; everyone else joins
//! that claim. Claimed chunks that lie together become one ranged request. It runs as a task of its own,
//! which fills the cache even if its readers have gone. The windows of stock layers are treated alike.
//!
//! Guests' reads, reading ahead, warming and peers each have a budget, so none waits for another's, and
//! tenants share each budget fairly. A chunk is claimed only when its request is about to leave, so whoever joins
//! a claim never waits in another's queue.

mod budget;
mod claims;
mod fill;
mod hedge;
mod relay;
mod request;
mod runs;

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::try_join_all;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};

pub use budget::Tenant;
pub use claims::Claims;
pub use fill::{Fill, Pace};
pub use runs::{Copied, Plan};

use crate::layer::record::Chunk;
use crate::peers::Peers;
use crate::prefetch::Startups;
use crate::stock::Origins;
use crate::{Cache, ChunkHash, Error, Layer, Result, Store};
use budget::{Budget, Permit};
use claims::Claim;
use hedge::Hedger;
use runs::Run;

/// The most chunk bytes, uncompressed, that one request to a pack or a blob brings.
pub const MAX_REQUEST: usize = 4 << 20;
const CONCURRENT_ORIGIN_REQUESTS: usize = 32;
/// Chunks that the cache did not take stay in memory for the rest of their use: at most 32 MiB.
const UNCACHED_CHUNKS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const REMEMBERED_FETCHES: NonZeroUsize = NonZeroUsize::new(32 << 10).unwrap();
/// The longest that other traffic waits for guests, so that a busy node still warms and uploads.
const MAX_YIELD: Duration = Duration::from_millis(500);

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

/// Whose budget a request draws on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Guests,
    /// What a guest is about to read.
    Ahead,
    Warming,
    /// What another node asked for.
    Peers,
}

impl Lane {
    /// The MiB in flight in each. A request counts as at least one.
    const BUDGETS: [u64; 4] = [128, 64, 32, 64];
}

pub struct Fetcher {
    pub store: Store,
    pub origins: Origins,
    pub origin_permits: Semaphore,
    pub startups: Startups,
    pub peers: Peers,
    pub runtime: Handle,
    cache: Option<Arc<Cache>>,
    budgets: [Arc<Budget>; 4],
    /// How many requests that are not for warming are waiting or in flight.
    urgent: watch::Sender<usize>,
    hedger: Hedger,
    /// By a layer's first digit, so that readers who meet one missing pack load its locator once.
    reloading: [tokio::sync::Mutex<()>; 16],
    state: Mutex<State>,
}

struct State {
    in_flight: HashMap<ChunkHash, Claim>,
    uncached: LruCache<ChunkHash, Bytes>,
    /// When chunks last had to be fetched with no startup copy's help.
    fetched: LruCache<ChunkHash, Instant>,
}

/// Holds warming and uploads back.
struct Urgency(watch::Sender<usize>);

impl Drop for Urgency {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Fetcher {
    /// Must be called inside the runtime that is to run its requests.
    pub fn new(store: Store, cache: Option<Arc<Cache>>) -> Self {
        let state = State {
            in_flight: HashMap::new(),
            uncached: LruCache::new(UNCACHED_CHUNKS),
            fetched: LruCache::sparse(REMEMBERED_FETCHES),
        };
        Self {
            startups: Startups::new(&store),
            store,
            origins: Origins::default(),
            origin_permits: Semaphore::new(CONCURRENT_ORIGIN_REQUESTS),
            peers: Peers::default(),
            runtime: Handle::current(),
            cache,
            budgets: Lane::BUDGETS.map(Budget::new),
            urgent: watch::Sender::new(0),
            hedger: Hedger::default(),
            reloading: Default::default(),
            state: Mutex::new(state),
        }
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_deref()
    }

    /// For a reader that is waiting. Returns the chunks in the order asked, each checked against its hash.
    pub async fn fetch(self: &Arc<Self>, wanted: Vec<Wanted>) -> Result<Vec<Bytes>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let _urgency = self.urgency();
        let mut seen = HashSet::new();
        let distinct = wanted.iter().filter(|it| seen.insert(it.chunk.hash)).cloned().collect();
        let runs = Plan::ON_DEMAND.runs(distinct).into_iter().map(|run| self.fetch_run(run));
        let chunks: HashMap<_, _> = try_join_all(runs).await?.into_iter().flatten().collect();
        Ok(wanted.iter().map(|it| chunks[&it.chunk.hash].clone()).collect())
    }

    async fn fetch_run(self: &Arc<Self>, run: Run) -> Result<Vec<(ChunkHash, Bytes)>> {
        let flights = match Claims::join_all(self, run.wanted()) {
            Some(flights) => flights,
            None => {
                let route = self.peers.route(run.wanted()).await;
                // A registry has a budget of its own, so that one which hangs holds up only its own layers.
                let permit = match run.wanted().all(|wanted| wanted.layer.is_verified()) {
                    true => Some(self.admit(Lane::Guests, Tenant::current(), run.length()).await),
                    false => None,
                };
                let (claims, flights) = Claims::make(self, run.wanted().cloned().collect(), route.rank);
                tokio::spawn(request::bring(claims, Plan::ON_DEMAND, route).map(|()| drop(permit)));
                flights
            }
        };
        let mut chunks = Vec::new();
        for ((_, wanted), flight) in run.chunks.iter().zip(flights) {
            chunks.push((wanted.chunk.hash, flight.await.map_err(|_| Error::ShuttingDown)??));
        }
        Ok(chunks)
    }

    /// Waits until no guest is waiting for the store, but no longer than half a second.
    pub async fn yield_to_guests(&self) {
        let _ = tokio::time::timeout(MAX_YIELD, self.urgent.subscribe().wait_for(|count| *count == 0)).await;
    }

    /// Those of the chunks that were fetched after `since`, other than from a startup copy.
    pub fn fetched_since(&self, since: Instant, chunks: &[Wanted]) -> Vec<Wanted> {
        let state = self.state.lock();
        let is_new = |wanted: &&Wanted| state.fetched.peek(&wanted.chunk.hash).is_some_and(|at| *at >= since);
        chunks.iter().filter(is_new).cloned().collect()
    }

    /// Drops what it holds in memory on the cache's behalf.
    pub fn forget(&self) {
        self.state.lock().uncached.clear();
        self.startups.forget();
        self.peers.forget();
    }

    fn urgency(&self) -> Urgency {
        self.urgent.send_modify(|count| *count += 1);
        Urgency(self.urgent.clone())
    }

    async fn admit(&self, lane: Lane, tenant: Option<Tenant>, bytes: u64) -> Permit {
        self.budgets[lane as usize].admit(tenant, bytes.div_ceil(1 << 20)).await
    }
}
