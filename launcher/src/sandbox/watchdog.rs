//! Ending a VM by its process, whatever step its sandbox is in, and noticing a VMM that has hung.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_vmm::Vm;
use tokio::time::timeout;

use super::outcome::EndReason;
use crate::node::Node;

/// For a VMM that has been silent, in case it was the server or the whole host that stood still.
const LAST_CHANCE: Duration = Duration::from_secs(5);

pub struct Watched {
    pub vm: Arc<dyn Vm>,
    verdict: OnceLock<EndReason>,
}

impl Watched {
    pub fn new(vm: Arc<dyn Vm>) -> Arc<Self> {
        Arc::new(Self { vm, verdict: OnceLock::new() })
    }

    pub fn condemn(&self, reason: EndReason) {
        _ = self.verdict.set(reason);
        self.vm.kill();
    }

    pub fn verdict(&self) -> Option<EndReason> {
        self.verdict.get().cloned()
    }

    pub async fn answers(&self, patience: Duration) -> bool {
        matches!(timeout(patience, self.vm.ping()).await, Ok(Ok(())))
    }

    /// For a client that looks, or ends the sandbox, before the watchdog has made up its mind.
    pub async fn is_unresponsive(&self) -> bool {
        !self.answers(LAST_CHANCE).await
    }

    /// A VMM may be silent because it waits for storage, and that has a limit and a reason of its own.
    pub async fn watch(self: Arc<Self>, node: Arc<Node>, owner: String) {
        let (limit, pid) = (node.containment.hang_limit, self.vm.handle().pid);
        let storage =
            async || Some((node.blockd.stalled(&owner, Some(pid)).await.ok()?, node.stall_of(&owner).await));
        // This tells blockd whose page faults are this owner's.
        _ = node.blockd.stalled(&owner, Some(pid)).await;
        loop {
            // At random, so that VMs which started together are not asked together.
            tokio::time::sleep(limit.mul_f64(rand::random_range(0.25..0.5))).await;
            if self.answers(LAST_CHANCE.min(limit)).await {
                continue;
            }
            let (before, deadline) = (storage().await, tokio::time::Instant::now() + limit);
            if self.answers(limit).await {
                continue;
            }
            // An error comes at once, and is no proof yet.
            tokio::time::sleep_until(deadline).await;
            let is_storage_well = matches!(before, Some((_, None))) && storage().await == before;
            if is_storage_well && !self.answers(LAST_CHANCE).await {
                let how = format!("the VMM gave no answer for {} seconds, and was ended", limit.as_secs());
                return self.condemn(EndReason::VmmCrash(how));
            }
        }
    }
}
