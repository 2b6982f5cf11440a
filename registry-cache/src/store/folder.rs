//! A folder that behaves as S3 does where `object_store`'s own does not: it has conditional updates, and it
//! lists in order.
//!
//! Whoever replaces or deletes a file holds `flock` on it meanwhile, which makes a comparison and the write
//! that depends on it one step. The kernel lets go of the lock when its process dies.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::stream::{BoxStream, StreamExt};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::walk;

/// A lock is held for one small write. Longer means that its holder has been stopped.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);
/// Such an object is not left in the host's memory, since a node has its bytes in its own cache.
const LARGE: usize = 64 << 10;

/// Whether a write waits for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Synced,
    /// For filling a folder in bulk. A power cut may damage it.
    Unsynced,
}

#[derive(Clone, Debug)]
pub struct Folder {
    root: Arc<PathBuf>,
    files: Arc<LocalFileSystem>,
}

impl Folder {
    pub fn open(root: PathBuf, durability: Durability) -> io::Result<Self> {
        if !root.is_dir() {
            fs::create_dir_all(&root)?;
            // It holds guests' memory, so it is closed to others. All that is made in it keeps its group.
            fs::set_permissions(&root, Permissions::from_mode(0o2770))?;
        }
        let files = LocalFileSystem::new_with_prefix(&root)?.with_fsync(durability == Durability::Synced);
        Ok(Self { root: root.into(), files: files.into() })
    }

    /// What a conditional update must give as its version. A file's times are too coarse to serve.
    pub fn version_of(bytes: &[u8]) -> String {
        blake3::hash(bytes).to_string()
    }

    /// `None` if there is no such file.
    async fn lock(&self, location: &Path) -> Result<Option<File>> {
        let (path, deadline) = (self.files.path_to_filesystem(location)?, Instant::now() + LOCK_PATIENCE);
        loop {
            match try_lock(&path) {
                Ok(Some(file)) => return Ok(Some(file)),
                Ok(None) if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(1)).await,
                Ok(None) => return Err(failed(format!("a stopped process has locked {}", path.display()))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                Err(error) => return Err(failed(format!("cannot lock {}: {error}", path.display()))),
            }
        }
    }

    async fn replace(self, location: Path, payload: PutPayload, mode: PutMode) -> Result<PutResult> {
        let lock = self.lock(&location).await?;
        if let PutMode::Update(expected) = mode {
            let found = match lock {
                Some(_) => Some(Self::version_of(&self.files.get(&location).await?.bytes().await?)),
                None => None,
            };
            if found.is_none() || found != expected.version {
                return Err(Error::Precondition { path: location.into(), source: "it has changed".into() });
            }
        }
        self.files.put(&location, payload).await
    }

    async fn remove(self, location: Path) -> Result<Path> {
        let _lock = self.lock(&location).await?;
        self.files.delete(&location).await.map(|()| location)
    }
}

/// `None` means: try again.
fn try_lock(path: &std::path::Path) -> io::Result<Option<File>> {
    // NFS locks only a file that is open for writing.
    let file = File::options().read(true).write(true).open(path).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => File::open(path),
        _ => Err(error),
    })?;
    match file.try_lock() {
        // The last holder may have put another file in its place.
        Ok(()) => Ok((file.metadata()?.ino() == fs::metadata(path)?.ino()).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(super) fn failed(cause: String) -> Error {
    Error::Generic { store: "folder", source: cause.into() }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

// Locked work runs as a task of its own, so that a caller who gives up cannot free the lock before the write.
#[async_trait::async_trait]
impl ObjectStore for Folder {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let is_large = payload.content_length() >= LARGE;
        let written = match options.mode {
            PutMode::Create => self.files.put_opts(location, payload, options).await,
            mode => tokio::spawn(self.clone().replace(location.clone(), payload, mode)).await?,
        };
        if is_large && let Ok(path) = self.files.path_to_filesystem(location) {
            tokio::task::spawn_blocking(move || {
                File::open(path)
                    .map(|file| posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED))
            });
        }
        written
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.files.put_multipart_opts(location, options).await
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.files.get_opts(location, options).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let folder = self.clone();
        let remove = move |location: Result<Path>| {
            let folder = folder.clone();
            async move { tokio::spawn(folder.remove(location?)).await? }
        };
        locations.then(remove).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_with_offset(prefix, &Path::default())
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        walk::in_order(self.root.clone(), prefix.map_or("", Path::as_ref), offset.to_string())
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.files.copy_opts(from, to, options).await
    }
}
