//! What a name means to the launcher, and what starting it takes.

use aenv_registry_cache::Error::UnknownName;
use aenv_registry_cache::{BuildId, Checkpoint, Drive, Name, RunConfig, Snapshot, SnapshotId};
use aenv_vmm::{MAX_DRIVES, Shape};
use serde::{Deserialize, Serialize};

use super::origin::{Description, Origin};
use super::record::{Spec, Terms};
use super::{Content, Sandboxes};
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

impl Template {
    /// Checks that its disk alone holds its files, as a drive and a comparison need.
    pub fn require_whole_disk(&self, name: &str) -> Result<()> {
        // A build's guest always writes its disk out.
        let is_flushed = self.checkpoint.as_ref().map_or(self.config.built.is_some(), |it| it.is_flushed);
        if self.disk_size == 0 {
            Err(Error::Invalid(format!("{name} has no disk")))
        } else if self.machine.is_some() && !is_flushed {
            Err(Error::Invalid(format!(
                "{name} was not flushed, so some of its files are only in its memory; start it, and take a snapshot of that"
            )))
        } else {
            Ok(())
        }
    }

    /// The size of its sandboxes, unless they ask for another.
    pub fn usual_shape(&self) -> Shape {
        let built = self.config.built.as_ref().map(|it| Shape { cpus: it.cpus, memory_mib: it.memory_mib });
        self.machine.as_ref().and_then(Description::shape_in).or(built).unwrap_or_default()
    }
}

impl Spec {
    /// As clients see it: a built template's name, as its build was told, or else the snapshot's ID.
    pub fn shown_template_id(&self) -> String {
        let is_named = self.config.built.is_some() && self.template.parse::<SnapshotId>().is_err();
        let name = self.template.parse::<Name>().ok().filter(|_| is_named);
        name.map_or_else(|| self.template_id.to_string(), |name| name.repository().into())
    }
}

/// What is asked for in a create, before its template has been looked up.
#[derive(Clone)]
pub struct Wish {
    pub template: String,
    /// What of the template to use.
    pub content: Content,
    pub size: Size,
    /// Besides those that the template has.
    pub drives: Vec<DriveWish>,
    pub terms: Terms,
    pub mark: Option<String>,
}

/// What is left out stays as it is.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_bytes: Option<u64>,
}

impl Size {
    pub fn shape(self, usual: Shape) -> Shape {
        Shape {
            cpus: self.cpus.unwrap_or(usual.cpus),
            memory_mib: self.memory_mib.unwrap_or(usual.memory_mib),
        }
    }
}

#[derive(Clone)]
pub struct DriveWish {
    /// Its root disk is used.
    pub source: SnapshotId,
    pub drive: Drive,
}

impl Sandboxes {
    /// This node's checkpoints that are not in the store yet come first.
    pub async fn template(&self, reference: &str) -> Result<Template> {
        if let Some(template) = self.checkpoints.pending(reference) {
            return Ok(template);
        }
        let (catalogue, tag) = (&self.node.catalogue, reference.rsplit_once(':').map(|(_, tag)| tag.parse()));
        match (catalogue.resolve(reference).await, tag) {
            // What no build made is listed as a build whose ID has its snapshot's bytes.
            (Err(unknown @ UnknownName(_)), Some(Ok(BuildId(id)))) => {
                Ok(catalogue.resolve(&SnapshotId(id).to_string()).await.or(Err(unknown))?.into())
            }
            (found, _) => Ok(found?.into()),
        }
    }

    pub(super) async fn resolve(&self, wish: Wish) -> Result<(Spec, Origin)> {
        let Wish { template, content, size, drives, mut terms, mark } = wish;
        let found = self.template(&template).await?;
        let usual = found.usual_shape();
        let Template { id, disk_size, mut config, machine, checkpoint, .. } = found;
        if disk_size == 0 {
            return Err(Error::Invalid(format!("{template} has no disk")));
        }
        let shape = size.shape(usual);
        if let Some(wanted) =
            size.disk_bytes.filter(|&wanted| wanted != config.disk_limit.unwrap_or(disk_size))
        {
            config.disk_limit = Some(disk_limit(&template, disk_size, wanted)?);
        }
        let added = drives.iter().map(|wish| wish.source).collect();
        drives.into_iter().try_for_each(|wish| add_drive(&mut config, wish.drive))?;
        let content = match machine.filter(|_| content == Content::Full) {
            None => Content::DiskOnly,
            Some(machine) if Description::restorable(&self.node, &machine)?.shape == shape => Content::Full,
            Some(_) => {
                let Shape { cpus, memory_mib } = usual;
                return Err(Error::Invalid(format!(
                    "{template} has memory, so it runs with {cpus} CPUs and {memory_mib} MiB only, unless `memory` is false"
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
            mark,
        };
        Ok((spec, Origin { added, is_template: true, ..Origin::of(&self.node, id, content, shape).await? }))
    }
}

/// A filesystem can be made to hold less than its disk, but it cannot grow.
pub fn disk_limit(name: &str, size: u64, wanted: u64) -> Result<u64> {
    if wanted <= size {
        return Ok(wanted);
    }
    Err(Error::Invalid(format!(
        "{name} has a disk of {} MiB, not {}; import its image with a larger `aenv-image import --disk-size`",
        size >> 20,
        wanted >> 20
    )))
}

fn add_drive(config: &mut RunConfig, drive: Drive) -> Result<()> {
    let covers = |other: &Drive| std::path::Path::new(&other.mount_path).starts_with(&drive.mount_path);
    if let Some(other) = config.drives.iter().find(|other| other.id == drive.id || covers(other)) {
        return Err(Error::Invalid(format!(
            "the drive {} at {} would take the name or hide the files of {} at {}",
            drive.id, drive.mount_path, other.id, other.mount_path
        )));
    }
    if config.drives.len() + 1 == MAX_DRIVES {
        return Err(Error::Invalid(format!("a sandbox can have {} drives besides its root", MAX_DRIVES - 1)));
    }
    config.drives.push(drive);
    Ok(())
}
