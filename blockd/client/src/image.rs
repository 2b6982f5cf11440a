//! Disks that are served to a person, and making an image of what was written to one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aenv_registry_cache::{Catalogue, Name, SnapshotId};
use nix::fcntl::OFlag;

use crate::protocol::AttachmentStatus;
use crate::{Attach, Capture, Client, Error, OnFault};

/// An owner is this, the ID of the snapshot that was attached, `-` and a random ID. So blockd, which keeps
/// owners across restarts, remembers what a commit needs without knowing it.
const OWNER_PREFIX: &str = "attach-";

impl Client {
    /// Serves a snapshot's root disk to a person, and returns its path.
    pub async fn attach_image(&self, snapshot: SnapshotId, writable: bool) -> Result<PathBuf, Error> {
        let owner = format!("{OWNER_PREFIX}{snapshot}-{}", SnapshotId::random());
        let attach = Attach {
            owner,
            disks: Some(snapshot),
            more_disks: Vec::new(),
            writable,
            memory: None,
            is_template: false,
            on_fault: OnFault::Fail,
        };
        Ok(self.attach(attach).await?.disks.swap_remove(0))
    }

    /// Undoes [`Self::attach_image`]. A guest's disk is refused.
    pub async fn detach_image(&self, path: &Path) -> Result<(), Error> {
        self.detach(&self.find_image(path).await?.owner).await
    }

    /// Makes a durable image of an attached disk, with the run configuration of the one that was attached,
    /// points `name` at it, and only then detaches the disk. After a failure it can be called again.
    pub async fn commit_image(
        &self,
        path: &Path,
        name: &Name,
        catalogue: &Catalogue,
    ) -> Result<SnapshotId, Error> {
        let AttachmentStatus { owner, writable, disks, .. } = self.find_image(path).await?;
        if !writable {
            return Err(Error::ReadOnly(path.into()));
        }
        let parent = owner.strip_prefix(OWNER_PREFIX).and_then(|ids| ids.split_once('-')?.0.parse().ok());
        let parent = catalogue.snapshot(parent.ok_or_else(|| Error::NotAttached(path.into()))?).await?;
        let claim = claim(&disks[0])?;

        let id = SnapshotId::random();
        let (parent, config) = (Some(parent.id), parent.config);
        let (memory, is_clean, checkpoint) = (None, false, None);
        self.capture(Capture { owner: owner.clone(), id, parent, config, memory, is_clean, checkpoint })
            .await?;
        let publish = async {
            self.await_durable(id).await?;
            Ok::<_, Error>(catalogue.set_name(name, id).await?)
        };
        // Also after a failure, or blockd would keep a snapshot that nothing will name. The disk has the writes.
        publish.await.and(self.release(id).await)?;
        // A block device is not removed while it is open.
        drop(claim);
        self.detach(&owner).await.map(|()| id)
    }

    async fn find_image(&self, path: &Path) -> Result<AttachmentStatus, Error> {
        // First, since it starts a blockd that has died, and until then a look at its files would hang.
        let mut attachments = self.status().await?.attachments.into_iter();
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let found = attachments.find(|it| it.on_fault == OnFault::Fail && it.disks.contains(&real));
        found.ok_or_else(|| Error::NotAttached(path.into()))
    }
}

/// Refuses a disk of which the kernel may hold unwritten changes. A block device cannot be mounted while the
/// result is held.
fn claim(disk: &Path) -> Result<Option<File>, Error> {
    if let Some(device) = loop_device_over(disk) {
        return Err(Error::InUse { path: disk.into(), by: format!("the loop device {}", device.display()) });
    }
    let open = || {
        let is_device = fs::metadata(disk)?.file_type().is_block_device();
        is_device
            .then(|| File::options().read(true).custom_flags(OFlag::O_EXCL.bits()).open(disk))
            .transpose()
    };
    open().map_err(|source| match source.kind() {
        io::ErrorKind::ResourceBusy => Error::InUse { path: disk.into(), by: "a mount".into() },
        _ => Error::Open { path: disk.into(), source },
    })
}

/// A disk that is served as a file can be mounted only through one of these.
fn loop_device_over(disk: &Path) -> Option<PathBuf> {
    let mut devices = fs::read_dir("/sys/block").ok()?.flatten();
    let over = devices.find(|device| {
        let backing = fs::read_to_string(device.path().join("loop/backing_file"));
        backing.is_ok_and(|backing| Path::new(backing.trim_end_matches('\n')) == disk)
    })?;
    Some(Path::new("/dev").join(over.file_name()))
}
