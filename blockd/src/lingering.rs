//! Memory files that stay while nobody uses them, so that the next start finds their pages in the host's cache.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_registry_cache::SnapshotId;
use lru::LruCache;
use parking_lot::Mutex;

use crate::attachment::MemoryFile;

/// Of blanks, and of templates.
const MOST: NonZeroUsize = NonZeroUsize::new(8).unwrap();
const MOST_PAUSED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// From its latest start.
const TEMPLATE_STAY: Duration = Duration::from_secs(60);
/// About as long as a model thinks. The pages are clean, so the host can have them back at any time.
const PAUSED_STAY: Duration = Duration::from_secs(30);

pub struct Lingering {
    blanks: Files,
    templates: Files,
    paused: Files,
}

struct Files {
    stay: Duration,
    /// With the time of each one's coming.
    kept: Mutex<LruCache<SnapshotId, (Arc<MemoryFile>, Instant)>>,
}

impl Files {
    fn new(most: NonZeroUsize, stay: Duration) -> Self {
        Self { stay, kept: LruCache::sparse(most).into() }
    }

    fn keep(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.kept.lock().put(id, (file, Instant::now()));
    }
}

impl Default for Lingering {
    fn default() -> Self {
        Self {
            blanks: Files::new(MOST, Duration::MAX),
            templates: Files::new(MOST, TEMPLATE_STAY),
            paused: Files::new(MOST_PAUSED, PAUSED_STAY),
        }
    }
}

impl Lingering {
    pub fn keep_blank(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.blanks.keep(id, file);
    }

    pub fn keep_template(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.templates.keep(id, file);
    }

    pub fn keep_paused(&self, id: SnapshotId, file: Arc<MemoryFile>) {
        self.paused.keep(id, file);
    }

    pub fn forget_paused(&self, id: SnapshotId) {
        self.paused.kept.lock().pop(&id);
    }

    pub fn has_paused(&self, id: SnapshotId) -> bool {
        self.paused.kept.lock().contains(&id)
    }

    pub fn has(&self, id: SnapshotId) -> bool {
        self.all().any(|files| files.kept.lock().contains(&id))
    }

    /// Lets go of the deltas that have been stored.
    pub fn rebase(&self) {
        for files in self.all() {
            files.kept.lock().iter().for_each(|(_, (file, _))| file.device.volume.rebase());
        }
    }

    /// Returns the files whose time is up.
    pub fn expire(&self) -> Vec<Arc<MemoryFile>> {
        let mut expired = Vec::new();
        for Files { stay, kept } in self.all() {
            let mut kept = kept.lock();
            while kept.peek_lru().is_some_and(|(_, (_, since))| since.elapsed() > *stay) {
                expired.extend(kept.pop_lru().map(|(_, (file, _))| file));
            }
        }
        expired
    }

    /// A file would keep a deleted snapshot's layers from being collected. Blanks are not deleted.
    pub fn give_way_to_collector(&self) {
        self.templates.kept.lock().clear();
        self.paused.kept.lock().clear();
    }

    pub fn clear(&self) {
        self.all().for_each(|files| files.kept.lock().clear());
    }

    fn all(&self) -> impl Iterator<Item = &Files> {
        [&self.blanks, &self.templates, &self.paused].into_iter()
    }
}
