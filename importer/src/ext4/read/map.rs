//! Where an inode's bytes are: by its extent tree, or by the indirect blocks of ext2 and ext3.

use super::{Error, Inode, Result, Volume};
use crate::ext4::field::Fields;
use crate::ext4::inode::FLAG_EXTENTS;

const MAGIC: u16 = 0xf30a;
const RECORD_SIZE: usize = 12;
const MAX_DEPTH: u16 = 5;
/// A length above this is that of an extent which was allocated but never written.
const MAX_WRITTEN_LENGTH: u16 = 32_768;
const DIRECT_BLOCKS: usize = 12;
/// Bounds the memory that one file can claim, at 100 MB.
const MAX_RUNS: usize = 4 << 20;
const BAD_MAP: Error = Error::Corrupt("map of a file's blocks");

/// Bytes of a file that lie together on the disk.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub offset: u64,
    pub length: u64,
    pub(super) disk_offset: u64,
}

impl Run {
    pub fn end(&self) -> u64 {
        self.offset + self.length
    }
}

#[derive(Default)]
struct Map {
    runs: Vec<Run>,
    /// The lowest logical block that may still come.
    next: u64,
}

impl Volume<'_> {
    /// The written parts of the inode, ascending and within its size; the rest reads as zeros. This claims
    /// its blocks, so it is called once for an inode.
    pub fn runs(&mut self, inode: &Inode) -> Result<Vec<Run>> {
        let mut map = Map::default();
        if inode.flags() & FLAG_EXTENTS != 0 {
            self.walk_extents(inode.map(), MAX_DEPTH + 1, &mut map)?;
        } else {
            for (index, pointer) in inode.map().chunks_exact(4).enumerate() {
                let level = (index + 1).saturating_sub(DIRECT_BLOCKS) as u32;
                self.walk_indirect(pointer.u32_at(0).into(), level, &mut map)?;
            }
        }
        map.runs.retain_mut(|run| {
            run.length = run.length.min(inode.size.saturating_sub(run.offset));
            run.length > 0
        });
        Ok(map.runs)
    }

    fn walk_extents(&mut self, node: &[u8], parent_depth: u16, map: &mut Map) -> Result<()> {
        let (count, depth) = (usize::from(node.u16_at(2)), node.u16_at(6));
        if node.u16_at(0) != MAGIC || count >= node.len() / RECORD_SIZE || depth >= parent_depth {
            return Err(BAD_MAP);
        }
        for record in node.chunks_exact(RECORD_SIZE).skip(1).take(count) {
            let wide = |low, high| u64::from(record.u32_at(low)) | u64::from(record.u16_at(high)) << 32;
            if depth > 0 {
                self.claim(wide(4, 8), 1)?;
                let child = self.block(wide(4, 8))?;
                self.walk_extents(&child, depth, map)?;
                continue;
            }
            let (logical, length) = (u64::from(record.u32_at(0)), record.u16_at(4));
            if logical < map.next || length == 0 {
                return Err(BAD_MAP);
            }
            map.next = logical;
            if length <= MAX_WRITTEN_LENGTH {
                self.append(map, wide(8, 6), length.into())?;
            } else {
                // Its blocks hold whatever was there before, which is not this file's.
                self.claim(wide(8, 6), (length - MAX_WRITTEN_LENGTH).into())?;
                map.next += u64::from(length - MAX_WRITTEN_LENGTH);
            }
        }
        Ok(())
    }

    /// At level 0 the block is data; above, a list of blocks of the level below.
    fn walk_indirect(&mut self, block: u64, level: u32, map: &mut Map) -> Result<()> {
        if block == 0 {
            map.next += (self.superblock.block_size / 4).pow(level);
            return Ok(());
        }
        if level == 0 {
            return self.append(map, block, 1);
        }
        self.claim(block, 1)?;
        let pointers = self.block(block)?;
        pointers
            .chunks_exact(4)
            .try_for_each(|pointer| self.walk_indirect(pointer.u32_at(0).into(), level - 1, map))
    }

    fn append(&mut self, map: &mut Map, block: u64, count: u64) -> Result<()> {
        self.claim(block, count)?;
        let size = self.superblock.block_size;
        let run = Run { offset: map.next * size, length: count * size, disk_offset: block * size };
        map.next += count;
        match map.runs.last_mut() {
            Some(last) if last.end() == run.offset && last.disk_offset + last.length == run.disk_offset => {
                last.length += run.length;
            }
            _ => map.runs.push(run),
        }
        if map.runs.len() > MAX_RUNS {
            return Err(Error::Feature("a file in more than four million pieces".into()));
        }
        Ok(())
    }

    fn claim(&mut self, block: u64, count: u64) -> Result<()> {
        if block == 0 || block + count > self.superblock.blocks {
            return Err(BAD_MAP);
        }
        let left = self.unclaimed_blocks.checked_sub(count);
        self.unclaimed_blocks = left.ok_or(Error::Corrupt("files, which hold more blocks than there are"))?;
        Ok(())
    }
}
