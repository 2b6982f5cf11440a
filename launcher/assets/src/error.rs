//! Why an asset could not be made or found. Each message carries the remedy.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{what} is not in {}; run `aenv-server setup`", dir.display())]
    Missing { what: &'static str, dir: PathBuf },

    #[error("cannot {action} {}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    #[error("mmdebstrap is not installed; run `apt-get install mmdebstrap debian-archive-keyring`")]
    NoMmdebstrap,

    #[error("mmdebstrap failed ({status}); check that a Debian mirror can be reached. It said:\n{log}")]
    Bootstrap { status: ExitStatus, log: String },

    #[error("Debian's packages are not laid out as expected: {0}")]
    Package(String),

    #[error("{} cannot be the guest's init: {reason}; install aenv again, or build it with `make`", path.display())]
    UnfitInit { path: PathBuf, reason: &'static str },

    #[error("{} is not an ELF image; a guest kernel must be the uncompressed vmlinux", .0.display())]
    UnfitKernel(PathBuf),

    #[error("cannot download {url}; try again, or put `firecracker` and `jailer` on PATH")]
    Download { url: String, source: Box<dyn std::error::Error + Send + Sync> },

    #[error("{url} has SHA-256 {actual}, but {expected} is published; nothing was installed")]
    Checksum { url: String, expected: String, actual: String },

    #[error("{url} is not what a Firecracker release holds: {reason}")]
    Release { url: String, reason: String },
}

/// Says what was being done to which file.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.to_owned(), source })
    }
}
