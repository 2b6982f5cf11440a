//! Starting: taking back the sandboxes that an earlier server left.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use aenv_blockd_client::OnFault;
use lru::LruCache;

use super::checkpoints::Checkpoints;
use super::lifecycle::Lifecycle;
use super::record::{EndReason, Placement, Record, SANDBOX};
use super::{ENDED, REMEMBERED_ENDS, Sandboxes, records};
use crate::node::Node;

impl Sandboxes {
    /// Adopts the sandboxes that have a record, and ends the VMs, devices and captures that have none.
    pub async fn open(node: Arc<Node>, folder: &Path) -> anyhow::Result<Arc<Self>> {
        let (records, status) = (folder.join("sandboxes"), node.blockd.status().await?);
        let found: Vec<Record> = records::read_all(&records, SANDBOX)?;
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
            ended: LruCache::new(REMEMBERED_ENDS).into(),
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
        for record in found {
            match record.state.placement() {
                Some(placement) if !strays.remove(&placement.owner) => {
                    all.bury(&record, EndReason::Lost).await
                }
                _ => Lifecycle::adopt(&all, record).await,
            }
        }
        // Together, since a VMM that is waiting on a device cannot end before the device does.
        let detach = futures::future::try_join_all(strays.iter().map(|owner| all.node.blockd.detach(owner)));
        let (released, detached) = tokio::join!(all.node.slots.release_unadopted(), detach);
        released?;
        detached?;
        Ok(all)
    }
}
