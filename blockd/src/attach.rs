//! Attaching and detaching: from a snapshot's ID to served devices, and back to nothing.

use std::sync::{Arc, Weak};

use aenv_blockd_client::{Attach, Attached, AttachedMemory, MachineState, MemorySource};
use aenv_registry_cache::prefetch::{Role as StackRole, Start};
use aenv_registry_cache::{BLOCK_SIZE, LayerId, Snapshot, SnapshotId};
use aenv_snapshotter::{Layers, Volume};
use futures::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;

use crate::attachment::{Attachment, Disk, Memory, MemoryFile};
use crate::daemon::Daemon;
use crate::device::{Device, Role, User, Users};
use crate::error::{Error, Result};
use crate::stalls::{Account, PageFaults};
use crate::{changes, folder};

/// A disk or a memory, ready to be served.
struct Opened {
    layers: Layers,
    /// There is one if it is being prefetched.
    start: Option<Arc<Start>>,
}

impl Opened {
    fn record_reads_of(&self, device: &Device) {
        if let Some(trace) = self.start.as_ref().and_then(Start::record) {
            device.volume.set_trace(trace);
        }
    }
}

/// A snapshot's memory, ready to be served.
struct OpenMemory {
    source: Option<SnapshotId>,
    is_blank: bool,
    opened: Opened,
    machine: Option<MachineState>,
}

impl Daemon {
    pub async fn attach(&self, request: Attach) -> Result<Attached> {
        let Attach { owner, disks, more_disks, writable, memory, is_template, on_fault } = request;
        if !(1..=128).contains(&owner.len()) || !owner.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        {
            return Err(Error::BadRequest(format!("{owner:?} is not a name for an owner")));
        }
        let _turn = self.lock_owner(&owner).await;
        self.remove_attachment(&owner).await?;

        // Only a guest's start is prefetched and recorded: what a person reads of a disk says nothing of one.
        let (snapshot, is_start) = (disks, disks.is_some() && memory.is_some());
        let (disks, more_disks, memory) = futures::join!(
            OptionFuture::from(disks.map(|snapshot| self.open_disks(snapshot, is_start))),
            try_join_all(more_disks.iter().map(|&snapshot| self.open_disks(snapshot, false))),
            OptionFuture::from(memory.map(|source| self.open_memory(source))),
        );
        let (mut disks, memory) = (disks.transpose()?.unwrap_or_default(), memory.transpose()?);
        let own_disks = disks.len();
        disks.extend(more_disks?.into_iter().filter_map(|disks| disks.into_iter().next()));
        let mut attachment = Attachment {
            fuse_id: self.fuse.id().into(),
            owner,
            on_fault,
            user: User::new(Account::starting_now()),
            disks: Vec::new(),
            memory: None,
            recorded: Mutex::new(Some(Vec::new())),
        };
        if let Err(error) = self.add_devices(&mut attachment, &disks, writable, memory.as_ref()).await {
            attachment.remove_devices(&self.fuse).await?;
            return Err(error);
        }

        if let (Some(Memory { file, .. }), Some(OpenMemory { source: Some(id), is_blank, .. })) =
            (&attachment.memory, &memory)
        {
            self.lingering.forget_paused(*id);
            if *is_blank {
                self.lingering.keep_blank(*id, file.clone());
            } else if is_template && self.captured(*id).is_none() {
                self.lingering.keep_template(*id, file.clone());
            }
        }
        // A pause is resumed once, and would only push names out of the list.
        let is_listed = is_template || memory.is_none();
        if let Some(snapshot) = snapshot.filter(|id| is_listed && self.captured(*id).is_none()) {
            let own_memory =
                memory.iter().filter(|memory| memory.source == Some(snapshot)).map(|memory| &memory.opened);
            let stacks = disks[..own_disks]
                .iter()
                .chain(own_memory)
                .map(|opened| opened.layers.base().clone())
                .collect();
            let (registry, name) = (self.registry.clone(), self.labels.lock().get(&snapshot).cloned());
            tokio::spawn(async move { registry.note_user(snapshot, name, stacks).await });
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
        changes::note();
        Ok(attached)
    }

    pub async fn detach(self: &Arc<Self>, owner: &str) -> Result<()> {
        // Before waiting for a turn: a capture may be stuck behind a held request.
        self.attachment(owner).inspect(|attachment| attachment.close());
        let _turn = self.lock_owner(owner).await;
        let Some(attachment) = self.attachment(owner) else { return Ok(()) };
        self.remove_attachment(owner).await?;
        self.hand_down_memory(&attachment).await;
        Ok(())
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
        changes::note();
        for disk in attachment.disks.iter().filter(|disk| disk.ublk.is_some() && attachment.memory.is_some())
        {
            self.ublk.restock(disk.device.volume.size());
        }
        if attachment.fault().is_some() {
            self.faults.send_replace(());
        }
        Ok(())
    }

    async fn add_devices(
        &self,
        attachment: &mut Attachment,
        disks: &[Opened],
        writable: bool,
        memory: Option<&OpenMemory>,
    ) -> Result<()> {
        let (policy, user) = (self.fault_policy(attachment.on_fault), attachment.user.clone());
        let device = |role, layers: &Layers, top| {
            let users = match role {
                Role::Memory => Users::Processes(PageFaults::default()),
                Role::Disk | Role::Sink => Users::One(user.clone()),
            };
            Arc::new(Device::new(Device::new_number(), role, Volume::new(layers, top), users, policy.clone()))
        };
        let mut is_new = false;
        if let Some(OpenMemory { source, opened: opened @ Opened { layers, .. }, .. }) = memory {
            let sink = device(Role::Sink, layers, Some(self.scratch.create(layers.size())?));
            self.fuse.publish(&sink);
            let file = self.memory_file(*source, || {
                is_new = true;
                // Only a new file's reads are a whole start's: the host's cache has what others have read.
                let device = device(Role::Memory, layers, None);
                opened.record_reads_of(&device);
                device
            });
            attachment.memory = Some(Memory::new(file, sink));
        }
        for opened @ Opened { layers, .. } in disks {
            let device =
                device(Role::Disk, layers, writable.then(|| self.scratch.create(layers.size())).transpose()?);
            opened.record_reads_of(&device);
            let add = || self.ublk.add(&device, memory.is_some());
            let ublk = OptionFuture::from(self.front_end.ublk.then(add)).await.transpose()?;
            if ublk.is_none() {
                self.fuse.publish(&device);
            }
            attachment.disks.push(Disk { device, ublk });
        }
        attachment.write_record(self, &mut attachment.recorded.lock(), &[])?;
        attachment.memory.iter().filter(|_| is_new).for_each(|memory| self.read_early_pages(&memory.file));
        Ok(())
    }

    /// What is not on this node is left to the prefetch, which asks the store for it in fewer requests.
    fn read_early_pages(&self, MemoryFile { source, device, .. }: &MemoryFile) {
        let before =
            source.and_then(|source| self.early_pages.lock().put(source, device.early_pages.clone()));
        if let Some(before) = before {
            let (device, fuse) = (device.clone(), self.fuse.clone());
            tokio::task::spawn_blocking(move || {
                let ranges = device.early_pages.inherit(&before, |range| device.volume.is_local(range));
                fuse.keeper().preload(&fuse.path(&device), &ranges);
            });
        }
    }

    async fn open_disks(&self, id: SnapshotId, is_start: bool) -> Result<Vec<Opened>> {
        let disks = match self.captured(id) {
            Some(captured) => captured.disks.iter().map(|layers| self.opened(layers.clone(), None)).collect(),
            None => {
                let (Snapshot { disks, memory, .. }, _hold) = self.registry.open_snapshot(id).await?;
                let role = is_start.then_some(if memory.is_some() {
                    StackRole::ResumedDisk
                } else {
                    StackRole::Image
                });
                try_join_all(disks.iter().map(|disk| self.open_stored(disk.size, &disk.layers, role))).await?
            }
        };
        if disks.is_empty() { Err(Error::Lacks(id, "disk")) } else { Ok(disks) }
    }

    async fn open_memory(&self, source: MemorySource) -> Result<OpenMemory> {
        let id = match source {
            MemorySource::Snapshot(id) => id,
            MemorySource::Zeros { size } => {
                let opened = self.open_stored(size, &[], None).await?;
                return Ok(OpenMemory { source: None, is_blank: false, opened, machine: None });
            }
        };
        let (is_blank, opened, machine) = if let Some(captured) = self.captured(id) {
            let (layers, machine) = captured.memory.clone().ok_or(Error::Lacks(id, "memory"))?;
            let (is_blank, layers) = (captured.disks.is_empty(), layers.rebased());
            // A blank is first started just as it becomes durable, and its file then stays.
            let role = (is_blank && layers.deltas().is_empty()).then_some(StackRole::Blank);
            (is_blank, self.opened(layers, role), machine)
        } else {
            let (Snapshot { disks, memory, .. }, _hold) = self.registry.open_snapshot(id).await?;
            let (is_blank, memory) = (disks.is_empty(), memory.ok_or(Error::Lacks(id, "memory"))?);
            let role = if is_blank { StackRole::Blank } else { StackRole::ResumedMemory };
            // The host has the pages that a guest used until its recent pause.
            let prefetched_as = (!self.lingering.has_paused(id)).then_some(role);
            let (opened, state) = futures::join!(
                self.open_stored(memory.size, &memory.layers, prefetched_as),
                self.registry.read_state(memory.state, role)
            );
            (is_blank, opened?, MachineState { state: state?, description: memory.machine })
        };
        Ok(OpenMemory { source: Some(id), is_blank, opened, machine: Some(machine) })
    }

    /// `role` is what the layers are to a guest's start, if they are for one.
    async fn open_stored(&self, size: u64, layers: &[LayerId], role: Option<StackRole>) -> Result<Opened> {
        if size == 0 || !size.is_multiple_of(BLOCK_SIZE) {
            return Err(Error::BadRequest(format!(
                "a device of {size} bytes is not a whole number of blocks"
            )));
        }
        let _open =
            OptionFuture::from(role.map(|_| self.registry.open_layers_to_start(layers))).await.transpose()?;
        Ok(self.opened(Layers::new(size, self.registry.open_stack(layers).await?), role))
    }

    fn opened(&self, layers: Layers, role: Option<StackRole>) -> Opened {
        Opened { start: role.map(|role| self.registry.begin_start(layers.base().clone(), role)), layers }
    }
}
