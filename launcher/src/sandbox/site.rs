//! A VM's slot and devices, which are taken together and given back together.

use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::{Attach, Attached, MemorySource, OnFault};
use aenv_network::Link;
use aenv_registry_cache::describe;
use aenv_vmm::Slot;

use super::origin::Origin;
use crate::error::Result;
use crate::node::Node;

/// A killed VMM that takes longer than this to end is waiting for storage.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// A slot and devices, with no VM yet.
pub struct Site {
    pub owner: String,
    pub slot: Slot,
    /// A spare slot comes with one.
    pub link: Option<Link>,
    pub devices: Attached,
}

impl Site {
    pub async fn prepare(
        node: &Arc<Node>,
        name: &str,
        origin: Option<&Origin>,
        memory: MemorySource,
    ) -> Result<Self> {
        let owner = format!("{name}-{:08x}", rand::random::<u32>());
        let attach = Attach {
            owner: owner.clone(),
            disks: origin.map(|origin| origin.disks),
            more_disks: origin.map(|origin| origin.added.clone()).unwrap_or_default(),
            writable: true,
            memory: Some(memory),
            is_template: origin.is_some_and(|origin| origin.is_template),
            on_fault: OnFault::Hold,
        };
        let slot = async {
            match origin {
                Some(_) => node.take_slot().await,
                // A blank has no way out.
                None => Ok((node.slots.take().await?, None)),
            }
        };
        let (error, slot) = match tokio::join!(node.blockd.attach(attach), slot) {
            (Ok(devices), Ok((slot, link))) => return Ok(Self { owner, slot, link, devices }),
            (Err(error), slot) => (error.into(), slot.ok().map(|(slot, _)| slot)),
            (Ok(_), Err(error)) => (error, None),
        };
        clear(node, &owner, slot).await;
        Err(error)
    }
}

/// Releases a slot, which kills what runs in it, and an owner's devices.
///
/// The devices should go last, but a VMM that is waiting on one cannot end until it has gone.
pub async fn clear(node: &Arc<Node>, owner: &str, slot: Option<Slot>) {
    let (released, wait_for_release) = tokio::sync::oneshot::channel::<()>();
    let release = async {
        if let Some(slot) = slot
            && let Err(error) = node.slots.release(slot).await
        {
            tracing::error!(owner, %error, "a slot could not be emptied");
        }
        drop(released);
    };
    let detach = async {
        let _ = tokio::time::timeout(EXIT_PATIENCE, wait_for_release).await;
        if let Err(error) = node.blockd.detach(owner).await {
            tracing::error!(owner, error = describe(&error), "devices stay until the server next starts");
        }
    };
    tokio::join!(release, detach);
    node.restock();
}
