//! A start's side of prefetching: opening its layers, and fetching what it is expected to read.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use super::guess;
use super::lookup::Step;
use super::record::Record;
use super::recorder::{Recorder, Trace};
use crate::fetch::{Fill, Wanted};
use crate::store::keys;
use crate::{Blob, Cache, Layer, LayerId, Registry, Result, Stack, describe};

/// The longest that a start waits for a hint, or for another start that is opening the same layer.
const PATIENCE: Duration = Duration::from_secs(2);
const CONCURRENT_LAYERS: usize = 32;
/// Of a deeper stack only so many of the lowest and the highest layers have records. Those between are a
/// sandbox's old steps, and asking for each would slow every resume.
const LOWEST_LAYERS: usize = 24;
const HIGHEST_LAYERS: usize = 8;
/// With so many chunks to fetch, it pays to ask whether a cached record is still the latest.
const WORTH_ASKING: usize = 16;
/// Looking for a record's chunks takes a thousand small reads, which starts that come close together can share.
const READY_FOR: Duration = Duration::from_secs(10);

/// What a stack is to the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A disk of a snapshot that has no memory.
    Image,
    /// A blank's memory or VMM state, which every start of an image reads.
    Blank,
    ResumedDisk,
    ResumedMemory,
}

/// One start's use of one stack.
pub struct Start {
    pub(super) registry: Registry,
    pub(super) stack: Arc<Stack>,
    pub(super) role: Role,
    pub(super) began: Instant,
}

impl Registry {
    /// Opens layers so that opening their stack then takes no request. Starts that come together share the
    /// work, and a layer's startup record may spare the requests for its own record and locator.
    pub async fn open_layers_to_start(&self, ids: &[LayerId]) -> Result<Vec<Arc<Layer>>> {
        let fetcher = &self.shared.fetcher;
        let open = async |(position, id): (usize, LayerId)| {
            let _turn = timeout(PATIENCE, fetcher.startups.turn(id, Step::Open)).await;
            // An image's own layer seldom has a record, so asking first would only add a round trip.
            if has_record(position, ids.len())
                && !is_own(position, ids.len())
                && self.cache().is_some_and(|cache| !cache.has_record(&keys::layer(id)))
            {
                let _ = timeout(PATIENCE, fetcher.recent_startup(id)).await;
            }
            self.open_layer(id).await
        };
        let opens: Vec<_> = ids.iter().copied().enumerate().map(open).collect();
        stream::iter(opens).buffered(CONCURRENT_LAYERS).try_collect().await
    }

    /// Prefetches in the background.
    pub fn begin_start(&self, stack: Arc<Stack>, role: Role) -> Arc<Start> {
        let start = Start::new(self, stack, role);
        self.shared.runtime.spawn(start.clone().prefetch());
        start
    }

    /// Reads a VMM's state. A blank's gets a startup record, which spares each cold node two requests.
    pub async fn read_state(&self, blob: Blob, role: Role) -> Result<Vec<u8>> {
        if role == Role::Blank {
            let layers = self.open_layers_to_start(&[blob.layer]).await?;
            let start = Start::new(self, Arc::new(Stack::new(layers, self.shared.fetcher.clone())), role);
            start.record().inspect(|trace| trace.note(0..blob.length));
            // With a record at hand this waits for nothing that the read would not.
            if self.shared.fetcher.cached_startup(blob.layer).is_some() {
                start.prefetch().await;
            }
        }
        self.read_blob(blob).await
    }
}

impl Start {
    pub(super) fn new(registry: &Registry, stack: Arc<Stack>, role: Role) -> Arc<Self> {
        Arc::new(Self { registry: registry.clone(), stack, role, began: Instant::now() })
    }

    /// Records the reads that the result is told of. `None` if another start of the stack is being recorded.
    pub fn record(self: &Arc<Self>) -> Option<Trace> {
        let (recorder, trace) = Recorder::new(self.clone())?;
        self.registry.shared.runtime.spawn(recorder.run());
        Some(trace)
    }

    async fn prefetch(self: Arc<Self>) {
        if self.registry.cache().is_some_and(|cache| !cache.is_failing())
            && let Err(error) = self.fetch_expected(Fill::ahead()).await
        {
            tracing::debug!(error = describe(&error), "a prefetch failed");
        }
    }

    pub(super) async fn fetch_expected(&self, fill: Fill<'_>) -> Result<()> {
        let (fetcher, visible, fill) =
            (self.stack.fetcher(), &LazyLock::new(|| self.stack.visibility()), &fill);
        // No more than the cache is sure to keep until it is read.
        let room = &parking_lot::Mutex::new(fetcher.cache().map_or(0, |cache| cache.bound() / 4));
        let removals = fetcher.cache().map_or(0, Cache::removals);
        let fetch = async |(position, layer): (usize, &Arc<Layer>)| {
            let still_holds = |(at, then): (Instant, u64)| then == removals && at.elapsed() < READY_FOR;
            if !fill.is_warming() && layer.found_ready.lock().is_some_and(still_holds) {
                return Ok(());
            }
            let absent = async |record: Option<&Record>| {
                let expected = match record {
                    Some(record) => record.chunks(layer).map(|(_, wanted)| wanted).collect(),
                    None => self.guess(position, layer),
                };
                let mut absent = fetcher.absent(expected, fill.is_warming()).await?;
                *layer.found_ready.lock() =
                    (record.is_some() && absent.is_empty()).then(|| (Instant::now(), removals));
                absent.retain(|wanted| visible[position][wanted.number as usize]);
                Result::<_>::Ok(absent)
            };
            let mut record = fetcher.cached_startup(layer.id());
            let mut lacking = absent(record.as_ref()).await?;
            if record.is_none() || lacking.len() >= WORTH_ASKING {
                let latest = fetcher.recent_startup(layer.id()).await;
                if latest != record {
                    (lacking, record) = (absent(latest.as_ref()).await?, latest);
                }
            }
            lacking.retain(|wanted| {
                let mut room = room.lock();
                *room = room.saturating_sub(wanted.chunk.size.into());
                *room > 0
            });
            self.stack
                .fill(lacking, fill.clone().with_copy(record.and_then(|record| record.copy(layer))))
                .await
        };
        let fetches: Vec<_> = self.recorded_layers().map(fetch).collect();
        join_all(fetches).await.into_iter().collect()
    }

    /// The layers that may have a record, with their positions.
    pub(super) fn recorded_layers(&self) -> impl Iterator<Item = (usize, &Arc<Layer>)> {
        let layers = self.stack.layers();
        layers.iter().enumerate().filter(|(position, _)| has_record(*position, layers.len()))
    }

    fn guess(&self, position: usize, layer: &Arc<Layer>) -> Vec<Wanted> {
        match self.role {
            Role::Image | Role::ResumedDisk => guess::metadata(layer),
            Role::ResumedMemory if is_own(position, self.stack.layers().len()) => guess::working_set(layer),
            Role::ResumedMemory | Role::Blank => Vec::new(),
        }
    }
}

fn has_record(position: usize, layers: usize) -> bool {
    position < LOWEST_LAYERS || position + HIGHEST_LAYERS >= layers
}

/// The top of several layers is what sets an image or a step apart, and is likely to be started only once.
pub(super) fn is_own(position: usize, layers: usize) -> bool {
    position > 0 && position + 1 == layers
}
