//! An attachment: the devices of one owner, and their record on disk.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use aenv_blockd_client::{Attach, Attached, AttachedMemory, MachineState, MemorySource, OnFault};
use aenv_registry_cache::format::Format;
use aenv_registry_cache::{BLOCK_SIZE, LayerId, Snapshot, SnapshotId};
use aenv_snapshotter::{Delta, Layers, LayersRecord, Volume};
use futures::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::daemon::Daemon;
use crate::device::{Device, Role};
use crate::error::{Error, Result};
use crate::folder;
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
}

/// A memory file, served for as long as anyone holds it.
pub struct MemoryFile {
    pub source: Option<SnapshotId>,
    pub device: Arc<Device>,
    fuse: Arc<Fuse>,
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        self.fuse.withdraw(&self.device);
    }
}

/// A snapshot's memory, ready to be served.
struct OpenMemory {
    source: Option<SnapshotId>,
    is_blank: bool,
    layers: Layers,
    machine: Option<MachineState>,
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
    fn write_record(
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
    fn close(&self) {
        // A memory file has other users.
        let own = self.devices().filter(|device| device.role != Role::Memory);
        own.for_each(|device| device.close());
    }

    async fn remove_devices(&self, fuse: &Arc<Fuse>) -> Result<()> {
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

impl Daemon {
    pub async fn attach(&self, request: Attach) -> Result<Attached> {
        let Attach { owner, disks, writable, memory, on_fault } = request;
        if !(1..=128).contains(&owner.len()) || !owner.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        {
            return Err(Error::BadRequest(format!("{owner:?} is not a name for an owner")));
        }
        let _turn = self.lock_owner(&owner).await;
        self.remove_attachment(&owner).await?;

        let (disks, memory) = futures::join!(
            OptionFuture::from(disks.map(|snapshot| self.open_disks(snapshot))),
            OptionFuture::from(memory.map(|source| self.open_memory(source))),
        );
        let (disks, memory) = (disks.transpose()?.unwrap_or_default(), memory.transpose()?);
        let mut attachment = Attachment {
            fuse_id: self.fuse.id().into(),
            owner,
            on_fault,
            disks: Vec::new(),
            memory: None,
            recorded: Mutex::new(Some(Vec::new())),
        };
        if let Err(error) = self.add_devices(&mut attachment, &disks, writable, memory.as_ref()).await {
            attachment.remove_devices(&self.fuse).await?;
            return Err(error);
        }

        let attached = Attached {
            disks: attachment.disk_paths(&self.fuse),
            memory: attachment.memory.as_ref().zip(memory).map(|(served, opened)| AttachedMemory {
                file: self.fuse.path(&served.file.device),
                sink: self.fuse.path(&served.sink),
                machine: opened.machine,
            }),
        };
        self.attachments.lock().insert(attachment.owner.clone(), Arc::new(attachment));
        Ok(attached)
    }

    pub async fn detach(&self, owner: &str) -> Result<()> {
        // Before waiting for a turn: a capture may be stuck behind a held request.
        self.attachment(owner).inspect(|attachment| attachment.close());
        let _turn = self.lock_owner(owner).await;
        self.remove_attachment(owner).await
    }

    /// The one file for this snapshot's memory, made by `make` if there is no healthy one.
    pub fn memory_file(
        &self,
        source: Option<SnapshotId>,
        make: impl FnOnce() -> Arc<Device>,
    ) -> Arc<MemoryFile> {
        let mut files = self.memory_files.lock();
        let shared = source.and_then(|source| files.get(&source)).and_then(Weak::upgrade);
        shared.filter(|file| file.device.fault().is_none()).unwrap_or_else(|| {
            let file = Arc::new(MemoryFile { source, device: make(), fuse: self.fuse.clone() });
            self.fuse.publish(&file.device);
            files.retain(|_, file| file.strong_count() > 0);
            files.extend(source.map(|source| (source, Arc::downgrade(&file))));
            file
        })
    }

    async fn remove_attachment(&self, owner: &str) -> Result<()> {
        let Some(attachment) = self.attachment(owner) else { return Ok(()) };
        attachment.remove_devices(&self.fuse).await?;
        let mut recorded = attachment.recorded.lock();
        folder::remove(&self.folder.attachments().join(owner))?;
        *recorded = None;
        drop(recorded);
        self.attachments.lock().remove(owner);
        if attachment.fault().is_some() {
            self.faults.send_replace(());
        }
        Ok(())
    }

    async fn add_devices(
        &self,
        attachment: &mut Attachment,
        disks: &[Layers],
        writable: bool,
        memory: Option<&OpenMemory>,
    ) -> Result<()> {
        let policy = self.fault_policy(attachment.on_fault);
        let device = |role, layers: &Layers, top| {
            Arc::new(Device::new(Device::new_number(), role, Volume::new(layers, top), policy.clone()))
        };
        for layers in disks {
            let device =
                device(Role::Disk, layers, writable.then(|| self.scratch.create(layers.size())).transpose()?);
            let ublk =
                OptionFuture::from(self.front_end.ublk.then(|| self.ublk.add(&device))).await.transpose()?;
            if ublk.is_none() {
                self.fuse.publish(&device);
            }
            attachment.disks.push(Disk { device, ublk });
        }
        if let Some(OpenMemory { source, is_blank, layers, .. }) = memory {
            let sink = device(Role::Sink, layers, Some(self.scratch.create(layers.size())?));
            self.fuse.publish(&sink);
            let file = self.memory_file(*source, || device(Role::Memory, layers, None));
            if let (Some(source), true) = (source, is_blank) {
                self.blank_files.lock().put(*source, file.clone());
            }
            attachment.memory = Some(Memory { file, sink });
        }
        attachment.write_record(self, &mut attachment.recorded.lock(), &[])
    }

    async fn open_disks(&self, id: SnapshotId) -> Result<Vec<Layers>> {
        let disks = match self.captured(id) {
            Some(captured) => captured.disks.clone(),
            None => {
                let disks = self.stored_snapshot(id).await?.disks;
                try_join_all(disks.iter().map(|disk| self.stored_layers(disk.size, &disk.layers))).await?
            }
        };
        if disks.is_empty() { Err(Error::Lacks(id, "disk")) } else { Ok(disks) }
    }

    async fn open_memory(&self, source: MemorySource) -> Result<OpenMemory> {
        let id = match source {
            MemorySource::Snapshot(id) => id,
            MemorySource::Zeros { size } => {
                let layers = self.stored_layers(size, &[]).await?;
                return Ok(OpenMemory { source: None, is_blank: false, layers, machine: None });
            }
        };
        let (is_blank, layers, machine) = if let Some(captured) = self.captured(id) {
            let (layers, machine) = captured.memory.clone().ok_or(Error::Lacks(id, "memory"))?;
            (captured.disks.is_empty(), layers, machine)
        } else {
            let Snapshot { disks, memory, .. } = self.stored_snapshot(id).await?;
            let memory = memory.ok_or(Error::Lacks(id, "memory"))?;
            let (layers, state) = futures::join!(
                self.stored_layers(memory.size, &memory.layers),
                self.registry.read_blob(memory.state)
            );
            (disks.is_empty(), layers?, MachineState { state: state?, description: memory.machine })
        };
        Ok(OpenMemory { source: Some(id), is_blank, layers, machine: Some(machine) })
    }

    async fn stored_snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        if let Some(snapshot) = self.snapshots.lock().get(&id) {
            return Ok(snapshot.clone());
        }
        let snapshot = self.registry.catalogue().snapshot(id).await?;
        self.snapshots.lock().put(id, snapshot.clone());
        Ok(snapshot)
    }

    async fn stored_layers(&self, size: u64, layers: &[LayerId]) -> Result<Layers> {
        if size == 0 || !size.is_multiple_of(BLOCK_SIZE) {
            return Err(Error::BadRequest(format!(
                "a device of {size} bytes is not a whole number of blocks"
            )));
        }
        Ok(Layers::new(size, self.registry.open_stack(layers).await?))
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
