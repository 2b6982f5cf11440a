//! A collector's turn. One has it at a time, but any other may take it away at any moment.
//!
//! That is safe because each step that could do harm is first written into the state, which succeeds only
//! while the turn is still ours. Whoever takes over finds there the one step that may be under way.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::state::{Collector, State};
use super::{CONCURRENT_REQUESTS, CollectError, Options, Stage};
use crate::layer::locator;
use crate::store::{Versioned, keys};
use crate::{LayerId, Result, Store};

/// A collector beats several times in this, however long the grace is.
const LONGEST_PATIENCE: Duration = Duration::from_secs(30);

pub struct Turn {
    pen: Arc<Pen>,
    beating: JoinHandle<()>,
}

struct Pen {
    store: Store,
    id: u64,
    /// So that the beat and the work do not conflict with each other.
    writing: tokio::sync::Mutex<()>,
}

impl Turn {
    /// Waits until no other collector shows signs of life. `None` if the options say not to run.
    pub async fn take(store: &Store, options: &Options) -> Result<Option<Self>, CollectError> {
        let patience = options.grace.min(LONGEST_PATIENCE).max(options.pace.least_patience);
        let (id, mut watched) = (rand::random(), None::<(Collector, Instant)>);
        loop {
            let (mut state, version) = State::read(store).await?;
            let is_recent =
                |at: Timestamp, age: Duration| at.checked_add(age).is_ok_and(|it| it > Timestamp::now());
            if state.finished_at.zip(options.unless_within).is_some_and(|(at, age)| is_recent(at, age)) {
                return Ok(None);
            }
            if let Some(other) = &state.collector {
                if watched.is_none() {
                    options.report(Stage::AwaitingCollector(other.place.clone()));
                }
                watched.take_if(|(seen, _)| seen != other);
                if watched.get_or_insert((other.clone(), Instant::now())).1.elapsed() < patience {
                    tokio::time::sleep(options.pace.busy_poll).await;
                    continue;
                }
            }
            // Listed before the turn is ours, so that none of them can be a later collector's.
            let old_lists: Vec<_> = store.list(keys::GC_LISTS).try_collect().await?;
            state.abandon_verdict();
            state.collector = Some(Collector { id, place: super::this_process(), beat: 0 });
            if !state.write(store, version.as_ref()).await? {
                continue;
            }
            let pen = Arc::new(Pen { store: store.clone(), id, writing: Default::default() });
            let beating = tokio::spawn(pen.clone().beat(options.pace.busy_poll));
            let turn = Self { pen, beating };
            let outdating = stream::iter(state.moving).map(|layer| outdate_locator(store, layer));
            outdating.buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
            for list in old_lists {
                store.delete(&list.key).await?;
            }
            turn.change(|state| state.moving.clear()).await?;
            return Ok(Some(turn));
        }
    }

    /// Applies a change to the state, and returns the result. `change` may be called more than once.
    pub async fn change(&self, change: impl Fn(&mut State)) -> Result<State, CollectError> {
        self.pen.change(change).await
    }

    /// Gives the turn up.
    pub async fn end(self, finished: bool) -> Result<(), CollectError> {
        let end = |state: &mut State| {
            state.abandon_verdict();
            state.collector = None;
            state.finished_at = finished.then(Timestamp::now).or(state.finished_at);
        };
        self.change(end).await.map(drop)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.beating.abort();
    }
}

impl Pen {
    async fn change(&self, change: impl Fn(&mut State)) -> Result<State, CollectError> {
        let _writing = self.writing.lock().await;
        loop {
            let (mut state, version) = State::read(&self.store).await?;
            if state.collector.as_ref().is_none_or(|collector| collector.id != self.id) {
                return Err(CollectError::Displaced);
            }
            change(&mut state);
            if state.write(&self.store, version.as_ref()).await? {
                return Ok(state);
            }
        }
    }

    async fn beat(self: Arc<Self>, interval: Duration) {
        let beat = |state: &mut State| state.collector.iter_mut().for_each(|collector| collector.beat += 1);
        loop {
            tokio::time::sleep(interval).await;
            if let Err(CollectError::Displaced) = self.change(beat).await {
                return;
            }
        }
    }
}

/// Writes a locator again as it is, so that a replacement which an earlier collector prepared is refused.
async fn outdate_locator(store: &Store, layer: LayerId) -> Result<()> {
    let key = keys::locator(layer);
    if let Some(Versioned { value, version }) =
        store.get_versioned(&key, |it| locator::decode(layer, it)).await?
    {
        // If this conflicts, the locator has changed, which does as well.
        store.swap(&key, Some(&version), locator::encode(layer, &value?)).await?;
    }
    Ok(())
}
