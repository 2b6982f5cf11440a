//! How a file is described to clients.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use super::base_name;
use super::metadata::{self, Metadata};
use crate::users::Accounts;

/// The times that a protobuf timestamp can hold, less a day at each end. Clients fail on any other.
const TIMESTAMP_SECONDS: std::ops::RangeInclusive<i64> = -62_135_510_400..=253_402_128_000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    /// proto3 writes 64-bit numbers as text.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    metadata: Metadata,
}

impl Entry {
    /// A link has the type and mode of its target, if that exists.
    pub fn of(path: &Path, accounts: &Accounts) -> io::Result<Self> {
        let own = fs::symlink_metadata(path)?;
        let (mut followed, mut target) = (own.clone(), None);
        if own.is_symlink() {
            followed = fs::metadata(path).unwrap_or(followed);
            let dangling = |_| fs::read_link(path).map(|target| path.with_file_name(target));
            target = Some(fs::canonicalize(path).or_else(dangling)?.to_string_lossy().into());
        }
        let seconds = own.mtime().clamp(*TIMESTAMP_SECONDS.start(), *TIMESTAMP_SECONDS.end());
        Ok(Self {
            name: base_name(path),
            // Clients drop entries that have no type, so devices, pipes and sockets count as files.
            r#type: match followed.mode() & libc::S_IFMT {
                libc::S_IFDIR => "FILE_TYPE_DIRECTORY",
                libc::S_IFLNK => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            },
            path: path.to_string_lossy().into(),
            size: own.len().to_string(),
            mode: followed.mode() & 0o777,
            permissions: permissions(own.mode()),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: jiff::Timestamp::new(seconds, own.mtime_nsec() as i32)
                .unwrap_or_default()
                .to_string(),
            is_symlink: own.is_symlink(),
            symlink_target: target,
            metadata: metadata::read(path),
        })
    }
}

/// As in `drwxr-xr-x`.
fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(i, letter)| if mode & (0o400 >> i) == 0 { '-' } else { letter });
    std::iter::once(kind).chain(bits).collect()
}
