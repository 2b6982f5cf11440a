//! Deltas, the changes that exist only on this node, and the folder that holds them.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{
    AtomicBool, AtomicU64, AtomicUsize,
    Ordering::{AcqRel, Acquire, Release},
};
use std::sync::{Arc, OnceLock};

use aenv_overlaybd::{BlockState, WritableLayer};
use aenv_registry_cache::{Reserve, Stack};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeltaId(pub u64);

pub struct Delta {
    pub(crate) id: DeltaId,
    pub(crate) layer: WritableLayer,
    reserve: Arc<Reserve>,
    /// Writes that have begun and not ended. A seal waits for them.
    pub(crate) writers: AtomicUsize,
    pub(crate) is_clean: AtomicBool,
    is_claimed: AtomicBool,
    /// What the store grew by for it.
    pub(crate) added_bytes: AtomicU64,
    /// Once it is stored: a stack that reads the same as this delta with everything under it.
    pub(crate) stored: OnceCell<Arc<Stack>>,
    /// What it was stored on. Records that name this delta name those layers too, though a merge may not.
    pub(crate) below: OnceLock<Arc<Stack>>,
}

impl Delta {
    pub fn id(&self) -> DeltaId {
        self.id
    }

    /// Says that it was sealed while its filesystem was clean. Storing it then turns the blocks that are free
    /// into zeros, as `fstrim` would have at that moment.
    pub fn mark_clean(&self) {
        self.is_clean.store(true, Release);
    }

    /// True for the first caller only, so that its bytes are counted to one snapshot.
    pub fn claim(&self) -> bool {
        !self.is_claimed.swap(true, AcqRel)
    }

    /// What the store grew by for it, whoever stored it.
    pub fn added_bytes(&self) -> u64 {
        self.added_bytes.load(Acquire)
    }

    /// The disk space of its data, unless that is in the store.
    pub fn unstored_bytes(&self) -> u64 {
        let file = (!self.is_stored() && !self.layer.is_empty()).then(|| self.layer.data_file().metadata());
        file.and_then(Result::ok).map_or(0, |file| file.blocks() * 512)
    }

    pub fn is_stored(&self) -> bool {
        self.stored.initialized()
    }

    /// Whether the disk has room for a write of these blocks. An overwrite needs none.
    pub(crate) fn admit(&self, blocks: Range<u64>) -> Result<()> {
        self.reserve.admit(blocks.end - blocks.start).or_else(|error| {
            let is_overwrite = self.layer.runs(blocks).iter().all(|run| run.value == BlockState::Data);
            if is_overwrite { Ok(()) } else { Err(Error::DiskFull(error)) }
        })
    }
}

/// The folder of deltas.
///
/// Files are removed only by [`Self::collect`], never by a drop, so neither an error nor an exit loses any.
pub struct Scratch {
    folder: PathBuf,
    reserve: Arc<Reserve>,
    open: Mutex<HashMap<DeltaId, Arc<Delta>>>,
}

impl Scratch {
    pub fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        Ok(Self { folder: folder.into(), reserve: Reserve::new(folder).into(), open: Mutex::default() })
    }

    pub fn create(&self, size: u64) -> Result<Arc<Delta>> {
        let id = DeltaId(rand::random());
        let layer = WritableLayer::create(&self.stem(id), size)?;
        Ok(self.hold(&mut self.open.lock(), id, layer))
    }

    /// Every caller gets the same value for one ID.
    pub fn open(&self, id: DeltaId) -> Result<Arc<Delta>> {
        let mut open = self.open.lock();
        match open.get(&id) {
            Some(delta) => Ok(delta.clone()),
            None => Ok(self.hold(&mut open, id, WritableLayer::open(&self.stem(id))?)),
        }
    }

    /// Removes the deltas that nothing holds any more.
    pub fn collect(&self) -> Result<()> {
        let unused: Vec<_> = self.open.lock().extract_if(|_, delta| Arc::strong_count(delta) == 1).collect();
        Ok(unused.iter().try_for_each(|(_, delta)| delta.layer.unlink())?)
    }

    /// Removes the files that were not opened: call it after recovery, before anything is created.
    pub fn remove_unopened(&self) -> Result<()> {
        let stems: HashSet<_> = self.open.lock().keys().map(|&id| self.stem(id)).collect();
        for entry in fs::read_dir(&self.folder).map_err(Error::io(&self.folder))? {
            let path = entry.map_err(Error::io(&self.folder))?.path();
            if !stems.contains(&path.with_extension("")) {
                fs::remove_file(&path).map_err(Error::io(&path))?;
            }
        }
        Ok(())
    }

    /// Waits until the deltas, and their names, are on the host's disk.
    pub fn sync<'a>(&self, deltas: impl IntoIterator<Item = &'a Arc<Delta>>) -> Result<()> {
        deltas.into_iter().try_for_each(|delta| delta.layer.sync())?;
        File::open(&self.folder).and_then(|folder| folder.sync_all()).map_err(Error::io(&self.folder))
    }

    /// Ends a round; see [`Warmth::cool`](aenv_overlaybd::Warmth::cool). It blocks.
    pub fn cool(&self) {
        let deltas: Vec<_> = self.open.lock().values().cloned().collect();
        deltas.iter().for_each(|delta| delta.layer.cool());
    }

    /// The disk space of the data that is not in the store.
    pub fn unstored_bytes(&self) -> u64 {
        let deltas: Vec<_> = self.open.lock().values().cloned().collect();
        deltas.iter().map(|delta| delta.unstored_bytes()).sum()
    }

    fn hold(&self, open: &mut HashMap<DeltaId, Arc<Delta>>, id: DeltaId, layer: WritableLayer) -> Arc<Delta> {
        let delta = Arc::new(Delta {
            id,
            layer,
            reserve: self.reserve.clone(),
            writers: 0.into(),
            is_clean: false.into(),
            is_claimed: false.into(),
            added_bytes: 0.into(),
            stored: OnceCell::new(),
            below: OnceLock::new(),
        });
        open.insert(id, delta.clone());
        delta
    }

    fn stem(&self, id: DeltaId) -> PathBuf {
        self.folder.join(format!("{:016x}", id.0))
    }
}
