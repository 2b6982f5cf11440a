//! Starting: taking back the sandboxes that an earlier server left.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use aenv_blockd_client::OnFault;

use super::checkpoints::Checkpoints;
use super::lifecycle::Lifecycle;
use super::moves::void_reason;
use super::outcome::{EndReason, OUTCOME, Outcome};
use super::record::{Placement, Publication, Record, SANDBOX};
use super::{ENDED, Sandboxes};
use crate::ledger::Ledger;
use crate::node::Node;
use crate::records;

impl Sandboxes {
    /// Adopts the sandboxes that have a record, and ends the VMs, devices and captures that have none.
    pub async fn open(node: Arc<Node>, folder: &Path) -> anyhow::Result<Arc<Self>> {
        let (records, status) = (folder.join("sandboxes"), node.blockd.status().await?);
        let outcomes = Ledger::open(folder.join("outcomes"), OUTCOME, node.containment.keep_outcomes)?;
        let mut damaged = Vec::new();
        let found: Vec<Record> = records::read_all(&records, SANDBOX, |id| damaged.push(id.to_owned()))?;
        for id in damaged.iter().filter(|id| outcomes.get(id).is_none()) {
            crate::metrics::count_end(&EndReason::Lost);
            outcomes.put(id, Outcome::without_record(id));
        }
        let guests = status.attachments.into_iter().filter(|it| it.on_fault == OnFault::Hold);
        let mut strays: HashSet<_> = guests.map(|it| it.owner).collect();
        for Placement { owner, vmm, .. } in found.iter().filter_map(|record| record.state.placement()) {
            let (theirs, ours) = (vmm.kind, node.vmm.identity().kind);
            // One VMM's driver cannot speak to the other's VMs, and must not end them for that.
            anyhow::ensure!(
                theirs == ours || !strays.contains(owner),
                "sandboxes are running on {theirs}, and this server would use {ours}; choose that with --vmm, \
                 or end them with `aenv-server reset`"
            );
        }
        let all = Arc::new(Self {
            checkpoints: Checkpoints::open(node.clone(), folder.join("snapshots"))?,
            node,
            records,
            live: Default::default(),
            outcomes,
            adopting: Default::default(),
        });

        let wanted: HashSet<_> = found.iter().filter_map(|record| record.snapshot).collect();
        for id in status.kept_snapshots {
            if !wanted.contains(&id) && !all.checkpoints.is_pending(id) {
                all.node.release(id).await;
            }
        }
        for entry in std::fs::read_dir(&all.records)? {
            if let Some((id, ENDED)) = entry?.file_name().to_str().and_then(|name| name.split_once('.')) {
                tokio::spawn(all.clone().give_up_deed(id.into()));
            }
        }
        for mut record in found {
            if all.outcomes.get(&record.id).is_some_and(|it| it.is_final()) {
                // Its end was under way, so its deed had been claimed.
                if record.publication.is_on_offer() {
                    record.publication = Publication::Held;
                }
                all.bury(&record).await;
                continue;
            }
            let may_have_run = std::mem::take(&mut record.may_have_run);
            let is_lost = match record.state.placement() {
                Some(placement) => !strays.remove(&placement.owner),
                None => may_have_run && record.boot != all.node.deeds.boot(),
            };
            let void = void_reason(&record).filter(|_| record.life != all.node.life);
            if let Some(reason) = void.or(is_lost.then_some(EndReason::Lost)) {
                strays.extend(record.state.placement().map(|it| it.owner.clone()));
                all.conclude(&record, Outcome::new(&record, reason));
                all.bury(&record).await;
                if record.publication == Publication::Offering && record.life != all.node.life {
                    tokio::spawn(all.clone().settle_void_offer(record));
                }
                continue;
            }
            if may_have_run {
                // No client reached that run, or the record would say so.
                _ = all.save(&mut record);
            }
            Lifecycle::adopt(&all, record).await;
        }
        // Together, since a VMM that is waiting on a device cannot end before the device does.
        let detach = futures::future::try_join_all(strays.iter().map(|owner| all.node.blockd.detach(owner)));
        let (released, detached) = tokio::join!(all.node.slots.release_unadopted(), detach);
        released?;
        detached?;
        Ok(all)
    }
}
