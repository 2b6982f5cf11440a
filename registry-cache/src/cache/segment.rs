//! One file of the cache: blocks that carry their own identity and checksum.
//!
//! ```text
//! "AENVCSEG", version (4), then slots of 4144 bytes:
//!   block (4096), key (32), the block's number in its entry (4), the entry's blocks (4), XXH3 of all that (8)
//! ```
//!
//! The file's name is its number and its [`Class`].

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use aenv_overlaybd::Warmth;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::RwLock;
use xxhash_rust::xxh3::xxh3_64;

use super::marks::Marks;
use super::{Common, Key};
use crate::format::Format;
use crate::{BLOCK, MAX_CHUNK_SIZE};

const SEGMENT: Format = Format { name: "cache segment", magic: *b"AENVCSEG", version: 1 };
const HEADER_SIZE: u64 = 12;
pub const SLOT_SIZE: usize = BLOCK + 48;
pub const MAX_SLOTS: u32 = 8192;
pub const MAX_ENTRY_SLOTS: u32 = (MAX_CHUNK_SIZE / BLOCK) as u32;
/// Allowed for each file's rounding, extent tree and directory entry.
pub const FILE_OVERHEAD: u64 = 16 << 10;

/// Which queue a segment is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Where entries start.
    Trial,
    /// Entries that were read more than once.
    Proven,
    Pinned,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Trial, Self::Proven, Self::Pinned];

    fn extension(self) -> &'static str {
        ["trial", "proven", "pinned"][self as usize]
    }

    pub fn path(self, folder: &Path, number: u32) -> PathBuf {
        folder.join(format!("{number:08x}.{}", self.extension()))
    }

    /// The inverse of [`Self::path`].
    pub fn parse(path: &Path) -> Option<(Self, u32)> {
        let (number, extension) = path.file_name()?.to_str()?.split_once('.')?;
        let class = Self::ALL.into_iter().find(|class| class.extension() == extension)?;
        Some((class, u32::from_str_radix(number, 16).ok()?))
    }
}

/// What a slot says that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub key: Key,
    pub number: u32,
    pub count: u32,
}

impl Label {
    fn parse(trailer: &[u8]) -> Option<Self> {
        let (key, numbers) = trailer.split_first_chunk()?;
        let [number, count] = [0, 1].map(|at| u32::from_le_bytes(numbers.as_chunks().0[at]));
        (number < count && count <= MAX_ENTRY_SLOTS).then_some(Self { key: *key, number, count })
    }
}

/// A slot's block and label, if its checksum is right.
pub fn check_slot(slot: &[u8]) -> Option<(&[u8], Label)> {
    let (covered, checksum) = slot.split_last_chunk()?;
    let (block, trailer) = covered.split_at_checked(BLOCK)?;
    (xxh3_64(covered) == u64::from_le_bytes(*checksum)).then_some((block, Label::parse(trailer)?))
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
    pub common: Arc<Common>,
    class: RwLock<Class>,
    /// Opened on first use.
    file: OnceLock<File>,
    /// No entry lies past this many slots.
    slots: AtomicU32,
    /// What it counts against the bound.
    cost: AtomicU64,
    marks: OnceLock<Box<Marks>>,
    warmth: Warmth,
    /// Or one block that is read often would keep all that was ever written beside it in the host's memory.
    freshness: Warmth,
}

impl Segment {
    pub fn existing(common: &Arc<Common>, class: Class, number: u32) -> io::Result<Self> {
        let metadata = fs::metadata(class.path(&common.folder, number))?;
        let slots = (metadata.len().saturating_sub(HEADER_SIZE) / SLOT_SIZE as u64).min(MAX_SLOTS.into());
        Ok(Self::new(common, class, number, slots as u32, metadata.blocks() * 512))
    }

    pub fn create(common: &Arc<Common>, class: Class, number: u32, slots: u32) -> io::Result<Self> {
        fs::create_dir_all(&common.folder)?;
        let segment = Self::new(common, class, number, slots, 0);
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).truncate(true).mode(0o600);
        let file = file.open(class.path(&common.folder, number))?;
        // Sparse, and sized at once: XFS allocates far ahead of a file that grows.
        let begun =
            file.write_all_at(&SEGMENT.header(), 0).and_then(|()| file.set_len(Self::position(slots)));
        segment.file.get_or_init(|| file);
        begun.inspect_err(|_| drop(segment.destroy())).map(|()| segment)
    }

    fn new(common: &Arc<Common>, class: Class, number: u32, slots: u32, bytes: u64) -> Self {
        Self {
            number,
            common: common.clone(),
            class: class.into(),
            file: OnceLock::new(),
            slots: slots.into(),
            cost: (bytes + FILE_OVERHEAD).into(),
            marks: OnceLock::new(),
            warmth: Warmth::default(),
            freshness: Warmth::default(),
        }
    }

    pub fn position(slot: u32) -> u64 {
        HEADER_SIZE + u64::from(slot) * SLOT_SIZE as u64
    }

    pub fn class(&self) -> Class {
        *self.class.read()
    }

    pub fn slots(&self) -> u32 {
        self.slots.load(Relaxed)
    }

    pub fn cost(&self) -> u64 {
        self.cost.load(Relaxed)
    }

    pub fn marks(&self) -> &Marks {
        self.marks.get_or_init(Box::default)
    }

    pub fn cool(&self) {
        if let Some(file) = self.file.get() {
            self.warmth.cool(file);
            self.freshness.cool(file);
        }
    }

    pub fn file(&self) -> io::Result<&File> {
        self.warmth.touch();
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let class = self.class.read();
        let file =
            File::options().read(true).write(true).open(class.path(&self.common.folder, self.number))?;
        Ok(self.file.get_or_init(|| file))
    }

    pub fn read(&self, slots: Range<u32>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; slots.len() * SLOT_SIZE];
        self.file().ok()?.read_exact_at(&mut bytes, Self::position(slots.start)).ok().map(|()| bytes)
    }

    /// Not checked, so it must never decide what is served.
    pub fn label(&self, slot: u32) -> Option<Label> {
        let mut trailer = [0; 40];
        self.file().ok()?.read_exact_at(&mut trailer, Self::position(slot) + BLOCK as u64).ok()?;
        Label::parse(&trailer).filter(|label| label.number <= slot)
    }

    /// The entries that have a `wanted` slot within `slots`.
    pub fn entries(&self, mut slots: Range<u32>, wanted: impl Fn(u32) -> bool) -> Vec<(Key, Range<u32>)> {
        let mut entries = Vec::new();
        while let Some((slot, label)) =
            slots.find_map(|slot| Some((slot, wanted(slot).then(|| self.label(slot))??)))
        {
            slots.start = slot - label.number + label.count;
            entries.push((label.key, slot - label.number..slots.start));
        }
        entries
    }

    /// It is charged even if it fails, since a part may have been written.
    pub fn write(&self, first: u32, slots: &[u8]) -> io::Result<()> {
        self.cost.fetch_add(slots.len() as u64, Relaxed);
        self.freshness.touch();
        self.file()?.write_all_at(slots, Self::position(first))
    }

    /// If the file cannot be renamed it keeps its class.
    pub fn reclassify(&self, new: Class) -> io::Result<()> {
        let (mut class, folder) = (self.class.write(), &self.common.folder);
        if *class != new {
            fs::rename(class.path(folder, self.number), new.path(folder, self.number))?;
            *class = new;
        }
        Ok(())
    }

    pub fn truncate(&self, slots: u32) -> io::Result<()> {
        self.slots.store(slots, Relaxed);
        self.common.removals.fetch_add(1, Relaxed);
        self.file()?.set_len(Self::position(slots))?;
        self.measure()
    }

    /// Makes slots unreadable, and gives their space back where the filesystem can.
    pub fn erase(&self, slots: Range<u32>) -> io::Result<()> {
        let (file, start, end) = (self.file()?, Self::position(slots.start), Self::position(slots.end));
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if fallocate(file, punch, start as i64, (end - start) as i64).is_err() {
            for slot in slots {
                file.write_all_at(&[0; SLOT_SIZE - BLOCK], Self::position(slot) + BLOCK as u64)?;
            }
        }
        self.common.removals.fetch_add(1, Relaxed);
        self.measure()
    }

    /// Frees the space at once, even if a reader still has the file open; that reader just misses.
    pub fn destroy(&self) -> io::Result<()> {
        self.slots.store(0, Relaxed);
        self.common.removals.fetch_add(1, Relaxed);
        if let Some(file) = self.file.get() {
            let _ = file.set_len(0);
        }
        super::remove_file(&self.class().path(&self.common.folder, self.number))
    }

    fn measure(&self) -> io::Result<()> {
        self.cost.fetch_min(self.file()?.metadata()?.blocks() * 512 + FILE_OVERHEAD, Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slots_bytes_are_pinned() {
        let slots = encode_slots([3; 32], &[7; 2 * BLOCK]);
        assert_eq!(hex::encode(&slots[2 * SLOT_SIZE - 16..]), "01000000020000000578de429eca345b");
        let label = Label { key: [3; 32], number: 1, count: 2 };
        assert_eq!(check_slot(&slots[SLOT_SIZE..]), Some((&[7; BLOCK][..], label)));
        assert_eq!(Class::Proven.path("c".as_ref(), 26), Path::new("c/0000001a.proven"));
    }
}
