//! Starting: taking over whatever the last daemon left, which may be nothing.
//!
//! A record that can never be opened again is dropped with a log line. Any other failure stops the start
//! and removes nothing, so that an older program cannot destroy work.
//!
//! The start never waits for the store. Stored layers are opened behind it, so one that cannot be had stalls only
//! the requests that need it, as a miss would.

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_overlaybd::WritableError;
use aenv_registry_cache::Error::Missing;
use aenv_registry_cache::format::Format;
use aenv_registry_cache::{Cache, Registry, SnapshotId, Store, describe};
use aenv_settings::Settings;
use aenv_snapshotter::{Layers, LayersRecord, Scratch, Volume};
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::attachment::{ATTACHMENT, Attachment, AttachmentRecord, DeviceRecord, Disk, Memory, MemoryFile};
use crate::capture::{CAPTURE, CaptureRecord, Captured};
use crate::changes::Change;
use crate::daemon::{Daemon, FrontEnd};
use crate::device::{Device, Role, User, Users};
use crate::error::{Error, Result};
use crate::folder::{self, Folder};
use crate::fuse::Fuse;
use crate::membership;
use crate::stalls::Inherited;
use crate::ublk::{self, Ublk};
use crate::upload_lanes::UploadLanes;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// About 8 KB each.
const EARLY_PAGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const LABELS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const CONCURRENT_RECOVERIES: usize = 32;

pub async fn start(settings: Settings, folder: Folder) -> Result<Arc<Daemon>> {
    let cache = Cache::open(&folder.cache(), settings.cache_size)?.keeping_records_in(&folder.kept_records());
    let stalls = Inherited::read(&folder);
    let daemon = Arc::new(Daemon {
        id: membership::identity(&folder)?,
        life: membership::life(&folder)?,
        boot_id: std::fs::read_to_string(BOOT_ID).map_err(Error::file(BOOT_ID))?.trim().into(),
        registry: Registry::new(Store::open(&settings.store).await?, Some(cache)),
        scratch: Scratch::new(&folder.deltas())?,
        front_end: FrontEnd::choose(settings.front_end)?,
        fuse: Fuse::connect(&folder)?,
        ublk: Ublk::new(folder.ublk_tag()),
        settings,
        folder,
        attachments: Mutex::default(),
        captures: Mutex::default(),
        memory_files: Mutex::default(),
        lingering: Default::default(),
        early_pages: Mutex::new(LruCache::new(EARLY_PAGES)),
        kept: Mutex::default(),
        uploads: UploadLanes::new(),
        faults: Default::default(),
        disk_full: Arc::default(),
        labels: Mutex::new(LruCache::new(LABELS)),
        owner_locks: Mutex::default(),
        shared: Default::default(),
        ending: Default::default(),
        last_served: stalls.last_served,
    });

    let captures =
        load_all(&daemon, &daemon.folder.captures(), CAPTURE, |record| daemon.open_capture(record)).await?;
    let attachments = load_all(&daemon, &daemon.folder.attachments(), ATTACHMENT, |record| {
        daemon.open_attachment(record, &stalls)
    })
    .await?;
    daemon.scratch.remove_unopened()?;
    let ublk_ids =
        attachments.iter().flat_map(|it| &it.disks).filter_map(|disk| Some(disk.ublk.as_ref()?.id));
    ublk::remove_others(daemon.folder.ublk_tag(), ublk_ids.collect()).await?;

    let FrontEnd { reason, .. } = &daemon.front_end;
    let (recovered, pending) = (attachments.len(), captures.len());
    tracing::info!(front_end = daemon.front_end.name(), reason, recovered, pending, "aenv-blockd is serving");
    daemon.attachments.lock().extend(attachments.into_iter().map(|it| (it.owner.clone(), Arc::new(it))));
    daemon.join()?;
    captures.into_iter().for_each(|captured| daemon.start_upload(captured));
    // Last, since a request for a file that is not back yet would get an error.
    daemon.fuse.serve()?;
    tokio::spawn(daemon.clone().open_stored_layers());
    tokio::spawn(daemon.clone().collect_deltas());
    tokio::spawn(daemon.clone().keep_host_cache_small());
    tokio::spawn(daemon.clone().keep_records());
    tokio::spawn(daemon.clone().give_way_when_full());
    Ok(daemon)
}

/// Opens each record of a folder. `open` gives `None` for one that a reboot has made worthless.
async fn load_all<R: DeserializeOwned, T, F: Future<Output = Result<Option<T>>>>(
    daemon: &Daemon,
    records: &Path,
    format: Format,
    open: impl Fn(R) -> F,
) -> Result<Vec<T>> {
    let load = async |path: PathBuf| {
        match path.extension() {
            None => {}
            Some(marker) if marker == "synced" && path.with_extension("").exists() => return Ok(None),
            Some(_) => return folder::remove(&path).map(|()| None),
        }
        let opened = async { open(format.read_file(&path).map_err(Error::file(&path))?).await }.await;
        let why = match opened {
            Ok(Some(value)) => return Ok(Some(value)),
            Ok(None) => "it did not outlast a restart of the machine, or the fencing of this node".into(),
            Err(error) if is_lost(&error) => describe(&error),
            Err(error @ Error::Volume(aenv_snapshotter::Error::Store(Missing { .. })))
                if daemon.was_fenced() =>
            {
                format!("this node was fenced, and {}", describe(&error))
            }
            Err(error) => return Err(error),
        };
        tracing::warn!(path = %path.display(), why, "a record is dropped");
        folder::remove(&path).map(|()| None)
    };
    let loaded = stream::iter(folder::list(records)?).map(load).buffer_unordered(CONCURRENT_RECOVERIES);
    loaded.try_filter_map(futures::future::ok).try_collect().await
}

fn is_lost(error: &Error) -> bool {
    let gone = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::InvalidData | ErrorKind::UnexpectedEof);
    match error {
        Error::File { source, .. }
        | Error::Volume(aenv_snapshotter::Error::Delta(WritableError::Io { source, .. })) => {
            gone(source.kind())
        }
        Error::Volume(aenv_snapshotter::Error::Delta(WritableError::Damaged(_))) => true,
        _ => false,
    }
}

impl Daemon {
    /// Whatever fails here is tried again by each request that needs it.
    async fn open_stored_layers(self: Arc<Self>) {
        let _change = Change::begin();
        let opens: Vec<_> =
            self.stacks_in_use().into_iter().map(|it| async move { drop(it.open().await) }).collect();
        stream::iter(opens).buffer_unordered(CONCURRENT_RECOVERIES).collect().await
    }

    async fn open_layers(&self, record: &LayersRecord) -> Result<Layers> {
        Ok(match self.was_fenced() {
            // Its layers may have been collected, and it must not claim them again.
            true => Layers::open(&self.registry, &self.scratch, record).await?,
            false => Layers::deferred(&self.registry, &self.scratch, record)?,
        })
    }

    async fn open_capture(&self, record: CaptureRecord) -> Result<Option<Captured>> {
        if record.boot_id != self.boot_id && !self.marker_path(record.label.id).exists() {
            return Ok(None);
        }
        if self.was_fenced() {
            return Ok(None);
        }
        let (mut disks, mut memory) = (Vec::new(), None);
        for disk in &record.disks {
            disks.push(self.open_layers(disk).await?);
        }
        if let Some((layers, machine)) = record.memory {
            memory = Some((self.open_layers(&layers).await?, machine));
        }
        Ok(Some(Captured::new(record.label, disks, memory)))
    }

    async fn open_attachment(
        &self,
        record: AttachmentRecord,
        stalls: &Inherited,
    ) -> Result<Option<Attachment>> {
        let AttachmentRecord { boot_id, fuse_id, owner, on_fault, devices, memory_source } = record;
        if boot_id != self.boot_id {
            return Ok(None);
        }
        let user = User::new(stalls.account(devices.last().map(|device| device.number)));
        let (mut opened, mut named) = (Vec::new(), Vec::new());
        for DeviceRecord { number, role, writable, mut layers, ublk_id } in devices {
            let top = layers.deltas.pop_if(|_| writable).map(|id| self.scratch.open(id)).transpose()?;
            let volume = Volume::new(&self.open_layers(&layers).await?, top);
            named.extend_from_slice(volume.layers().deltas());
            let users = match role {
                Role::Memory => Users::Processes(stalls.page_faults(number)),
                Role::Disk | Role::Sink => Users::One(user.clone()),
            };
            let device = Device::new(number, role, volume, users, self.fault_policy(on_fault));
            opened.push((Arc::new(device), ublk_id));
        }

        let (mut disks, mut file, mut sink) = (Vec::new(), None, None);
        for (device, ublk_id) in opened {
            if self.was_fenced() {
                device.set_fault(aenv_blockd_client::protocol::GIVEN_UP.into());
            }
            let mut ublk = None;
            match ublk_id {
                Some(id) => match self.ublk.recover(id, &device).await {
                    Ok(recovered) => ublk = Some(recovered),
                    Err(error) => device.set_fault(describe(&error)),
                },
                None if fuse_id != self.fuse.id() => {
                    device.set_fault("its FUSE connection was lost with aenv-blockd".into())
                }
                None if device.role != Role::Memory => self.fuse.publish(&device),
                None => {}
            }
            match device.role {
                Role::Disk => disks.push(Disk { device, ublk }),
                Role::Memory => file = Some(self.recovered_memory_file(memory_source, device)),
                Role::Sink => sink = Some(device),
            }
        }
        let memory = file.zip(sink).map(|(file, sink)| Memory::new(file, sink));
        Ok(Some(Attachment {
            fuse_id,
            owner,
            on_fault,
            user,
            disks,
            memory,
            recorded: Mutex::new(Some(named)),
        }))
    }

    /// Users of one snapshot normally share a number, but each must get back exactly the one that it had.
    fn recovered_memory_file(&self, source: Option<SnapshotId>, device: Arc<Device>) -> Arc<MemoryFile> {
        let shared = self.memory_file(source, || device.clone());
        if shared.device.number == device.number { shared } else { self.memory_file(None, || device) }
    }
}
