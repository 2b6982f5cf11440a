//! The cache's index: a hash table of fixed size in a file, used in place.
//!
//! ```text
//! page 0   an "AENVCIDX" record: the cache's bound (8)
//! then     buckets of 16 entries: bytes 8 to 15 of the key (8), address (8)
//! ```
//!
//! An entry is only a hint, since slots prove themselves. So the file is never synced, read at start-up or
//! cleaned: an entry whose segment is gone counts as free, and a full bucket forgets its oldest.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::{Address, Key};
use crate::format::{Format, FormatError};

const INDEX: Format = Format { name: "cache", magic: *b"AENVCIDX", version: 1 };
const PAGE_SIZE: u64 = 4096;
const ENTRY_SIZE: usize = 16;
const BUCKET_SIZE: usize = 16 * ENTRY_SIZE;
/// An entry for each 4 KiB, the smallest chunk, so buckets seldom fill. That is 0.4% of the cache.
const BYTES_PER_ENTRY: u64 = 4096;

/// What [`Index::open`] found.
#[derive(PartialEq, Eq)]
pub enum Contents {
    Kept,
    /// There was no index for this bound, so any segments are of no use.
    New,
}

#[derive(Debug)]
pub struct Index {
    file: File,
    buckets: u64,
}

impl Index {
    pub fn file_size(bound: u64) -> u64 {
        PAGE_SIZE + (bound / BYTES_PER_ENTRY * ENTRY_SIZE as u64).next_multiple_of(PAGE_SIZE)
    }

    pub fn open(path: &Path, bound: u64) -> io::Result<(Self, Contents)> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let header = INDEX.seal(&bound.to_le_bytes());
        let mut found = vec![0; header.len()];
        let _ = file.read_exact_at(&mut found, 0);
        if let Err(newer @ FormatError::Newer { .. }) = INDEX.open(&found) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, newer));
        }
        let contents = if found == header { Contents::Kept } else { Contents::New };
        if contents == Contents::New {
            file.set_len(0)?;
            file.write_all_at(&header, 0)?;
        }
        let size = Self::file_size(bound);
        file.set_len(size)?;
        Ok((Self { file, buckets: (size - PAGE_SIZE) / BUCKET_SIZE as u64 }, contents))
    }

    pub fn get(&self, key: &Key) -> Option<Address> {
        self.bucket(key).1.into_iter().find(|(tag, _)| *tag == tag_of(key)).map(|(_, address)| address)
    }

    /// Only one thread may call this at a time.
    pub fn put(&self, key: &Key, address: Address, is_live: impl Fn(Address) -> bool) -> io::Result<()> {
        let (position, entries) = self.bucket(key);
        let worth =
            |(tag, address): &(u64, Address)| (*tag != tag_of(key), is_live(*address), address.segment);
        let (place, _) =
            entries.iter().enumerate().min_by_key(|(_, entry)| worth(entry)).expect("16 entries");
        let entry = [tag_of(key).to_le_bytes(), u64::from(address).to_le_bytes()];
        self.file.write_all_at(entry.as_flattened(), position + (place * ENTRY_SIZE) as u64)
    }

    /// A bucket that cannot be read is an empty one.
    fn bucket(&self, key: &Key) -> (u64, [(u64, Address); BUCKET_SIZE / ENTRY_SIZE]) {
        let position = PAGE_SIZE + word(key, 0) % self.buckets * BUCKET_SIZE as u64;
        let mut bytes = [0; BUCKET_SIZE];
        let _ = self.file.read_exact_at(&mut bytes, position);
        (position, std::array::from_fn(|n| (word(&bytes, 2 * n), word(&bytes, 2 * n + 1).into())))
    }
}

fn tag_of(key: &Key) -> u64 {
    word(key, 1)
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
        let path = dir.path().join("index");
        let (index, _) = Index::open(&path, 1 << 20).unwrap();
        index.put(&[1; 32], Address { segment: 2, slot: 3 }, |_| false).unwrap();
        let bytes = std::fs::read(&path).unwrap();
        assert_eq!(bytes[..20], *b"AENVCIDX\x01\0\0\0\0\0\x10\0\0\0\0\0");
        assert_eq!(bytes[4096 + 256..][..16], [1, 1, 1, 1, 1, 1, 1, 1, 3, 0, 0, 0, 2, 0, 0, 0]);
    }
}
