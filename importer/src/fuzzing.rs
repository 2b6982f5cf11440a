//! The tar reader, the ext4 writer and the ext4 reader, on bytes in memory.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use aenv_registry_cache::{ChunkHash, Provenance};

use crate::apply::apply;
use crate::archive::{Body, EndMarker, Reader};
use crate::ext4::read::ReadAt;
use crate::ext4::{Disk, Filesystem};
use crate::{ArchiveError, Diff, DiffError, LayerError, MIN_DISK_SIZE, TreeError};

const BLOCK_SIZE: u64 = 4096;

/// Reads every entry, and panics if one is not as [`Body::File`] promises.
pub fn read_tar(tar: &[u8]) -> Result<(), ArchiveError> {
    let mut reader = Reader::new(tar, EndMarker::Optional, MIN_DISK_SIZE);
    while let Some(entry) = reader.next_entry()? {
        if let Body::File { size, stored } = entry.body {
            let edges: Vec<_> =
                stored.iter().flat_map(|range| [range.start, range.end]).chain([size]).collect();
            assert!(edges.is_sorted(), "{stored:?} in {size}");
            let length = reader.read_to_end(&mut Vec::new())?;
            assert_eq!(length as u64, stored.iter().map(|range| range.end - range.start).sum::<u64>());
        }
    }
    reader.finish()
}

/// A disk of the least size, by the offsets of the blocks that have been written.
#[derive(Clone, Default)]
pub struct MemoryDisk(pub BTreeMap<u64, Arc<[u8; BLOCK_SIZE as usize]>>);

impl MemoryDisk {
    pub fn with_layer(&self, tar: &[u8]) -> Result<Self, LayerError> {
        let mut disk = NewLayer { below: self, above: self.clone() };
        let start = if self.0.is_empty() { Filesystem::format } else { Filesystem::open };
        let mut filesystem = start(&mut disk, MIN_DISK_SIZE)?;
        apply(&mut filesystem, &mut Reader::new(tar, EndMarker::Optional, MIN_DISK_SIZE))?;
        filesystem.commit()?;
        Ok(disk.above)
    }

    pub fn export(&self) -> Result<(), TreeError> {
        crate::export::tree::write_tar(self, MIN_DISK_SIZE, io::sink()).map(drop)
    }

    pub fn diff(&self, new: &Self) -> Result<Diff, DiffError> {
        crate::diff::diff_disks([(self, MIN_DISK_SIZE), (new, MIN_DISK_SIZE)], 4 * MIN_DISK_SIZE, &[], 10_000)
    }
}

impl ReadAt for MemoryDisk {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        buffer.fill(0);
        for (&start, block) in self.0.range(offset - offset % BLOCK_SIZE..end) {
            let (from, to) = (start.max(offset), (start + BLOCK_SIZE).min(end));
            buffer[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&block[(from - start) as usize..(to - start) as usize]);
        }
        Ok(())
    }

    /// A block that two disks share counts as one chunk.
    fn provenance(&self, Range { start, end }: Range<u64>) -> (Option<Provenance>, u64) {
        match self.0.range(start - start % BLOCK_SIZE..end).next() {
            Some((&at, block)) if at <= start => {
                let mut hash = ChunkHash([0; 32]);
                hash.0[..8].copy_from_slice(&(Arc::as_ptr(block).addr() as u64).to_le_bytes());
                (
                    Some(Provenance::Chunk { hash, offset: (start - at) as u32 }),
                    end.min(at + BLOCK_SIZE) - start,
                )
            }
            next => (Some(Provenance::Zeros), next.map_or(end, |(&at, _)| at) - start),
        }
    }
}

struct NewLayer<'a> {
    below: &'a MemoryDisk,
    above: MemoryDisk,
}

impl Disk for NewLayer<'_> {
    fn read_below(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.below.read_at(offset, buffer)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        assert!(offset + data.len() as u64 <= MIN_DISK_SIZE);
        let blocks = data.as_chunks().0.iter().map(|block| Arc::new(*block));
        self.above.0.extend((offset..).step_by(BLOCK_SIZE as usize).zip(blocks));
        Ok(())
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.above.0.retain(|at, _| !(offset..offset + length).contains(at));
        Ok(())
    }

    fn cut(&mut self) {}
}
