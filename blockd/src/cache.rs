//! The requests that look at the cache or control it, and its upkeep.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::cache::{Action, CacheStatus, Failure, Job, Outcome, Progress};
use aenv_blockd_client::{Refusal, RefusalKind};
use aenv_registry_cache::cache::ControlError;
use aenv_registry_cache::prefetch::Pace;
use aenv_registry_cache::{Cache, CacheStats, Stack, describe};
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;

use crate::changes::Sweep;
use crate::daemon::Daemon;
use crate::error::{Error, Result};

const LARGEST_USERS: usize = 10;
const LISTED_FAILURES: usize = 100;
/// Enough to hide the round trips of small images.
const CONCURRENT_WARMS: usize = 8;
const KEEP_INTERVAL: Duration = Duration::from_millis(500);
/// Time for the writes that found the disk full to try again.
const GIVE_WAY_INTERVAL: Duration = Duration::from_millis(500);

/// How far a job has come.
pub struct Tally {
    pace: Pace,
    outcome: Mutex<Outcome>,
}

impl Tally {
    pub fn new(job: &Job) -> Self {
        let progress = Progress { found: job.names.len() as u64, ..Progress::default() };
        let outcome = Outcome { progress, failures: Vec::new(), warning: None };
        Self { pace: Pace::new(job.bytes_per_second), outcome: Mutex::new(outcome) }
    }

    pub fn progress(&self) -> Progress {
        let (bytes_planned, bytes_fetched) = (self.pace.planned_bytes(), self.pace.fetched_bytes());
        Progress { bytes_planned, bytes_fetched, ..self.outcome.lock().progress }
    }

    fn count(&self, name: String, result: Result<(), Refusal>) {
        let mut outcome = self.outcome.lock();
        match result {
            Ok(()) => outcome.progress.done += 1,
            Err(refusal) => {
                outcome.progress.failed += 1;
                outcome.failures.push(Failure { name, refusal });
                outcome.failures.truncate(LISTED_FAILURES);
            }
        }
    }
}

impl Daemon {
    pub fn cache_stats(&self) -> CacheStats {
        self.registry.cache().map(Cache::stats).unwrap_or_default()
    }

    pub async fn cache_status(&self) -> Result<CacheStatus> {
        let look = |cache: &Arc<Cache>| Ok((cache.pins()?, cache.largest_users(LARGEST_USERS)));
        let (pins, largest_users) = self.registry.with_cache(look).await?;
        let daemon = self.status();
        let CacheStats { hits, misses, .. } = daemon.cache;
        let hit_rate = (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
        Ok(CacheStatus { daemon, hit_rate, pins, largest_users })
    }

    pub async fn evict_all(&self) -> Result<()> {
        // Or the next start would find a blank's pages in the host's memory.
        self.lingering.clear();
        Ok(self.registry.evict_all().await?)
    }

    pub async fn resize_cache(&self, bytes: u64) -> Result<()> {
        self.registry.with_cache(move |cache| cache.resize(bytes)).await?;
        tracing::info!(bytes, "the cache has a new bound");
        Ok(())
    }

    pub async fn run_job(&self, job: Job, tally: &Tally) -> Outcome {
        let Job { action, names, prefixes, .. } = job;
        let (catalogue, before) = (self.registry.catalogue(), self.cache_stats());
        let listings: Vec<_> = prefixes
            .iter()
            .map(|prefix| {
                let names =
                    catalogue.names(prefix).map(|named| Ok(named.map_err(Error::from)?.name.to_string()));
                listed(prefix, names, tally).boxed()
            })
            .collect();
        // Pins go one by one, so that those named first get the room.
        let concurrency = if action == Action::Pin { 1 } else { CONCURRENT_WARMS };
        let each = async |name: String| {
            let result = self.act(action, &name, &tally.pace).await;
            tally.count(name, result.map_err(|error| Error::from(error).into()));
        };
        stream::iter(names)
            .chain(stream::iter(listings).flatten())
            .for_each_concurrent(concurrency, each)
            .await;

        let CacheStats { bound_bytes, pinned_bytes, evictions, .. } = self.cache_stats();
        let too_much = matches!(action, Action::Warm(_))
            && evictions > before.evictions
            && tally.pace.cached_bytes() > bound_bytes.saturating_sub(pinned_bytes) * 2 / 5;
        let warning = "this is more than the cache is sure to keep, so what came first may be gone again; \
                       warm less at a time, pin it, or resize the cache";
        let failures = std::mem::take(&mut tally.outcome.lock().failures);
        Outcome { progress: tally.progress(), failures, warning: too_much.then(|| warning.into()) }
    }

    async fn act(&self, action: Action, name: &str, pace: &Pace) -> Result<(), ControlError> {
        let target = self.registry.find_target(name);
        match action {
            Action::Warm(extent) => self.registry.warm(&target.await?, extent, pace).await,
            Action::Pin => self.registry.pin(&target.await?, pace).await.map(drop),
            Action::Unpin => self.registry.unpin(name).await,
            Action::Evict => self.registry.evict(&target.await?).await,
        }
    }

    /// The stored layers under every device and capture.
    pub fn stacks_in_use(&self) -> Vec<Arc<Stack>> {
        let attachments = self.all_attachments();
        let devices = attachments.iter().flat_map(|attachment| attachment.devices());
        let mut stacks: Vec<_> = devices.map(|device| device.volume.layers().base().clone()).collect();
        let captures = self.captures.lock();
        stacks.extend(captures.values().flat_map(|it| it.all_layers()).map(|layers| layers.base().clone()));
        stacks
    }

    /// Keeps the records that the next daemon would need in order to serve.
    pub async fn keep_records(self: Arc<Self>) {
        let (mut kept, mut failing) = (None, false);
        let mut sweep = Sweep::default();
        loop {
            while !sweep.is_due() && !failing {
                tokio::time::sleep(KEEP_INTERVAL).await;
            }
            let (mut layers, mut unopened) = (HashMap::new(), HashSet::new());
            for stack in self.stacks_in_use() {
                match stack.is_open() {
                    true => layers.extend(stack.layers().iter().map(|it| (it.id(), it.clone()))),
                    false => unopened.extend(stack.layer_ids()),
                }
            }
            // A stock layer gains a locator when it is verified.
            let open: HashSet<_> = layers.values().map(|layer| (layer.id(), layer.is_verified())).collect();
            let wanted = (open, unopened);
            let layers = Some(layers.into_values().collect()).filter(|_| kept.as_ref() != Some(&wanted));
            if let Some(layers) = layers {
                let outcome = self.registry.keep_records(layers, wanted.1.iter().copied().collect()).await;
                if let (Err(error), false) = (&outcome, std::mem::replace(&mut failing, outcome.is_err())) {
                    tracing::warn!(error = describe(error), "a restart of aenv-blockd would need the store");
                }
                kept = outcome.ok().map(|()| wanted);
            }
            tokio::time::sleep(KEEP_INTERVAL).await;
        }
    }

    /// What guests write exists nowhere else, so on a full disk the cache makes room for it.
    pub async fn give_way_when_full(self: Arc<Self>) {
        loop {
            self.disk_full.notified().await;
            self.give_way().await;
            tokio::time::sleep(GIVE_WAY_INTERVAL).await;
        }
    }

    /// False if the cache had nothing to give.
    pub async fn give_way(&self) -> bool {
        self.registry.with_cache(|cache| Ok(cache.give_way())).await.unwrap_or(false)
    }
}

/// Counts the names under a prefix as they are found. A listing that fails or is empty is a failure of the job.
fn listed<'a>(
    prefix: &'a str,
    names: impl Stream<Item = Result<String, Refusal>> + Send + 'a,
    tally: &'a Tally,
) -> impl Stream<Item = String> + 'a {
    stream::unfold((names.boxed(), false), move |(mut names, found_any)| async move {
        let none =
            || Refusal { kind: RefusalKind::NotFound, message: format!("no name starts with {prefix:?}") };
        let next = names.next().await.or_else(|| (!found_any).then(|| Err(none())))?;
        tally.outcome.lock().progress.found += 1;
        let name = next.map_err(|refusal| tally.count(prefix.into(), Err(refusal))).ok()?;
        Some((name, (names, true)))
    })
}
