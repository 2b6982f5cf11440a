//! An attachment: the devices of one owner, and their record on disk.

use std::path::PathBuf;
use std::sync::Arc;

use aenv_blockd_client::OnFault;
use aenv_registry_cache::SnapshotId;
use aenv_registry_cache::format::Format;
use aenv_snapshotter::{Delta, Layers, LayersRecord};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::daemon::Daemon;
use crate::device::{Device, Role, User};
use crate::error::{Error, Result};
use crate::fuse::Fuse;
use crate::ublk::UblkDevice;

pub const ATTACHMENT: Format = Format { name: "attachment", magic: *b"AENVATCH", version: 1 };

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachmentRecord {
    pub boot_id: String,
    pub fuse_id: String,
    pub owner: String,
    pub on_fault: OnFault,
    /// The disks in order, then the memory file and its sink, if any.
    pub devices: Vec<DeviceRecord>,
    pub memory_source: Option<SnapshotId>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceRecord {
    pub number: u64,
    pub role: Role,
    /// If so, the last delta takes the writes.
    pub writable: bool,
    pub layers: LayersRecord,
    pub ublk_id: Option<u32>,
}

pub struct Attachment {
    /// The FUSE connection on which its files were handed out.
    pub fuse_id: String,
    pub owner: String,
    pub on_fault: OnFault,
    pub user: Arc<User>,
    pub disks: Vec<Disk>,
    pub memory: Option<Memory>,
    /// The deltas that the record on disk names, held so that they are not collected; `None` once detached.
    pub recorded: Mutex<Option<Vec<Arc<Delta>>>>,
}

pub struct Disk {
    pub device: Arc<Device>,
    /// `None` on FUSE.
    pub ublk: Option<UblkDevice>,
}

pub struct Memory {
    pub file: Arc<MemoryFile>,
    pub sink: Arc<Device>,
    /// The latest capture, if the guest may be resumed from it.
    pub heir: Mutex<Option<SnapshotId>>,
}

impl Memory {
    pub fn new(file: Arc<MemoryFile>, sink: Arc<Device>) -> Self {
        Self { file, sink, heir: Mutex::default() }
    }
}

/// A memory file, served for as long as anyone holds it.
pub struct MemoryFile {
    pub source: Option<SnapshotId>,
    pub device: Arc<Device>,
    pub fuse: Arc<Fuse>,
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        let (bytes_ahead, bytes_faulted) = self.device.early_pages.totals();
        tracing::debug!(target: "stage", bytes_ahead, bytes_faulted, "a memory file has gone");
        self.fuse.withdraw(&self.device);
    }
}

impl Attachment {
    /// In the order of the record.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        let memory = self.memory.iter().flat_map(|memory| [&memory.file.device, &memory.sink]);
        self.disks.iter().map(|disk| &disk.device).chain(memory)
    }

    pub fn fault(&self) -> Option<&str> {
        self.devices().find_map(|device| device.fault())
    }

    pub fn disk_paths(&self, fuse: &Fuse) -> Vec<PathBuf> {
        let path = |disk: &Disk| disk.ublk.as_ref().map_or_else(|| fuse.path(&disk.device), UblkDevice::path);
        self.disks.iter().map(path).collect()
    }

    /// Gives each of `devices` a new writable delta. The futures yield what they held until now.
    pub fn seal(
        &self,
        daemon: &Daemon,
        devices: &[Arc<Device>],
    ) -> Result<Vec<impl Future<Output = Layers> + use<>>> {
        let create = |device: &Arc<Device>| Ok((device.number, daemon.scratch.create(device.volume.size())?));
        let next: Vec<_> = devices.iter().map(create).collect::<Result<_>>()?;
        // Recorded first: a write must not be reported from a delta that recovery would not know.
        let mut recorded = self.recorded.lock();
        self.write_record(daemon, &mut recorded, &next)?;
        Ok(devices.iter().zip(next).map(|(device, (_, delta))| device.volume.seal(delta)).collect())
    }

    /// Lets go of the deltas that have been stored.
    pub fn rebase(&self, daemon: &Daemon) -> Result<()> {
        let mut recorded = self.recorded.lock();
        if recorded.iter().flatten().any(|delta| delta.is_stored()) {
            self.devices().for_each(|device| device.volume.rebase());
            self.write_record(daemon, &mut recorded, &[])?;
        }
        Ok(())
    }

    /// `next` holds deltas that are about to be put on top of the devices with these numbers.
    pub fn write_record(
        &self,
        daemon: &Daemon,
        recorded: &mut Option<Vec<Arc<Delta>>>,
        next: &[(u64, Arc<Delta>)],
    ) -> Result<()> {
        let recorded = recorded.as_mut().ok_or_else(|| Error::UnknownOwner(self.owner.clone()))?;
        let (mut devices, mut named) = (Vec::new(), Vec::new());
        for (position, device) in self.devices().enumerate() {
            let layers = device.volume.layers();
            let next = next.iter().find(|(number, _)| *number == device.number).map(|(_, delta)| delta);
            named.extend(layers.deltas().iter().chain(next).cloned());
            let mut layers = layers.record();
            layers.deltas.extend(next.map(|delta| delta.id()));
            let ublk_id = self.disks.get(position).and_then(|disk| Some(disk.ublk.as_ref()?.id));
            let (number, role, writable) = (device.number, device.role, device.volume.is_writable());
            devices.push(DeviceRecord { number, role, writable, layers, ublk_id });
        }
        let record = AttachmentRecord {
            boot_id: daemon.boot_id.clone(),
            fuse_id: self.fuse_id.clone(),
            owner: self.owner.clone(),
            on_fault: self.on_fault,
            devices,
            memory_source: self.memory.as_ref().and_then(|memory| memory.file.source),
        };
        let path = daemon.folder.attachments().join(&self.owner);
        ATTACHMENT.write_file(&path, &record).map_err(Error::file(path))?;
        *recorded = named;
        Ok(())
    }

    /// Fails the requests that are waiting, so that whatever they hold up can end.
    pub fn close(&self) {
        // A memory file has other users.
        let own = self.devices().filter(|device| device.role != Role::Memory);
        own.for_each(|device| device.close());
    }

    pub async fn remove_devices(&self, fuse: &Arc<Fuse>) -> Result<()> {
        self.close();
        self.memory.iter().for_each(|memory| fuse.withdraw(&memory.sink));
        for disk in &self.disks {
            match &disk.ublk {
                Some(ublk) => ublk.remove().await?,
                None => fuse.withdraw(&disk.device),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aenv_snapshotter::DeltaId;

    use super::*;

    #[test]
    fn the_records_bytes_are_pinned() {
        let layers = LayersRecord { size: 4096, stored: vec![], deltas: vec![DeltaId(7)] };
        let device = DeviceRecord { number: 2, role: Role::Disk, writable: true, layers, ublk_id: Some(3) };
        let (boot_id, owner) = ("b".into(), "o".into());
        let record = AttachmentRecord {
            boot_id,
            fuse_id: "f".into(),
            owner,
            on_fault: OnFault::Hold,
            devices: vec![device],
            memory_source: None,
        };
        let body = concat!(
            r#"{"boot_id":"b","fuse_id":"f","#,
            r#""owner":"o","on_fault":"hold","devices":[{"number":2,"role":"disk","writable":true,"#,
            r#""layers":{"size":4096,"stored":[],"deltas":[7]},"ublk_id":3}],"memory_source":null}"#
        );
        let bytes = ATTACHMENT.seal_json(&record);
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVATCH\x01\0\0\0", body.as_bytes()].concat());
    }
}
