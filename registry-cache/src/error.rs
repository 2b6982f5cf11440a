//! Errors, sorted by what the caller can do about them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::format::FormatError;
use crate::{MemberId, NameError, SnapshotId};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// It is `Clone` because one failed fetch answers every read that waited for it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the store {url:?} is not valid: {reason}; use file:///dir or s3://bucket/prefix")]
    StoreUrl { url: String, reason: String },
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("the template or image {0:?} does not exist")]
    UnknownName(String),
    #[error("the snapshot {0} does not exist")]
    UnknownSnapshot(SnapshotId),
    #[error("{0} is not a snapshot that was taken of a sandbox; an image goes when its names are deleted")]
    NoCheckpoint(SnapshotId),
    #[error("{length} bytes at {offset} are not whole blocks inside a disk of {disk_size} bytes")]
    OutOfRange { offset: u64, length: u64, disk_size: u64 },

    /// Trying again later may help.
    #[error("cannot {action} the store {store}: {cause}")]
    Unavailable { store: String, action: &'static str, cause: String },
    #[error("cannot read the blob {digest} from {origin}: {cause}")]
    Origin { origin: String, digest: String, cause: String },

    /// Nothing can be stored on top of this blob.
    #[error("{origin} gave a false copy of the blob {digest}: {problem}; import it from another source")]
    FalseOrigin { origin: String, digest: String, problem: String },
    #[error("cannot use the blob {digest}")]
    Blob { digest: String, source: aenv_overlaybd::LayerError },

    /// Something that a record refers to is gone.
    #[error("{key} is missing from the store")]
    Missing { key: String },
    #[error("cannot use {key}")]
    Format { key: String, source: FormatError },

    #[error(
        "the store {store} ignores conditional writes (If-Match and If-None-Match), which aenv needs; use a \
         newer version of its server"
    )]
    Unconditional { store: String },
    #[error(
        "garbage collection gave this process up (as {0}) while it was silent, and may have removed its work; \
         run it again"
    )]
    Fenced(MemberId),

    #[error("cannot use the cache at {path}")]
    Cache { path: PathBuf, source: Arc<io::Error> },
    #[error("the program is shutting down")]
    ShuttingDown,
}

impl Error {
    /// Whether the store answered, and what it has is lost or broken.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Missing { .. }
                | Self::UnknownSnapshot(_)
                | Self::Format { source: FormatError::Damaged(_), .. }
        )
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Self::ShuttingDown,
        }
    }
}

/// An error and its causes on one line, leaving out those that their parent already quotes.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
