//! The cache's index: a hash table of fixed size in a file, used in place.
//!
//! ```text
//! page 0   an "AENVCIDX" record: the configured bound (8), the bound in force (8)
//! then     buckets of 16 entries: the key's first bytes (8), address (8)
//! ```
//!
//! An entry is only a hint, since slots prove themselves. So the file is never synced, read at start-up or
//! cleaned: an entry whose segment is gone counts as free, and a full bucket forgets its least valuable.
//! Buckets are in the order of their tags, so a table of another size can be written in one pass.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use aenv_overlaybd::Warmth;
use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{Whence, lseek};

use super::{Address, Tag};
use crate::format::{Format, FormatError};

const INDEX: Format = Format { name: "cache", magic: *b"AENVCIDX", version: 1 };
const HEADER_SIZE: usize = 44;
const PAGE_SIZE: u64 = 4096;
const ENTRY_SIZE: usize = 16;
const WAYS: usize = 16;
const BUCKET_SIZE: usize = WAYS * ENTRY_SIZE;
/// An entry for each 4 KiB, the smallest chunk, so buckets seldom fill. That is 0.4% of the cache.
const BYTES_PER_ENTRY: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// What the settings said when `current` was chosen.
    pub configured: u64,
    pub current: u64,
}

#[derive(Debug)]
pub struct Index {
    file: File,
    buckets: u64,
    pub bounds: Bounds,
    warmth: Warmth,
}

impl Index {
    pub fn file_size(bound: u64) -> u64 {
        PAGE_SIZE + (bound / BYTES_PER_ENTRY * ENTRY_SIZE as u64).next_multiple_of(PAGE_SIZE)
    }

    /// `None` if it is missing or damaged.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let file = match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut header = [0; HEADER_SIZE];
        let _ = file.read_exact_at(&mut header, 0);
        match INDEX.open(&header) {
            Ok(body) => {
                Self::over(file, Bounds { configured: word(body, 0), current: word(body, 1) }).map(Some)
            }
            Err(FormatError::Damaged(_)) => Ok(None),
            Err(newer) => Err(io::Error::new(ErrorKind::Unsupported, newer)),
        }
    }

    pub fn create(path: &Path, bounds: Bounds) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)?;
        let header = INDEX.seal([bounds.configured, bounds.current].map(u64::to_le_bytes).as_flattened());
        match file.write_all_at(&header, 0) {
            // A node must start on a full disk too. Its cache will then be empty after the next start.
            Err(error) if error.kind() != ErrorKind::StorageFull => Err(error),
            _ => Self::over(file, bounds),
        }
    }

    fn over(file: File, bounds: Bounds) -> io::Result<Self> {
        let size = Self::file_size(bounds.current);
        file.set_len(size)?;
        // A bucket's neighbours are of no use, and are often holes.
        let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        Ok(Self { file, buckets: (size - PAGE_SIZE) / BUCKET_SIZE as u64, bounds, warmth: Warmth::default() })
    }

    pub fn cool(&self) {
        self.warmth.cool(&self.file);
    }

    /// Replaces the file at `path` with one for other bounds, which has the entries that are `live`.
    pub fn rebuilt(&self, path: &Path, bounds: Bounds, live: impl Fn(Address) -> bool) -> io::Result<Self> {
        let staged = path.with_extension("new");
        let build = || {
            let new = Self::create(&staged, bounds)?;
            let (mut buffer, mut position) = (vec![0; 64 << 10], PAGE_SIZE as i64);
            // A large cache that is nearly empty has an index that is nearly all holes.
            loop {
                position = match lseek(&self.file, position, Whence::SeekData) {
                    Err(Errno::ENXIO) => break,
                    found => found?,
                };
                let length = self.file.read_at(&mut buffer, position as u64)?;
                position += length.max(1) as i64;
                for entry in buffer[..length].chunks_exact(ENTRY_SIZE) {
                    let address = word(entry, 1);
                    if address != 0 && live(address.into()) {
                        new.put(word(entry, 0), address.into(), |old| u8::from(old.segment != 0))?;
                    }
                }
            }
            fs::rename(&staged, path).map(|()| new)
        };
        build().inspect_err(|_| drop(fs::remove_file(&staged)))
    }

    pub fn get(&self, tag: Tag) -> Option<Address> {
        let found = self.bucket(tag).1.into_iter().find(|(known, _)| *known == tag);
        found.map(|(_, address)| address).filter(|address| address.segment != 0)
    }

    /// Returns where the key was before. Only one thread may call this at a time.
    pub fn put(
        &self,
        tag: Tag,
        address: Address,
        worth: impl Fn(Address) -> u8,
    ) -> io::Result<Option<Address>> {
        let (position, entries) = self.bucket(tag);
        let order = |(known, old): &(Tag, Address)| (*known != tag, worth(*old), old.segment);
        let (place, (known, old)) =
            entries.iter().enumerate().min_by_key(|(_, entry)| order(entry)).expect("a bucket has entries");
        let entry = [tag, address.into()].map(u64::to_le_bytes);
        self.file.write_all_at(entry.as_flattened(), position + (place * ENTRY_SIZE) as u64)?;
        Ok(Some(*old).filter(|old| *known == tag && old.segment != 0))
    }

    pub fn remove(&self, tag: Tag) -> io::Result<()> {
        self.put(tag, 0.into(), |_| 0).map(drop)
    }

    /// A bucket that cannot be read is an empty one.
    fn bucket(&self, tag: Tag) -> (u64, [(Tag, Address); WAYS]) {
        self.warmth.touch();
        let number = ((u128::from(tag) * u128::from(self.buckets)) >> 64) as u64;
        let (position, mut bytes) = (PAGE_SIZE + number * BUCKET_SIZE as u64, [0; BUCKET_SIZE]);
        let _ = self.file.read_exact_at(&mut bytes, position);
        (position, std::array::from_fn(|n| (word(&bytes, 2 * n), word(&bytes, 2 * n + 1).into())))
    }
}

fn word(bytes: &[u8], number: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[number])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let dir = tempfile::tempdir().unwrap();
        let (path, bounds) = (dir.path().join("index"), Bounds { configured: 2 << 20, current: 1 << 20 });
        let index = Index::create(&path, bounds).unwrap();
        index.put(0x1000_0000_0000_0001, Address { segment: 2, slot: 3 }, |_| 0).unwrap();
        let bytes = std::fs::read(&path).unwrap();
        assert_eq!(bytes[..28], *b"AENVCIDX\x01\0\0\0\0\0\x20\0\0\0\0\0\0\0\x10\0\0\0\0\0");
        assert_eq!(bytes[4096 + 256..][..16], [1, 0, 0, 0, 0, 0, 0, 16, 3, 0, 0, 0, 2, 0, 0, 0]);
        assert_eq!(Index::open(&path).unwrap().unwrap().bounds, bounds);
    }
}
