//! Memory files that stay while nobody uses them, so that the next start finds their pages in the host's cache.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_registry_cache::SnapshotId;
use lru::LruCache;
use parking_lot::Mutex;

use crate::attachment::MemoryFile;

/// Of each kind.
const MOST: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// From its latest start. It is short, since a file keeps a deleted template's layers from being collected.
const TEMPLATE_STAY: Duration = Duration::from_secs(60);

pub struct Lingering {
    blanks: Mutex<LruCache<SnapshotId, Arc<MemoryFile>>>,
    templates: Mutex<LruCache<SnapshotId, (Arc<MemoryFile>, Instant)>>,
}

impl Default for Lingering {
    fn default() -> Self {
        Self { blanks: LruCache::new(MOST).into(), templates: LruCache::new(MOST).into() }
    }
}

impl Lingering {
    pub fn keep_blank(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.blanks.lock().put(id, file);
    }

    pub fn keep_template(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.templates.lock().put(id, (file, Instant::now()));
    }

    pub fn has(&self, id: SnapshotId) -> bool {
        self.blanks.lock().contains(&id) || self.templates.lock().contains(&id)
    }

    /// Lets go of the deltas that have been stored.
    pub fn rebase(&self) {
        self.blanks.lock().iter().for_each(|(_, file)| file.device.volume.rebase());
        self.templates.lock().iter().for_each(|(_, (file, _))| file.device.volume.rebase());
    }

    /// Returns the files whose time is up.
    pub fn expire(&self) -> Vec<Arc<MemoryFile>> {
        let (mut templates, mut expired) = (self.templates.lock(), Vec::new());
        while templates.peek_lru().is_some_and(|(_, (_, since))| since.elapsed() > TEMPLATE_STAY) {
            expired.extend(templates.pop_lru().map(|(_, (file, _))| file));
        }
        expired
    }

    pub fn clear(&self) {
        self.blanks.lock().clear();
        self.templates.lock().clear();
    }
}
