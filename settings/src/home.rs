//! Who owns what inside `AENV_HOME`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
}

impl Home {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn default_store(&self) -> PathBuf {
        self.root.join("store")
    }

    /// blockd's cache, writable layers, device table, sockets and FUSE mount.
    pub fn blockd(&self) -> PathBuf {
        self.root.join("blockd")
    }

    /// The server's sandbox records, namespaces and jails.
    pub fn server(&self) -> PathBuf {
        self.root.join("server")
    }

    pub fn api_key(&self) -> PathBuf {
        self.root.join("api-key")
    }

    /// Creates the home, and in it a folder that only its owner can enter.
    pub fn create_private(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(&self.root)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder)
    }
}

/// A name for a Unix socket that fits the kernel's 107 bytes however deep its folder lies.
#[derive(Debug)]
pub struct SocketPath {
    short: PathBuf,
    _folder: File,
}

impl SocketPath {
    pub fn new(folder: &Path, name: &str) -> io::Result<Self> {
        let folder = File::open(folder)?;
        Ok(Self { short: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(), _folder: folder })
    }

    /// Removes a socket that a dead process left, so that the name can be bound again.
    pub fn clear(&self) -> io::Result<()> {
        fs::remove_file(&self.short).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        })
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.short
    }
}
