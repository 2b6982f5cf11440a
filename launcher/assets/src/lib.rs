//! What a host needs besides aenv's own programs: the guest kernel, the initramfs, the root filesystem of
//! the `base` template, and Firecracker.
//!
//! These are made once per machine and shared by every `AENV_HOME` on it. Each has an `ensure_*` method
//! that makes it if it is missing, and a lookup that only reads a few small files. All calls block.
//!
//! ```text
//! /var/cache/aenv/
//!     kernel-v1/            vmlinuz, vmlinux, release, lib/modules/RELEASE/, bin/{busybox,bash}
//!     initramfs-KEY/        initramfs.cpio
//!     base-v1/              rootfs.tar
//!     firecracker-v1.16.1/  firecracker, jailer
//! ```
//!
//! A folder appears whole, with its `digest` file, and never changes afterwards. The suffix of its name
//! changes whenever its recipe does. To get a newer kernel or base, delete the folder.

mod base;
mod bootstrap;
mod cpio;
mod error;
mod firecracker;
mod initramfs;
mod kernel;
mod modules;
mod own_kernel;
mod shelf;

use std::path::{Path, PathBuf};

pub use error::{Error, Result};
pub use firecracker::{FIRECRACKER_RELEASES, FIRECRACKER_VERSION, Firecracker};
pub use kernel::Kernel;

use shelf::Shelf;

/// Where the assets are kept unless told otherwise.
pub const DEFAULT_DIR: &str = "/var/cache/aenv";

/// One file, and a digest that changes whenever its content does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Asset {
    pub path: PathBuf,
    /// BLAKE3, in hex.
    pub digest: String,
}

/// This machine's assets.
#[derive(Clone, Debug)]
pub struct Assets {
    shelf: Shelf,
    mirrors: Vec<String>,
}

impl Assets {
    /// Touches nothing; `dir` is created by the first `ensure_*` that has work to do.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { shelf: Shelf::new(dir.into()), mirrors: Vec::new() }
    }

    /// Replaces mmdebstrap's default Debian mirrors. Each is a URL or a `deb …` line. The kernel comes from
    /// `bookworm-security`, so name that too. The `base` image keeps the list as its apt sources.
    pub fn with_mirrors(mut self, mirrors: Vec<String>) -> Self {
        self.mirrors = mirrors;
        self
    }

    pub fn dir(&self) -> &Path {
        self.shelf.dir()
    }
}

impl Default for Assets {
    fn default() -> Self {
        Self::new(DEFAULT_DIR)
    }
}
