//! Why an import or an export failed.

use std::io;
use std::path::PathBuf;

use crate::{ArchiveError, DiffError, FilesystemError, LayerError, TreeError};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the source has no tag {tag:?}; its tags are: {known}")]
    NoSuchTag { tag: String, known: String },
    #[error("the image is for {0}, and sandboxes run linux/amd64")]
    Platform(String),
    #[error("the image needs a name; give it one")]
    Unnamed(#[source] aenv_registry_cache::NameError),

    #[error("cannot read {what}")]
    Read { what: String, source: io::Error },
    #[error("{what} is not valid")]
    Document { what: &'static str, source: serde_json::Error },
    #[error("cannot read {}", path.display())]
    Archive { path: PathBuf, source: ArchiveError },
    /// From a registry, or a wrong digest from any source.
    #[error(transparent)]
    Oci(#[from] aenv_oci::Error),
    #[error(
        "{what} ({digest}) is {}: it should have {expected} bytes; get the image again",
        if actual < expected { format!("cut short at {actual} bytes") } else { "too long".into() }
    )]
    Size { what: &'static str, digest: String, expected: u64, actual: u64 },
    #[error("cannot convert {layer}")]
    Layer { layer: String, source: LayerError },
    #[error(transparent)]
    DiskSize(FilesystemError),

    #[error(transparent)]
    Overlaybd(#[from] crate::overlaybd::Error),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Diff(#[from] DiffError),
    #[error("cannot write {}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
}

/// Runs blocking work off the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(aenv_registry_cache::Error::from)?
}
