//! What a name means to the launcher, and what starting it takes.

use aenv_registry_cache::{Checkpoint, RunConfig, Snapshot, SnapshotId};
use aenv_vmm::Shape;
use serde::{Deserialize, Serialize};

use super::machine::{Description, Origin};
use super::record::{Spec, Terms};
use super::{Content, Sandboxes, blank};
use crate::error::{Error, Result};

/// A snapshot without its layers, which are blockd's business. It need not be in the store yet.
#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub id: SnapshotId,
    pub parent: Option<SnapshotId>,
    /// 0 if it has no disk.
    pub disk_size: u64,
    pub config: RunConfig,
    /// What can restore its memory, if it has any.
    pub machine: Option<serde_json::Value>,
    pub checkpoint: Option<Checkpoint>,
}

impl From<Snapshot> for Template {
    fn from(Snapshot { id, parent, disks, config, memory, checkpoint }: Snapshot) -> Self {
        let disk_size = disks.first().map_or(0, |disk| disk.size);
        Self { id, parent, disk_size, config, machine: memory.map(|memory| memory.machine), checkpoint }
    }
}

/// What is asked for in a create, before its template has been looked up.
pub struct Wish {
    pub template: String,
    /// What of the template to use.
    pub content: Content,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub terms: Terms,
}

impl Sandboxes {
    /// This node's checkpoints that are not in the store yet come first.
    pub async fn template(&self, reference: &str) -> Result<Template> {
        match self.checkpoints.pending(reference) {
            Some(template) => Ok(template),
            None => Ok(self.node.catalogue.resolve(reference).await?.into()),
        }
    }

    pub(super) async fn resolve(&self, wish: Wish) -> Result<(Spec, Origin)> {
        let Wish { template, content, cpus, memory_mib, mut terms } = wish;
        let Template { id, disk_size, config, machine, checkpoint, .. } = self.template(&template).await?;
        if disk_size == 0 {
            return Err(Error::Invalid(format!("{template} has no disk")));
        }
        let usual = machine.as_ref().and_then(Description::shape_in).unwrap_or_default();
        let shape =
            Shape { cpus: cpus.unwrap_or(usual.cpus), memory_mib: memory_mib.unwrap_or(usual.memory_mib) };
        let memory = match machine.filter(|_| content == Content::Full) {
            None => blank::find_or_make(&self.node, shape).await?,
            Some(machine) if Description::restorable(&self.node, &machine)?.shape == shape => id,
            Some(_) => {
                let Shape { cpus, memory_mib } = usual;
                return Err(Error::Invalid(format!(
                    "{template} has memory, so it runs with {cpus} CPUs and {memory_mib} MiB only"
                )));
            }
        };
        for (name, value) in checkpoint.into_iter().flat_map(|checkpoint| checkpoint.env) {
            terms.env.entry(name).or_insert(value);
        }
        // Only the cache's status depends on it, and if blockd is away the start will say so.
        let _ = self.node.blockd.label(id, &template).await;
        let spec = Spec {
            template,
            template_id: id,
            parent: id,
            forked_from: Vec::new(),
            shape,
            disk_size,
            config,
            terms,
        };
        Ok((spec, Origin { disks: id, memory }))
    }
}
