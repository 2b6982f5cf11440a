//! Why an overlaybd image was not imported or exported.

use std::path::{Path, PathBuf};

use aenv_overlaybd::{ReadError, StackError, WriteError};

use crate::MAX_DISK_SIZE;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the image is in turboOCI form, which is not supported; import the ordinary image that it indexes"
    )]
    TurboOci,
    #[error("the image holds a filesystem of type {0:?}, and sandboxes mount only ext4")]
    Filesystem(String),
    #[error("the image's disk has {0} bytes, and the limit is {MAX_DISK_SIZE}")]
    DiskSize(u64),
    #[error("cannot stack the overlaybd layers")]
    Stack(#[from] StackError),
    #[error("cannot read {layer}")]
    Read { layer: String, source: ReadError },

    #[error("{} is not empty; name a new folder", .0.display())]
    NotEmpty(PathBuf),
    #[error("cannot write in {}", folder.display())]
    Write { folder: PathBuf, source: WriteError },

    #[error(transparent)]
    Registry(#[from] aenv_oci::Error),
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
}

impl Error {
    pub(super) fn read<E: Into<ReadError>>(layer: &str) -> impl Fn(E) -> Self {
        move |source| Self::Read { layer: layer.into(), source: source.into() }
    }

    pub(super) fn write<E: Into<WriteError>>(folder: &Path) -> impl Fn(E) -> Self {
        move |source| Self::Write { folder: folder.into(), source: source.into() }
    }
}

/// Runs blocking work off the runtime's own threads.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(aenv_registry_cache::Error::from)?
}
