//! One file of the cache: blocks that carry their own identity and checksum.
//!
//! ```text
//! "AENVCSEG", version (4), then slots of 4144 bytes:
//!   block (4096), key (32), the block's number in its entry (4), the entry's blocks (4), XXH3 of all that (8)
//! ```

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64;

use super::Key;
use crate::BLOCK;
use crate::format::Format;

const SEGMENT: Format = Format { name: "cache segment", magic: *b"AENVCSEG", version: 1 };
const HEADER_SIZE: u64 = 12;
pub const SLOT_SIZE: usize = BLOCK + 48;

/// A slot whose checksum is right.
pub struct Slot<'a> {
    pub block: &'a [u8],
    pub key: Key,
    pub number: u32,
    pub count: u32,
}

impl<'a> Slot<'a> {
    pub fn check(bytes: &'a [u8]) -> Option<Self> {
        let (covered, checksum) = bytes.split_last_chunk()?;
        let (block, trailer) = covered.split_at_checked(BLOCK)?;
        let (key, numbers) = trailer.split_first_chunk()?;
        let (number, count) =
            (u32::from_le_bytes(*numbers.first_chunk()?), u32::from_le_bytes(*numbers.last_chunk()?));
        (xxh3_64(covered) == u64::from_le_bytes(*checksum)).then_some(Self {
            block,
            key: *key,
            number,
            count,
        })
    }
}

/// The slots for an entry of whole blocks.
pub fn encode_slots(key: Key, blocks: &[u8]) -> Vec<u8> {
    let count = (blocks.len() / BLOCK) as u32;
    let mut slots = Vec::with_capacity(count as usize * SLOT_SIZE);
    for (number, block) in (0..count).zip(blocks.chunks_exact(BLOCK)) {
        let start = slots.len();
        for field in [block, &key, &number.to_le_bytes(), &count.to_le_bytes()] {
            slots.extend_from_slice(field);
        }
        slots.extend_from_slice(&xxh3_64(&slots[start..]).to_le_bytes());
    }
    slots
}

#[derive(Debug)]
pub struct Segment {
    pub number: u32,
    path: PathBuf,
    /// Opened on first use, so that starting does not take longer with a larger cache.
    file: OnceLock<Option<File>>,
    /// One bit a slot: read since the segment was last considered for eviction.
    used: Box<[AtomicU64]>,
}

impl Segment {
    pub fn existing(number: u32, path: PathBuf, capacity: u32) -> Self {
        let used = (0..capacity.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Self { number, path, file: OnceLock::new(), used }
    }

    pub fn create(number: u32, path: PathBuf, capacity: u32) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let header = file.write_all_at(&SEGMENT.header(), 0);
        let segment = Self { file: OnceLock::from(Some(file)), ..Self::existing(number, path, capacity) };
        header.inspect_err(|_| segment.destroy()).map(|()| segment)
    }

    pub fn position(slot: u32) -> u64 {
        HEADER_SIZE + u64::from(slot) * SLOT_SIZE as u64
    }

    pub fn file(&self) -> Option<&File> {
        self.file.get_or_init(|| File::options().read(true).write(true).open(&self.path).ok()).as_ref()
    }

    /// How many whole slots the file holds.
    pub fn filled(&self) -> Option<u32> {
        let length = self.file()?.metadata().ok()?.len().checked_sub(HEADER_SIZE)?;
        u32::try_from(length / SLOT_SIZE as u64).ok()
    }

    pub fn read(&self, first: u32, count: u32) -> Option<Vec<u8>> {
        let mut slots = vec![0; count as usize * SLOT_SIZE];
        self.file()?.read_exact_at(&mut slots, Self::position(first)).ok().map(|()| slots)
    }

    pub fn write(&self, first: u32, slots: &[u8]) -> io::Result<()> {
        self.file().ok_or(io::ErrorKind::NotFound)?.write_all_at(slots, Self::position(first))
    }

    pub fn mark_used(&self, slots: Range<u32>) {
        // Looking first keeps the readers of a hot chunk from passing a cache line around.
        if !self.is_used(slots.start) {
            for slot in slots {
                self.used.get(slot as usize / 64).map(|word| word.fetch_or(1 << (slot % 64), Relaxed));
            }
        }
    }

    fn is_used(&self, slot: u32) -> bool {
        self.used.get(slot as usize / 64).is_some_and(|word| word.load(Relaxed) & (1 << (slot % 64)) != 0)
    }

    /// The ascending slots that were read, which are then forgotten.
    pub fn take_used(&self) -> Vec<u32> {
        let words = (0u32..).step_by(64).zip(self.used.iter().map(|word| word.swap(0, Relaxed)));
        words
            .flat_map(|(base, word)| {
                (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| base + bit)
            })
            .collect()
    }

    /// Frees the space at once, even if a reader still has the file open; that reader just misses.
    pub fn destroy(&self) {
        if let Some(Some(file)) = self.file.get() {
            let _ = file.set_len(0);
        }
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slots_bytes_are_pinned() {
        let slots = encode_slots([3; 32], &[7; 2 * BLOCK]);
        assert_eq!(hex::encode(&slots[2 * SLOT_SIZE - 16..]), "01000000020000000578de429eca345b");
        let slot = Slot::check(&slots[SLOT_SIZE..]).unwrap();
        assert_eq!((slot.block, slot.key, slot.number, slot.count), (&[7; BLOCK][..], [3; 32], 1, 2));
    }
}
