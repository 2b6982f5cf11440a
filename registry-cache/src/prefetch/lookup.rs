//! Finding a layer's startup record, with as few requests as many starts at once can share.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::record::{Record, record_key};
use crate::fetch::{Copied, Fetcher};
use crate::format::FormatError;
use crate::store::keys;
use crate::{Error, Layer, LayerId, Registry, Result, Store};

/// For so long the store's answer stands, also if that was "none".
const ANSWER_LIFE: Duration = Duration::from_secs(60);
const REMEMBERED_ANSWERS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

/// What one start at a time should do to a layer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    Open,
    Ask,
}

type Turn = tokio::sync::Mutex<()>;

/// What a node's starts share.
pub struct Startups {
    /// For writing. It counts apart, so that what a snapshot stores can be told from what a start does.
    pub(super) store: Store,
    asked: Mutex<LruCache<LayerId, Instant>>,
    turns: Mutex<HashMap<(LayerId, Step), Weak<Turn>>>,
    /// The top layers of the starts that are being recorded.
    pub(super) recording: Mutex<HashSet<LayerId>>,
    /// One at a time, since a copy is built in memory.
    pub(super) writing: Semaphore,
}

impl Startups {
    pub fn new(store: &Store) -> Self {
        Self {
            store: Store::over(store.objects(), store.url()),
            asked: Mutex::new(LruCache::sparse(REMEMBERED_ANSWERS)),
            turns: Mutex::default(),
            recording: Mutex::default(),
            writing: Semaphore::new(1),
        }
    }

    pub fn forget(&self) {
        self.asked.lock().clear();
    }

    pub(super) async fn turn(&self, layer: LayerId, step: Step) -> OwnedMutexGuard<()> {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(&(layer, step)).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert((layer, step), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

impl Registry {
    /// What has been written as startup records and copies. The store's own counts leave it out.
    pub fn startup_bytes_stored(&self) -> u64 {
        self.shared.fetcher.startups.store.stats().bytes_stored
    }
}

impl Fetcher {
    pub async fn startup_copy(&self, layer: &Arc<Layer>) -> Option<Copied> {
        self.recent_startup(layer.id()).await?.copy(layer)
    }

    /// The cache's copy of the record, which may be old.
    pub(super) fn cached_startup(&self, layer: LayerId) -> Option<Record> {
        Some(Record::decode(layer, &self.cache()?.get_record(&record_key(layer))?).ok()?.0)
    }

    /// The record as the store had it lately, or as the cache has it if the store does not answer.
    pub(super) async fn recent_startup(&self, layer: LayerId) -> Option<Record> {
        let _turn = self.startups.turn(layer, Step::Ask).await;
        let asked = self.startups.asked.lock().get(&layer).copied();
        if asked.is_none_or(|at| at.elapsed() > ANSWER_LIFE)
            && let Ok(record) = self.load_startup(layer).await
        {
            return record;
        }
        self.cached_startup(layer)
    }

    /// Asks the store, and caches the record and the objects that it brings along. A damaged one is none.
    pub(super) async fn load_startup(&self, layer: LayerId) -> Result<Option<Record>> {
        let key = record_key(layer);
        let answer = self.get_hedged(&key, None).await;
        self.startups.asked.lock().put(layer, Instant::now());
        let bytes = match answer {
            Err(Error::Missing { .. }) => return Ok(None),
            answer => answer?,
        };
        let (record, objects) = match Record::decode(layer, &bytes) {
            Err(FormatError::Damaged(_)) => return Ok(None),
            decoded => decoded.map_err(|source| Error::Format { key: key.clone(), source })?,
        };
        if let Some(cache) = self.cache() {
            // They are checked when the layer is opened, like anything from the cache.
            let objects = [keys::layer(layer), keys::locator(layer)].into_iter().zip(objects);
            objects
                .filter(|(key, _)| !cache.has_record(key))
                .for_each(|(key, it)| cache.put_record(&key, it));
        }
        self.cache_startup(&record);
        Ok(Some(record))
    }

    pub(super) fn cache_startup(&self, record: &Record) {
        let (key, bytes) = (record_key(record.layer), record.encode(&[]));
        if let Some(cache) = self.cache().filter(|cache| cache.peek_record(&key).as_ref() != Some(&bytes)) {
            cache.put_record(&key, &bytes);
        }
    }
}
