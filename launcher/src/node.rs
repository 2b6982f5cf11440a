//! What all sandboxes of this node share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::{Client, Fault, Subject};
use aenv_network::Uplink;
use aenv_registry_cache::{Catalogue, Holder, SnapshotId, describe};
use aenv_settings::{Containment, ServerSettings};
use aenv_vmm::{Shape, SlotPool, Vmm};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, OwnedRwLockReadGuard, RwLock, Semaphore, watch};

use crate::cluster::Ties;
use crate::error::{Error, Result};
use crate::host::GuestImage;
use crate::memory::Memory;
use crate::sandbox::Placement;
use crate::sandbox::deeds::Deeds;
use crate::sandbox::spares::Spares;

/// Restores that run at once, for each core. More would only make each miss its time limit.
const STARTS_PER_CORE: usize = 4;
/// For what only adds to a report. It is long enough for blockd to restart.
const BLOCKD_PATIENCE: Duration = Duration::from_secs(10);

/// While it is held, the node does not begin to shut down.
pub type Pass = OwnedRwLockReadGuard<bool>;

/// What this host runs VMs with.
pub struct Means {
    pub vmm: Arc<dyn Vmm>,
    pub slots: SlotPool,
    pub uplink: Option<Arc<Uplink>>,
    pub guest_image: GuestImage,
}

pub struct Node {
    pub catalogue: Catalogue,
    pub deeds: Deeds,
    /// It changes when the node is given up. Records of another are void.
    pub life: u64,
    /// `None` for a node on its own.
    pub cluster: Option<Ties>,
    pub blockd: Client,
    pub memory: Memory,
    pub vmm: Arc<dyn Vmm>,
    pub slots: SlotPool,
    pub uplink: Option<Arc<Uplink>>,
    pub spares: Spares,
    pub guest_image: GuestImage,
    pub blanks: Mutex<HashMap<Shape, Arc<OnceCell<SnapshotId>>>>,
    pub starts: Semaphore,
    /// Each start has a clone, also while it waits its turn.
    pub under_way: Arc<()>,
    /// Apart, so that a parked sandbox never queues behind starts that are waiting for memory.
    pub wakes: Semaphore,
    pub start_limit: Duration,
    pub containment: Containment,
    /// Whether VMs may start. Each holds it while it does.
    door: Arc<RwLock<bool>>,
    faults: watch::Receiver<Vec<Fault>>,
}

impl Node {
    pub fn new(
        catalogue: Catalogue,
        me: Holder,
        (blockd, life): (Client, u64),
        cluster: Option<Ties>,
        Means { vmm, slots, uplink, guest_image }: Means,
        settings: &ServerSettings,
    ) -> Self {
        let (report, faults) = watch::channel(Vec::new());
        tokio::spawn(watch_faults(blockd.clone(), report));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let starts = Semaphore::new(cores * STARTS_PER_CORE);
        Self {
            deeds: Deeds::new(catalogue.clone(), me, cluster.is_some()),
            life,
            cluster,
            under_way: Arc::default(),
            memory: Memory::new(settings.memory_limit),
            catalogue,
            blockd,
            vmm,
            slots,
            uplink,
            guest_image,
            spares: Spares::for_cores(cores),
            blanks: Mutex::default(),
            starts,
            wakes: Semaphore::new(cores * STARTS_PER_CORE),
            start_limit: settings.start_limit,
            containment: settings.containment,
            door: Arc::new(true.into()),
            faults,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.cluster.as_ref().is_some_and(|ties| *ties.is_draining.borrow())
    }

    pub fn refuse_if_draining(&self) -> Result<()> {
        if self.is_draining() { Err(Error::Draining) } else { Ok(()) }
    }

    /// How many VMs are starting, or waiting to.
    pub fn starting(&self) -> u32 {
        Arc::strong_count(&self.under_way) as u32 - 1
    }

    /// Waits until this node has been given up, and blockd has started anew.
    pub async fn given_up(&self) {
        while self.blockd.await_life(self.life).await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn pass_door(&self) -> Result<Pass> {
        Some(self.door.clone().read_owned().await).filter(|is_open| **is_open).ok_or(Error::ShuttingDown)
    }

    pub fn is_door_open(&self) -> bool {
        self.door.try_read().is_ok_and(|is_open| *is_open)
    }

    /// Waits for the VMs that are starting, and lets no other.
    pub async fn close_door(&self) {
        *self.door.write().await = false;
    }

    /// How long a VM has waited for storage.
    pub async fn stalled_ms(&self, Placement { owner, process, .. }: &Placement) -> u64 {
        let asked =
            tokio::time::timeout(BLOCKD_PATIENCE, self.blockd.stalled(owner, Some(process.pid))).await;
        asked.ok().and_then(Result::ok).map_or(0, |stalled| stalled.as_millis() as u64)
    }

    /// Asks blockd, since the latest report may be behind.
    pub async fn fault_now(&self, Placement { owner, process, .. }: &Placement) -> Option<String> {
        // The answer comes as soon as the faults are other than these, and no owner has an empty name.
        let never = vec![Fault { subject: Subject::Owner(String::new()), cause: String::new() }];
        let faults =
            tokio::time::timeout(BLOCKD_PATIENCE, self.blockd.await_faults(never)).await.ok()?.ok()?;
        let own = [Subject::Owner(owner.clone()), Subject::Process(process.pid)];
        faults.into_iter().find(|fault| own.contains(&fault.subject)).map(|fault| fault.cause)
    }

    /// Gives up a capture. If blockd cannot be told, the next server does that.
    pub async fn release(&self, id: SnapshotId) {
        if let Err(error) = self.blockd.release(id).await {
            tracing::warn!(%id, error = describe(&error), "a snapshot that nothing needs stays");
        }
    }

    /// What an owner's devices are waiting for, if storage is failing them.
    pub async fn stall_of(&self, owner: &str) -> Option<String> {
        self.blockd.status().await.ok()?.attachments.into_iter().find(|it| it.owner == owner)?.stall
    }

    /// Waits until blockd reports a storage fault of this subject, and returns its cause.
    pub async fn fault_of(&self, subject: Subject) -> String {
        let mut faults = self.faults.clone();
        loop {
            let found = faults.borrow_and_update().iter().find(|fault| fault.subject == subject).cloned();
            match found {
                Some(fault) => return fault.cause,
                None if faults.changed().await.is_err() => std::future::pending().await,
                None => {}
            }
        }
    }
}

/// Since this always has a request open, it is also what restarts blockd the moment that it dies.
async fn watch_faults(blockd: Client, report: watch::Sender<Vec<Fault>>) {
    loop {
        let known = report.borrow().clone();
        match blockd.await_faults(known).await {
            Ok(faults) => drop(report.send_replace(faults)),
            Err(error) => {
                tracing::error!(error = describe(&error), "aenv-blockd is away; guests' disks are stalled");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
