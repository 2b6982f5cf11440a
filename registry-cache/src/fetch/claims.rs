//! The duty to deliver chunks that others may be waiting for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
use parking_lot::Mutex;

use super::{Fetcher, State, Wanted};
use crate::peers::{Rank, STORE_RANK};
use crate::{ChunkHash, Error, Result};

/// One chunk on its way. It is cancelled only if the task that claimed it is.
pub type Flight = Shared<oneshot::Receiver<Result<Bytes>>>;
type Delivery = oneshot::Sender<Result<Bytes>>;

pub struct Claim {
    flight: Flight,
    rank: Arc<AtomicU64>,
}

/// A chunk's bytes are let go as soon as it is delivered, so a request holds only what is compressed.
pub struct Claims {
    pub fetcher: Arc<Fetcher>,
    rank: Arc<AtomicU64>,
    open: Mutex<HashMap<ChunkHash, (Wanted, Delivery)>>,
}

impl Claims {
    /// Claims the chunks that nobody else has, and returns a flight for every one.
    pub fn make(fetcher: &Arc<Fetcher>, wanted: Vec<Wanted>, rank: Rank) -> (Arc<Self>, Vec<Flight>) {
        let rank = Arc::new(AtomicU64::new(rank));
        let (mut open, mut state) = (HashMap::new(), fetcher.state.lock());
        let join_or_claim = |wanted: Wanted| {
            let hash = wanted.chunk.hash;
            state.flight(hash).unwrap_or_else(|| {
                let (sender, receiver) = oneshot::channel();
                open.insert(hash, (wanted, sender));
                let claim = Claim { flight: receiver.shared(), rank: rank.clone() };
                state.in_flight.entry(hash).or_insert(claim).flight.clone()
            })
        };
        let flights = wanted.into_iter().map(join_or_claim).collect();
        (Arc::new(Self { fetcher: fetcher.clone(), rank, open: Mutex::new(open) }), flights)
    }

    /// A flight for every chunk, if all are on their way or at hand.
    pub fn join_all<'a>(fetcher: &Fetcher, wanted: impl Iterator<Item = &'a Wanted>) -> Option<Vec<Flight>> {
        let mut state = fetcher.state.lock();
        wanted.map(|wanted| state.flight(wanted.chunk.hash)).collect()
    }

    /// No peer may be asked after this, since any may now wait for these.
    pub fn turn_to_store(&self) {
        self.rank.store(STORE_RANK, Relaxed);
    }

    pub fn is_open(&self, wanted: &Wanted) -> bool {
        self.open.lock().contains_key(&wanted.chunk.hash)
    }

    pub fn all_open(&self) -> Vec<Wanted> {
        self.open.lock().values().map(|(wanted, _)| wanted.clone()).collect()
    }

    /// Caches a chunk that has been checked, and hands it to its readers. It blocks.
    pub fn deliver(&self, Wanted { layer, number, chunk }: &Wanted, data: Bytes, from_copy: bool) {
        let cache = self.fetcher.cache();
        let cached =
            cache.is_some_and(|cache| cache.put_fetched(chunk.hash, &data, layer.cache_hint(*number)));
        let mut state = self.fetcher.state.lock();
        if !cached {
            state.uncached.put(chunk.hash, data.clone());
        }
        if !from_copy {
            state.fetched.put(chunk.hash, Instant::now());
        }
        drop(state);
        self.settle(chunk.hash, Ok(data));
    }

    pub fn fail<'a>(&self, chunks: impl IntoIterator<Item = &'a Wanted>, error: &Error) {
        chunks.into_iter().for_each(|wanted| self.settle(wanted.chunk.hash, Err(error.clone())));
    }

    /// Does nothing if the chunk is settled already.
    pub fn settle(&self, hash: ChunkHash, outcome: Result<Bytes>) {
        let claim = self.open.lock().remove(&hash);
        if let Some((_, sender)) = claim {
            self.fetcher.state.lock().in_flight.remove(&hash);
            let _ = sender.send(outcome);
        }
    }
}

impl State {
    pub(super) fn rank_of(&self, hash: ChunkHash) -> Rank {
        self.in_flight.get(&hash).map_or(STORE_RANK, |claim| claim.rank.load(Relaxed))
    }

    /// `None` if the chunk has to be claimed.
    fn flight(&mut self, hash: ChunkHash) -> Option<Flight> {
        self.in_flight.get(&hash).map(|claim| claim.flight.clone()).or_else(|| {
            let (bytes, (sender, receiver)) = (self.uncached.get(&hash)?.clone(), oneshot::channel());
            let _ = sender.send(Ok(bytes));
            Some(receiver.shared())
        })
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        for hash in self.open.get_mut().keys() {
            self.fetcher.state.lock().in_flight.remove(hash);
        }
    }
}
