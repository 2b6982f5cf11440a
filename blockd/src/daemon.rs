//! The daemon's state, and the requests that only look at it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_blockd_client::protocol::AttachmentStatus;
use aenv_blockd_client::{Fault, OnFault, Status, Subject};
use aenv_registry_cache::{MemberId, Registry, SnapshotId, describe};
use aenv_settings::{FrontEndChoice, Settings};
use aenv_snapshotter::Scratch;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use crate::attachment::{Attachment, MemoryFile};
use crate::capture::Captured;
use crate::device::FaultPolicy;
use crate::early_pages::EarlyPages;
use crate::error::{Error, Result, blocking};
use crate::folder::Folder;
use crate::fuse::Fuse;
use crate::lingering::Lingering;
use crate::membership::Kept;
use crate::sharing::Shared;
use crate::stalls::Micros;
use crate::ublk::{self, Ublk};
use crate::upload_lanes::UploadLanes;

const COLLECT_INTERVAL: Duration = Duration::from_secs(1);

/// How new disks are served. Those that exist keep their front end.
pub struct FrontEnd {
    pub ublk: bool,
    pub reason: String,
}

impl FrontEnd {
    pub fn choose(choice: FrontEndChoice) -> Result<Self> {
        let (ublk, reason) = match choice {
            FrontEndChoice::Fuse => (false, "the settings ask for it".into()),
            FrontEndChoice::Ublk => (true, ublk::probe().map_err(Error::NoUblk)?),
            FrontEndChoice::Auto => ublk::probe().map_or_else(|why| (false, why), |why| (true, why)),
        };
        Ok(Self { ublk, reason })
    }

    pub fn name(&self) -> &'static str {
        if self.ublk { "ublk" } else { "fuse" }
    }
}

pub struct Daemon {
    pub settings: Settings,
    pub folder: Folder,
    pub id: MemberId,
    pub life: u64,
    /// Records from another boot may have lost writes that were not synced.
    pub boot_id: String,
    pub registry: Registry,
    pub scratch: Scratch,
    pub front_end: FrontEnd,
    pub fuse: Arc<Fuse>,
    pub ublk: Arc<Ublk>,

    pub attachments: Mutex<HashMap<String, Arc<Attachment>>>,
    pub captures: Mutex<HashMap<SnapshotId, Arc<Captured>>>,
    pub memory_files: Mutex<HashMap<SnapshotId, Weak<MemoryFile>>>,
    pub lingering: Lingering,
    /// Of the snapshots that were last captured or started here.
    pub early_pages: Mutex<LruCache<SnapshotId, Arc<EarlyPages>>>,
    pub kept: Mutex<HashMap<SnapshotId, Kept>>,
    pub uploads: UploadLanes,
    pub faults: watch::Sender<()>,
    /// Told when a write finds the disk full.
    pub disk_full: Arc<Notify>,
    /// What to call snapshots among the cache's users.
    pub labels: Mutex<LruCache<SnapshotId, String>>,
    pub owner_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    pub shared: tokio::sync::Mutex<Option<Shared>>,
    pub ending: CancellationToken,
    /// When the daemon before this one was last known to serve.
    pub last_served: Micros,
}

impl Daemon {
    /// Makes one owner's requests take turns, without holding up any other's.
    pub async fn lock_owner(&self, owner: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.owner_locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(owner).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(owner.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    pub fn attachment(&self, owner: &str) -> Option<Arc<Attachment>> {
        self.attachments.lock().get(owner).cloned()
    }

    pub fn all_attachments(&self) -> Vec<Arc<Attachment>> {
        self.attachments.lock().values().cloned().collect()
    }

    pub fn fault_policy(&self, on_fault: OnFault) -> FaultPolicy {
        FaultPolicy {
            on_fault,
            stall_limit: self.settings.stall_limit,
            faults: self.faults.clone(),
            disk_full: self.disk_full.clone(),
            last_served: self.last_served,
        }
    }

    /// Keeps freeing the deltas that no record names any more. It polls, because the last to hold one may be
    /// any request that was still in flight.
    pub async fn collect_deltas(self: Arc<Self>) {
        loop {
            let daemon = self.clone();
            if let Err(error) = blocking(move || Ok(daemon.scratch.collect()?)).await {
                tracing::warn!(error = describe(&error), "a delta stays on disk until the next start");
            }
            tokio::time::sleep(COLLECT_INTERVAL).await;
        }
    }

    pub async fn await_faults(&self, known: &[Fault]) -> Vec<Fault> {
        let mut changes = self.faults.subscribe();
        loop {
            let mut faults = BTreeSet::new();
            for attachment in self.all_attachments() {
                let subject = Subject::Owner(attachment.owner.clone());
                faults.extend(attachment.fault().map(|cause| Fault { subject, cause: cause.into() }));
                faults.extend(attachment.memory.iter().flat_map(|memory| memory.file.device.overdue()));
            }
            if !faults.iter().eq(known) || changes.changed().await.is_err() {
                return faults.into_iter().collect();
            }
        }
    }

    pub fn status(&self) -> Status {
        let describe = |attachment: Arc<Attachment>| AttachmentStatus {
            owner: attachment.owner.clone(),
            on_fault: attachment.on_fault,
            stall: attachment.devices().find_map(|device| device.stall()),
            disks: attachment.disk_paths(&self.fuse),
            writable: attachment.disks.iter().any(|disk| disk.device.volume.is_writable()),
        };
        let pending_snapshots = self.captures.lock().keys().copied().collect();
        let kept_snapshots =
            self.kept.lock().iter().filter(|(_, it)| it.is_guests).map(|(id, _)| *id).collect();
        Status {
            pid: std::process::id(),
            node: self.id,
            life: self.life,
            kept_snapshots,
            front_end: self.front_end.name().into(),
            front_end_reason: self.front_end.reason.clone(),
            store_url: self.settings.store.clone(),
            store: self.registry.store().stats(),
            startup_bytes_stored: self.registry.startup_bytes_stored(),
            peers: self.registry.peer_stats(),
            cache: self.cache_stats(),
            not_durable_bytes: self.scratch.unstored_bytes(),
            pending_snapshots,
            attachments: self.all_attachments().into_iter().map(describe).collect(),
        }
    }
}
