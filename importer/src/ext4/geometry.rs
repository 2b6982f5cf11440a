//! Where everything is, as a function of the disk's size alone.
//!
//! ```text
//! superblock | descriptors | block bitmaps | inode bitmaps | inode tables | journal | layer 1 | layer 2 | …
//!                                                                                    files, directories
//! ```
//!
//! `flex_bg` lets the bitmaps and tables of all groups sit together at the front, and `sparse_super2` does
//! away with backup superblocks. So the rest of the disk is one unbroken run, and a mount reads a few
//! neighbouring blocks. Backups would guard against bad sectors, which a verified store does not have.

use std::ops::Range;

use super::{BLOCK_SIZE, Error, Ino, Result};

pub const MIN_DISK_SIZE: u64 = 64 << 20;
pub const MAX_DISK_SIZE: u64 = 4 << 40;

pub(super) const BLOCKS_PER_GROUP: u32 = 8 * BLOCK_SIZE as u32;
/// One inode per 16 KiB, as mke2fs gives.
pub(super) const INODES_PER_GROUP: u32 = 8192;
pub(super) const INODE_SIZE: usize = 256;
pub(super) const DESCRIPTOR_SIZE: usize = 32;

const INODES_PER_BLOCK: u32 = (BLOCK_SIZE / INODE_SIZE) as u32;
const TABLE_BLOCKS: u32 = INODES_PER_GROUP / INODES_PER_BLOCK;

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub blocks: u32,
    pub groups: u32,
}

impl Geometry {
    pub fn new(disk_size: u64) -> Result<Self> {
        if !(MIN_DISK_SIZE..=MAX_DISK_SIZE).contains(&disk_size)
            || !disk_size.is_multiple_of(BLOCK_SIZE as u64)
        {
            return Err(Error::DiskSize(disk_size));
        }
        let blocks = (disk_size / BLOCK_SIZE as u64) as u32;
        Ok(Self { blocks, groups: blocks.div_ceil(BLOCKS_PER_GROUP) })
    }

    pub fn inodes(self) -> u32 {
        self.groups * INODES_PER_GROUP
    }

    pub fn descriptors(self) -> Range<u32> {
        1..1 + self.groups.div_ceil((BLOCK_SIZE / DESCRIPTOR_SIZE) as u32)
    }

    pub fn block_bitmap(self, group: u32) -> u32 {
        self.descriptors().end + group
    }

    pub fn inode_bitmap(self, group: u32) -> u32 {
        self.block_bitmap(self.groups) + group
    }

    pub fn inode_table(self, group: u32) -> u32 {
        self.inode_bitmap(self.groups) + group * TABLE_BLOCKS
    }

    /// From ext4's least, 4 MiB, up to 32 MiB. mke2fs would give a 64 GiB disk 512 MiB, but every journal
    /// block that a guest has gone through ends up in its snapshots.
    pub fn journal(self) -> Range<u32> {
        let start = self.inode_table(self.groups);
        start..start + (self.blocks / 64).clamp(1024, 8192)
    }

    /// The block that holds an inode, and the inode's offset in it.
    pub fn locate(self, ino: Ino) -> (u32, usize) {
        let index = ino.index();
        (self.inode_table(0) + index / INODES_PER_BLOCK, (index % INODES_PER_BLOCK) as usize * INODE_SIZE)
    }

    pub fn blocks_of(self, group: u32) -> Range<u32> {
        group * BLOCKS_PER_GROUP..self.blocks.min((group + 1) * BLOCKS_PER_GROUP)
    }

    /// The indexes, counted from zero, of a group's inodes.
    pub fn inodes_of(self, group: u32) -> Range<u32> {
        group * INODES_PER_GROUP..(group + 1) * INODES_PER_GROUP
    }
}
