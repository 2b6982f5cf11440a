//! Capturing: everything that must happen while a guest is frozen, and nothing more.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_blockd_client::{Capture, GuestProcess, MachineState, OnFault, Refusal};
use aenv_registry_cache::format::Format;
use aenv_registry_cache::{Checkpoint, RunConfig, SnapshotId};
use aenv_snapshotter::{Delta, Layers, LayersRecord, ProcessMemory, copy_changed_pages};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::daemon::Daemon;
use crate::error::{Error, Result, blocking};

pub const CAPTURE: Format = Format { name: "capture", magic: *b"AENVCAPT", version: 1 };

/// Written once. An empty file beside it, the marker, says that it and its deltas have been synced.
#[derive(Serialize, Deserialize)]
pub struct CaptureRecord {
    pub boot_id: String,
    pub label: Label,
    pub disks: Vec<LayersRecord>,
    pub memory: Option<(LayersRecord, MachineState)>,
}

/// What the stored snapshot will say besides its layers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Label {
    pub id: SnapshotId,
    pub parent: Option<SnapshotId>,
    pub config: RunConfig,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoint>,
    /// Whether the root disk's filesystem was frozen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_clean: bool,
}

/// A snapshot that is on this node and not yet in the store.
pub struct Captured {
    pub label: Label,
    /// Whose share of the uploads it takes. After a restart, each capture has its own.
    pub owner: String,
    pub disks: Vec<Layers>,
    pub memory: Option<(Layers, MachineState)>,
    /// For each disk, where copies of pages of the memory are likely to be. Lost in a restart.
    pub recent: Vec<Vec<Range<u64>>>,
    /// The disk space of its own deltas, the top ones.
    pub size: u64,
    /// If it is a checkpoint, the deltas that no earlier one has.
    pub claimed: Vec<Arc<Delta>>,
    pub hurry: Notify,
    pub released: CancellationToken,
    /// How the latest attempt to upload it ended.
    pub outcome: watch::Sender<Option<Result<(), Refusal>>>,
}

impl Captured {
    pub fn new(label: Label, disks: Vec<Layers>, memory: Option<(Layers, MachineState)>) -> Self {
        let top = disks.first().and_then(|root| root.deltas().last());
        top.filter(|_| label.is_clean).inspect(|delta| delta.mark_clean());
        let (hurry, released, outcome) = Default::default();
        let all = || disks.iter().chain(memory.as_ref().map(|(layers, _)| layers)).map(Layers::deltas);
        let size = all().filter_map(<[_]>::last).map(|delta| delta.unstored_bytes()).sum();
        let claimed =
            all().flatten().filter(|delta| label.checkpoint.is_some() && delta.claim()).cloned().collect();
        let owner = label.id.to_string();
        Self { label, owner, disks, memory, size, claimed, recent: Vec::new(), hurry, released, outcome }
    }

    pub fn all_layers(&self) -> impl Iterator<Item = &Layers> {
        self.disks.iter().chain(self.memory.as_ref().map(|(layers, _)| layers))
    }
}

impl Daemon {
    pub fn captured(&self, id: SnapshotId) -> Option<Arc<Captured>> {
        self.captures.lock().get(&id).cloned()
    }

    pub fn capture_path(&self, id: SnapshotId) -> PathBuf {
        self.folder.captures().join(id.to_string())
    }

    pub fn marker_path(&self, id: SnapshotId) -> PathBuf {
        self.capture_path(id).with_extension("synced")
    }

    pub async fn capture(self: &Arc<Self>, request: Capture) -> Result<()> {
        let Capture { owner, id, parent, config, memory, is_clean, checkpoint } = request;
        let _turn = self.lock_owner(&owner).await;
        if self.captured(id).is_some() {
            return Ok(());
        }
        let attachment = self.attachment(&owner).ok_or(Error::UnknownOwner(owner))?;
        let mut devices: Vec<_> = attachment.disks.iter().map(|disk| disk.device.clone()).collect();
        if !devices.iter().all(|device| device.volume.is_writable()) {
            return Err(aenv_snapshotter::Error::ReadOnly.into());
        }

        // A VMM's writes may still be in the host's cache of a block device, and it may ignore a failed flush.
        let on_ublk = attachment.disks.iter().filter_map(|disk| disk.ublk.as_ref());
        try_join_all(on_ublk.map(|ublk| self.fuse.keeper().flush(ublk.path()))).await?;
        if let Some(request) = &memory {
            let served = attachment
                .memory
                .as_ref()
                .ok_or_else(|| Error::BadRequest("no memory is attached".into()))?;
            if let Some(GuestProcess { pid, regions, layout }) = request.from_process.clone() {
                let (inode, sink) = (served.file.device.number, served.sink.clone());
                let source = ProcessMemory { pid, regions, inode, layout };
                let copied = blocking(move || Ok(copy_changed_pages(&source, &sink.volume)?)).await?;
                tracing::info!(%id, copied.bytes_read, copied.bytes_written, "took a guest's memory");
            }
            devices.push(served.sink.clone());
            // What a boot reads says nothing of a restore.
            if served.file.source.is_some() {
                self.early_pages.lock().put(id, served.file.device.early_pages.clone());
            }
        }
        if let Some(cause) = attachment.fault() {
            return Err(Error::Faulted(cause.into()));
        }

        let mut sealed = join_all(attachment.seal(self, &devices)?).await;
        let memory = memory.and_then(|request| Some((sealed.pop()?, request.machine)));
        let recent = attachment.disks.iter().map(|disk| disk.device.volume.take_recent()).collect();
        let captured = Captured {
            recent,
            owner: attachment.owner.clone(),
            ..Captured::new(Label { id, parent, config, checkpoint, is_clean }, sealed, memory)
        };
        let record = CaptureRecord {
            boot_id: self.boot_id.clone(),
            label: captured.label.clone(),
            disks: captured.disks.iter().map(Layers::record).collect(),
            memory: captured.memory.as_ref().map(|(layers, machine)| (layers.record(), machine.clone())),
        };
        self.keep(id, attachment.on_fault == OnFault::Hold)?;
        if let Err(error) = CAPTURE.write_file(&self.capture_path(id), &record) {
            self.stop_keeping(id)?;
            return Err(Error::file(self.capture_path(id))(error));
        }
        if let Some(served) = &attachment.memory {
            // A blank's file must be new, so that its first reads are recorded.
            let is_heir = captured.label.checkpoint.is_none() && !captured.disks.is_empty();
            *served.heir.lock() = is_heir.then_some(id);
        }
        self.start_upload(captured);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_records_bytes_are_pinned() {
        let body = concat!(
            r#"{"boot_id":"b","label":{"id":"01010101010101010101010101010101","parent":null,"#,
            r#""config":{"env":{},"user":null,"workdir":null}},"disks":[],"#,
            r#""memory":[{"size":4096,"stored":[],"deltas":[7]},{"state":"00ff","description":"d"}]}"#
        );
        let record: CaptureRecord = serde_json::from_str(body).unwrap();
        assert_eq!(record.memory.as_ref().unwrap().1.state, [0, 255]);
        let bytes = CAPTURE.seal_json(&record);
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVCAPT\x01\0\0\0", body.as_bytes()].concat());
    }
}
