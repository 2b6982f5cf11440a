//! What can go wrong in the daemon, and how a client is told.

use std::io;
use std::path::PathBuf;

use aenv_blockd_client::{Refusal, RefusalKind};
use aenv_registry_cache::cache::ControlError;
use aenv_registry_cache::{SnapshotId, describe};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
    #[error(transparent)]
    Volume(#[from] aenv_snapshotter::Error),
    #[error(transparent)]
    Cache(ControlError),
    #[error("cannot use {path}")]
    File { path: PathBuf, source: io::Error },
    #[error("cannot {action}")]
    System { action: &'static str, source: io::Error },
    #[error("cannot share chunks with peers")]
    Sharing(#[from] aenv_transport::Error),
    #[error("another aenv-blockd still holds {0}")]
    Locked(PathBuf),
    #[error("ublk was asked for, but {0}")]
    NoUblk(String),
    #[error("this kernel allows no more ublk devices; end some sandboxes, or set AENV_FRONT_END=fuse")]
    DeviceLimit,
    #[error("{0:?} has no devices")]
    UnknownOwner(String),
    #[error("the snapshot {0} has no {1}")]
    Lacks(SnapshotId, &'static str),
    #[error("the devices have had a storage fault: {0}")]
    Faulted(String),
    #[error("{} MiB of captures are waiting for the store, and the bound is {} MiB (AENV_BACKLOG_SIZE)", .bytes >> 20, .bound >> 20)]
    Backlog { bytes: u64, bound: u64 },
    #[error("{0}")]
    BadRequest(String),
}

impl Error {
    pub fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::File { path: path.into(), source }
    }

    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }
}

impl From<ControlError> for Error {
    fn from(error: ControlError) -> Self {
        match error {
            ControlError::Store(error) => Self::Store(error),
            error => Self::Cache(error),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use aenv_registry_cache::Error::{Name, Unavailable, UnknownName, UnknownSnapshot};
        let kind = match &error {
            Error::UnknownOwner(_)
            | Error::Store(UnknownSnapshot(_) | UnknownName(_))
            | Error::Cache(ControlError::NotPinned(_)) => RefusalKind::NotFound,
            Error::Store(Name(_)) | Error::Cache(ControlError::Bound(_)) => RefusalKind::Invalid,
            Error::Cache(ControlError::PastBound { .. } | ControlError::Pinned(_)) => RefusalKind::Pinned,
            Error::Backlog { .. }
            | Error::Store(Unavailable { .. })
            | Error::Volume(aenv_snapshotter::Error::Store(Unavailable { .. })) => {
                RefusalKind::StoreUnavailable
            }
            _ if is_disk_full(&error) => RefusalKind::DiskFull,
            _ => RefusalKind::Failed,
        };
        Self { kind, message: describe(&error) }
    }
}

pub fn is_disk_full(error: &(dyn std::error::Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let is_full =
        |error: &io::Error| matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    causes.any(|cause| cause.downcast_ref().is_some_and(is_full))
}

/// Runs work that blocks on a thread meant for it.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(aenv_registry_cache::Error::from)?
}
