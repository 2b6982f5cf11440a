//! What all sandboxes of this node share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::{Client, Fault, Subject};
use aenv_registry_cache::{Catalogue, SnapshotId, describe};
use aenv_vmm::{Shape, SlotPool, Vmm};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore, watch};

use crate::host::GuestImage;

/// Restores that run at once, for each core. More would only make each miss its time limit.
const STARTS_PER_CORE: usize = 4;

pub struct Node {
    pub catalogue: Catalogue,
    pub blockd: Client,
    pub vmm: Arc<dyn Vmm>,
    pub slots: SlotPool,
    pub guest_image: GuestImage,
    pub blanks: Mutex<HashMap<Shape, Arc<OnceCell<SnapshotId>>>>,
    pub starts: Semaphore,
    pub start_limit: Duration,
    faults: watch::Receiver<Vec<Fault>>,
}

impl Node {
    pub fn new(
        catalogue: Catalogue,
        blockd: Client,
        vmm: Arc<dyn Vmm>,
        slots: SlotPool,
        guest_image: GuestImage,
        start_limit: Duration,
    ) -> Self {
        let (report, faults) = watch::channel(Vec::new());
        tokio::spawn(watch_faults(blockd.clone(), report));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let starts = Semaphore::new(cores * STARTS_PER_CORE);
        Self {
            catalogue,
            blockd,
            vmm,
            slots,
            guest_image,
            blanks: Mutex::default(),
            starts,
            start_limit,
            faults,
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
