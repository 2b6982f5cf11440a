//! Blanks: snapshots of a booted kernel that waits for its root disk, so that no sandbox has to boot.

use std::sync::Arc;
use std::time::Instant;

use aenv_registry_cache::SnapshotId;
use aenv_vmm::Shape;
use futures::TryFutureExt;

use super::Content;
use super::machine::{Label, Machine};
use crate::error::Result;
use crate::node::Node;

/// The blank for VMs of this shape on this node. It is made if no node of the same kind has made it.
pub async fn find_or_make(node: &Arc<Node>, shape: Shape) -> Result<SnapshotId> {
    let cell = node.blanks.lock().entry(shape).or_default().clone();
    let find_or_make = async || {
        let (kernel, initramfs) = (&node.guest_image.kernel.digest, &node.guest_image.initramfs.digest);
        let Shape { cpus, memory_mib } = shape;
        let key = format!(
            "{}; kernel {kernel}; initramfs {initramfs}; {cpus} CPUs; {memory_mib} MiB",
            node.vmm.identity()
        );
        match node.catalogue.blank(&key).await? {
            Some(blank) => Ok(blank.id),
            None => make(node, shape, &key).await,
        }
    };
    cell.get_or_try_init(find_or_make).await.copied()
}

async fn make(node: &Arc<Node>, shape: Shape, key: &str) -> Result<SnapshotId> {
    let started = Instant::now();
    let machine = Machine::boot(node, shape).await?;
    let captured =
        machine.freeze(Content::Full).and_then(|()| machine.capture(Content::Full, Label::default())).await;
    machine.stop().await;
    let id = captured?;
    let publish = async {
        node.blockd.await_durable(id).await?;
        Ok(node.catalogue.offer_blank(key, id).await?)
    };
    let published: Result<SnapshotId> = publish.await;
    node.release(id).await;
    let id = published?;
    tracing::info!(%id, cpus = shape.cpus, memory_mib = shape.memory_mib, took = ?started.elapsed(), "made a blank");
    Ok(id)
}
