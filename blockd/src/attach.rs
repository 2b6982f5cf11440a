//! Attaching and detaching: from a snapshot's ID to served devices, and back to nothing.

use std::sync::{Arc, Weak};

use aenv_blockd_client::{Attach, Attached, AttachedMemory, MachineState, MemorySource};
use aenv_registry_cache::{BLOCK_SIZE, LayerId, Snapshot, SnapshotId};
use aenv_snapshotter::{Layers, Volume};
use futures::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;

use crate::attachment::{Attachment, Disk, Memory, MemoryFile};
use crate::daemon::Daemon;
use crate::device::{Device, Role};
use crate::error::{Error, Result};
use crate::folder;

/// A snapshot's memory, ready to be served.
struct OpenMemory {
    source: Option<SnapshotId>,
    is_blank: bool,
    layers: Layers,
    machine: Option<MachineState>,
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
