//! The template builder.
//!
//! Every step that touches the disk runs in a VM of its own, started from what the step before it left, and is
//! captured as a clean disk. So a step sees the same whether those before it ran or came from the cache. The
//! cache is the store's: a step's key covers its parent snapshot, its run configuration and its action.
//!
//! `builds` takes a build from its request to its end, `run` goes through its recipe, and `actions` does one step
//! in a guest, through `agent`. `templates` and `tags` show and change what is in the catalogue. VMs and imports
//! come from the launcher, as a [`Host`].

mod actions;
mod agent;
mod builds;
mod error;
mod host;
mod log;
mod run;
mod tags;
mod templates;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Instant;

use aenv_registry_cache::{BuildId, Catalogue, MemberId};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use builds::{Order, Request};
pub use error::{Error, Result};
pub use host::{Host, HostError, Login, Origin, Workshop};
pub use tags::Tagged;
pub use templates::Summary;

/// A build is mostly one busy process, or waits for a download.
const BUILDS_PER_CORE: usize = 2;
const REMEMBERED_FAILURES: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

pub struct Builder {
    host: Arc<dyn Host>,
    catalogue: Catalogue,
    node: MemberId,
    turns: Semaphore,
    /// The builds that this process has started and not yet recorded the end of.
    running: Mutex<HashMap<BuildId, Arc<builds::Running>>>,
    /// By step key. Held until the step is in the store, so that builds with a common start share the work.
    steps: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// By step key: when the tools could not be added, and why.
    toolless: Mutex<LruCache<String, (Instant, String)>>,
}

impl Builder {
    pub fn new(host: Arc<dyn Host>, catalogue: Catalogue, node: MemberId) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Arc::new(Self {
            host,
            catalogue,
            node,
            turns: Semaphore::new(cores * BUILDS_PER_CORE),
            running: Mutex::default(),
            steps: Mutex::default(),
            toolless: LruCache::new(REMEMBERED_FAILURES).into(),
        })
    }

    /// How many builds run or wait their turn.
    pub fn count_under_way(&self) -> usize {
        self.running.lock().len()
    }

    pub fn catalogue(&self) -> &Catalogue {
        &self.catalogue
    }
}
