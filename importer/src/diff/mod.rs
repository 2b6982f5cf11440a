//! Lists the files that differ between two stored disks, with nothing mounted or run.
//!
//! Both trees are walked side by side. No part of one can be skipped: a block may change with no trace in its
//! inode, and only the inodes say whose a block is. So the metadata is read, once where the disks share it. A
//! file's content is read only where the layers' indexes do not lead to the same bytes of the same chunk.

mod compare;
mod walk;

use aenv_registry_cache::{Disk, Registry};
use serde::Serialize;

use crate::error::blocking;
use crate::ext4::read::{self, Manner, ReadAt, Volume};
use crate::stored_disk::StoredDisk;
use crate::{Error, Result};

/// Smaller than an export's, since most of what lies around a directory is of no interest.
const WINDOW_SIZE: u64 = 128 << 10;
/// Reading may take so many times the data of both disks, and so much besides.
const ALLOWED_PASSES: u64 = 16;
const LEAST_ALLOWANCE: u64 = 8 << 30;

#[derive(Debug, thiserror::Error)]
pub enum DiffError {
    #[error("cannot read {path:?} on the {side} disk")]
    Read { side: &'static str, path: String, source: read::Error },
    #[error("the trees have {0}; compare a part of them at a time")]
    Limit(&'static str),
}

#[derive(Clone, Debug)]
pub struct DiffOptions {
    /// Only this path and what is under it. No symlink is followed on the way.
    pub path: Vec<u8>,
    /// The most changes to list.
    pub limit: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Diff {
    /// Sorted by the bytes of their paths.
    pub changes: Vec<Change>,
    /// Whether there are more.
    pub truncated: bool,
}

/// The type and size are those on the new disk, unless the file was removed.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    /// Absolute.
    pub path: Vec<u8>,
    pub kind: ChangeKind,
    pub file_type: FileType,
    /// Of a file's content or a symlink's target, and else 0.
    pub size: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Added,
    Removed,
    Modified(Vec<Aspect>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileType {
    File,
    Directory,
    Symlink,
    Other,
}

/// Times, link counts and inode numbers are not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Aspect {
    /// A file's bytes, or a device's numbers.
    Content,
    Mode,
    Owner,
    Type,
    Target,
    Xattrs,
}

/// It writes nothing to the store.
pub async fn diff(registry: &Registry, old: &Disk, new: &Disk, options: DiffOptions) -> Result<Diff> {
    let names = options.path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let prefix: Vec<Vec<u8>> = names.map(Vec::from).collect();
    if prefix.iter().any(|name| name == b"..") {
        return Err(Error::Invalid("the path to compare must not have `..` in it".into()));
    }
    let (old, new) = futures::try_join!(StoredDisk::open(registry, old), StoredDisk::open(registry, new))?;
    blocking(move || {
        let data = [&old, &new].into_iter().flat_map(|disk| disk.stack.data_ranges());
        let data = data.fold(0u64, |sum, range| sum.saturating_add(range.end - range.start));
        let allowance = data.saturating_mul(ALLOWED_PASSES).saturating_add(LEAST_ALLOWANCE);
        Ok(diff_disks([(&old, old.size), (&new, new.size)], allowance, &prefix, options.limit)?)
    })
    .await
}

/// Takes the old disk and the new one, each with its size.
pub(crate) fn diff_disks(
    disks: [(&dyn ReadAt, u64); 2],
    allowance: u64,
    prefix: &[Vec<u8>],
    limit: usize,
) -> std::result::Result<Diff, DiffError> {
    let open = |side: usize| {
        let (disk, size) = disks[side];
        Volume::open(disk, size, Manner { window_size: WINDOW_SIZE, allowance })
            .map_err(|error| compare::Failure { side, error }.at(b"/"))
    };
    walk::changes(compare::Pair::new([open(0)?, open(1)?]), prefix, limit)
}
