//! blockd's folder in `AENV_HOME`, which one daemon at a time holds.

use std::fs::{self, File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aenv_settings::Home;

use crate::error::{Error, Result};

const ATTACHMENTS: &str = "attachments";
const CAPTURES: &str = "captures";
const KEPT: &str = "snapshots";
const MOUNT: &str = "devices";
/// A daemon that was killed holds the lock until the kernel has torn down its rings.
const LOCK_WAIT: Duration = Duration::from_secs(20);

pub struct Folder {
    path: PathBuf,
    _lock: File,
    is_synced: AtomicBool,
}

impl Folder {
    pub async fn lock(home: &Home) -> Result<Self> {
        let open = || {
            home.create_private(&home.blockd())?;
            let path = home.blockd().canonicalize()?;
            [ATTACHMENTS, CAPTURES, KEPT].iter().try_for_each(|name| fs::create_dir_all(path.join(name)))?;
            Ok((File::create(path.join("lock"))?, path))
        };
        let (lock, path) = open().map_err(Error::file(home.blockd()))?;
        let deadline = tokio::time::Instant::now() + LOCK_WAIT;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock: lock, is_synced: false.into() }),
                Err(TryLockError::Error(error)) => return Err(Error::file(path)(error)),
                Err(_) if tokio::time::Instant::now() > deadline => return Err(Error::Locked(path)),
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn cache(&self) -> PathBuf {
        self.path.join("cache")
    }

    pub fn kept_records(&self) -> PathBuf {
        self.path.join("records")
    }

    pub fn deltas(&self) -> PathBuf {
        self.path.join("deltas")
    }

    pub fn attachments(&self) -> PathBuf {
        self.path.join(ATTACHMENTS)
    }

    pub fn captures(&self) -> PathBuf {
        self.path.join(CAPTURES)
    }

    pub fn kept(&self) -> PathBuf {
        self.path.join(KEPT)
    }

    /// An empty file, from when the node learns that it was fenced until it has joined again.
    pub fn fenced(&self) -> PathBuf {
        self.path.join("fenced")
    }

    pub fn life(&self) -> PathBuf {
        self.path.join("life")
    }

    pub fn stalls(&self) -> PathBuf {
        self.path.join("stalls")
    }

    pub fn identity(&self) -> PathBuf {
        self.path.join("node")
    }

    pub fn mount(&self) -> PathBuf {
        self.path.join(MOUNT)
    }

    /// Marks this home's ublk devices among the machine's, even those that a crash left unrecorded.
    pub fn ublk_tag(&self) -> u64 {
        let hash = blake3::hash(self.path.as_os_str().as_bytes());
        u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }

    /// Waits until the folder and the folders in it are on the disk, without which nothing in them is.
    pub fn sync_layout(&self) -> Result<()> {
        if !self.is_synced.load(Relaxed) {
            self.path.ancestors().take(2).try_for_each(sync)?;
            self.is_synced.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn clear_attachments(&self) -> Result<()> {
        list(&self.attachments())?.iter().try_for_each(|path| remove(path))
    }
}

pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    entries.map_err(Error::file(folder))
}

/// Removing what is not there succeeds.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(Error::file(path)(error)),
        _ => Ok(()),
    }
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::file(path))
}
