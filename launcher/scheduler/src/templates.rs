//! What a template's start needs, as the store says.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::{layer_number, rank};
use aenv_registry_cache::{Catalogue, LayerId, Snapshot};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Needs;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();
/// A name may be given to another snapshot. That costs only a worse choice, or one that the node refuses.
const KEEP_FOUND: Duration = Duration::from_secs(300);
const KEEP_UNKNOWN: Duration = Duration::from_secs(2);
/// A start is not held up for longer by a store that is slow.
const PATIENCE: Duration = Duration::from_secs(1);

type Lookup = Arc<OnceCell<Option<Arc<Needs>>>>;

pub struct Templates {
    catalogue: Catalogue,
    known: Mutex<LruCache<String, (Instant, Lookup)>>,
}

impl Templates {
    pub fn new(catalogue: Catalogue) -> Self {
        Self { catalogue, known: Mutex::new(LruCache::sparse(REMEMBERED)) }
    }

    /// `None` if the store does not have it, or does not say.
    pub async fn needs(&self, template: &str, is_fresh: bool) -> Option<Arc<Needs>> {
        let lookup = {
            let mut known = self.known.lock();
            let is_good = |(at, lookup): &&(Instant, Lookup)| {
                !is_fresh
                    && at.elapsed() < if let Some(None) = lookup.get() { KEEP_UNKNOWN } else { KEEP_FOUND }
            };
            match known.get(template).filter(is_good) {
                Some((_, lookup)) => lookup.clone(),
                None => {
                    let lookup = Lookup::default();
                    known.put(template.into(), (Instant::now(), lookup.clone()));
                    lookup
                }
            }
        };
        let look_up = async || {
            let found = tokio::time::timeout(PATIENCE, self.catalogue.resolve(template)).await;
            Some(Arc::new(needs_of(&found.ok()?.ok()?)))
        };
        lookup.get_or_init(look_up).await.clone()
    }
}

/// Stands in for what is not in the store, so that starts of one image go to the node that is importing it.
pub fn stand_in(template: &str) -> Needs {
    Needs {
        disk_layers: vec![layer_number(LayerId(rank(b"template", template.as_bytes())))],
        ..Needs::default()
    }
}

fn needs_of(Snapshot { disks, memory, .. }: &Snapshot) -> Needs {
    Needs {
        disk_layers: disks.iter().flat_map(|disk| &disk.layers).copied().map(layer_number).collect(),
        memory_layers: memory.iter().flat_map(|memory| &memory.layers).copied().map(layer_number).collect(),
        machine: memory
            .as_ref()
            .map(|memory| (memory.machine["vmm"].to_string(), (memory.size >> 20) as u32)),
    }
}
