//! What a VM is restored from, and whether this node can restore it.

use std::sync::Arc;

use aenv_registry_cache::SnapshotId;
use aenv_vmm::{Identity, Shape};
use serde::{Deserialize, Serialize};

use super::{Content, blank};
use crate::error::{Error, Result};
use crate::node::Node;

/// Kept with each memory snapshot: what it takes to restore it.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub vmm: Identity,
    pub shape: Shape,
}

impl Description {
    /// Whatever VMM made it.
    pub fn shape_in(description: &serde_json::Value) -> Option<Shape> {
        Shape::deserialize(&description["shape"]).ok()
    }

    /// Reads a snapshot's description, and checks that this node's VMM can restore it.
    pub fn restorable(node: &Node, description: &serde_json::Value) -> Result<Self> {
        let here = node.vmm.identity();
        let incompatible = |made_by| Error::Incompatible { made_by, here: here.to_string() };
        match Self::deserialize(description) {
            Ok(description) if description.vmm == *here => Ok(description),
            Ok(description) => Err(incompatible(description.vmm.to_string())),
            Err(_) => Err(incompatible("a VMM that this aenv does not know".into())),
        }
    }
}

/// The snapshots that a VM starts from. They differ only for an image, which borrows a blank's memory.
#[derive(Clone)]
pub struct Origin {
    pub disks: SnapshotId,
    pub memory: SnapshotId,
    /// Those whose root disks become further drives.
    pub added: Vec<SnapshotId>,
    /// Whether other sandboxes may start from it too.
    pub is_template: bool,
}

impl Origin {
    pub async fn of(node: &Arc<Node>, snapshot: SnapshotId, content: Content, shape: Shape) -> Result<Self> {
        let memory = match content {
            Content::Full => snapshot,
            Content::DiskOnly => blank::find_or_make(node, shape).await?,
        };
        Ok(Self { disks: snapshot, memory, added: Vec::new(), is_template: false })
    }
}
