//! Bringing chunks into the cache before anyone reads them.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::claims::Claims;
use super::runs::{Copied, Plan, Run};
use super::{Fetcher, Lane, MAX_REQUEST, Tenant, Wanted, request};
use crate::{Error, Result};

/// Requests of one fill that may be waiting or in flight. Warming asks for few, so that several share fairly.
const CONCURRENT_RUNS: [usize; 3] = [0, 64, 8];

/// A rate limit and a count of progress, shared by the fills of one job. Bytes are as stored.
#[derive(Debug, Default)]
pub struct Pace {
    bytes_per_second: Option<NonZeroU64>,
    /// When the bytes admitted so far will have been paid for.
    paid_until: Mutex<Option<Instant>>,
    planned: AtomicU64,
    fetched: AtomicU64,
    cached: AtomicU64,
}

impl Pace {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { bytes_per_second, ..Self::default() }
    }

    /// What has been found to be lacking so far.
    pub fn planned_bytes(&self) -> u64 {
        self.planned.load(Relaxed)
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.fetched.load(Relaxed)
    }

    /// What the fetched bytes take in the cache.
    pub fn cached_bytes(&self) -> u64 {
        self.cached.load(Relaxed)
    }

    /// Bytes are paid for before they are asked for, so the limit holds over any time from the start.
    async fn pay(&self, bytes: u64) {
        let Some(rate) = self.bytes_per_second else { return };
        let (now, cost) = (Instant::now(), Duration::from_secs_f64(bytes as f64 / rate.get() as f64));
        let due = {
            let mut until = self.paid_until.lock();
            let due = until.map_or(now, |until| until.max(now)) + cost;
            *until.insert(due)
        };
        tokio::time::sleep_until(due).await;
    }
}

#[derive(Clone)]
pub struct Fill<'a> {
    plan: Plan,
    /// Only warming has one.
    pace: Option<&'a Pace>,
}

impl<'a> Fill<'a> {
    /// For what a guest is about to read.
    pub fn ahead() -> Self {
        Self { plan: Plan { max_gap: 64 << 10, ..Plan::ON_DEMAND }, pace: None }
    }

    pub fn warming(pace: &'a Pace) -> Self {
        let quarter_second = pace.bytes_per_second.map_or(u64::MAX, |rate| rate.get() / 4);
        let max_size = quarter_second.min(MAX_REQUEST as u64) as usize;
        Self { plan: Plan { max_size, ..Plan::ON_DEMAND }, pace: Some(pace) }
    }

    pub fn with_copy(mut self, copy: Option<Copied>) -> Self {
        self.plan.copy = copy.map(Arc::new);
        self
    }

    pub fn is_warming(&self) -> bool {
        self.pace.is_some()
    }

    fn lane(&self) -> Lane {
        if self.is_warming() { Lane::Warming } else { Lane::Ahead }
    }
}

impl Fetcher {
    /// Those of the chunks that the cache lacks, each once. If `thorough`, also those that it has damaged.
    pub async fn absent(self: &Arc<Self>, mut wanted: Vec<Wanted>, thorough: bool) -> Result<Vec<Wanted>> {
        let Some(cache) = self.cache.clone() else { return Ok(Vec::new()) };
        let check = move || {
            let mut seen = HashSet::new();
            wanted.retain(|Wanted { layer, number, chunk }| {
                let is_there = || match thorough {
                    true => cache.get_chunk(chunk.hash, layer.cache_hint(*number)).is_some(),
                    false => cache.expect(chunk.hash),
                };
                seen.insert(chunk.hash) && !is_there()
            });
            wanted
        };
        Ok(tokio::task::spawn_blocking(check).await?)
    }

    /// Fetches absent chunks, the first first. It stops at a failure, or when it is dropped.
    pub async fn fill(self: &Arc<Self>, absent: Vec<Wanted>, fill: Fill<'_>) -> Result<()> {
        let runs = fill.plan.runs(absent);
        fill.pace.map(|pace| pace.planned.fetch_add(runs.iter().map(Run::length).sum(), Relaxed));
        let requests: Vec<_> = runs.into_iter().map(|run| self.fill_run(run, &fill)).collect();
        stream::iter(requests).buffer_unordered(CONCURRENT_RUNS[fill.lane() as usize]).try_collect().await
    }

    async fn fill_run(self: &Arc<Self>, run: Run, fill: &Fill<'_>) -> Result<()> {
        let _urgency = (!fill.is_warming()).then(|| self.urgency());
        if let Some(pace) = fill.pace {
            pace.pay(run.length()).await;
            self.yield_to_guests().await;
        }
        let route = self.peers.route(run.wanted()).await;
        let permit = self.admit(fill.lane(), Tenant::current(), run.length()).await;
        let (claims, flights) = Claims::make(self, run.wanted().cloned().collect(), route.rank);
        tokio::spawn(request::bring(claims, fill.plan.clone(), route).map(|()| drop(permit)));
        // In any order, so that no chunk's bytes are held while another is awaited.
        let mut flights: FuturesUnordered<_> = flights.into_iter().collect();
        while let Some(outcome) = flights.next().await {
            outcome.map_err(|_| Error::ShuttingDown)??;
        }
        if let Some(pace) = fill.pace {
            pace.fetched.fetch_add(run.length(), Relaxed);
            pace.cached.fetch_add(run.wanted().map(|wanted| u64::from(wanted.chunk.size)).sum(), Relaxed);
        }
        Ok(())
    }
}
