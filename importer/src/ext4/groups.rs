//! Allocation of blocks and inodes, and its record on disk: the group descriptors and bitmaps.

use std::ops::Range;

use super::blocks::Blocks;
use super::field::Fields;
use super::free::FreeSet;
use super::geometry::{DESCRIPTOR_SIZE, Geometry, INODES_PER_GROUP};
use super::superblock::UUID;
use super::{BLOCK_SIZE, Error, Ino, Kind, Result};

const INODE_UNINIT: u16 = 1;
const BLOCK_UNINIT: u16 = 2;
const TABLE_ZEROED: u16 = 4;

// Fields of `struct ext4_group_desc`.
const BLOCK_BITMAP: usize = 0x00;
const INODE_BITMAP: usize = 0x04;
const INODE_TABLE: usize = 0x08;
const FREE_BLOCKS: usize = 0x0c;
const FREE_INODES: usize = 0x0e;
const DIRECTORIES: usize = 0x10;
const FLAGS: usize = 0x12;
const TABLE_UNUSED: usize = 0x1c;
const CHECKSUM: usize = 0x1e;

pub(super) struct Groups {
    geometry: Geometry,
    free_blocks: FreeSet,
    free_inodes: FreeSet,
    /// Blocks that become free at the commit. No block has two uses in one layer, so a block that was read
    /// from below can always be compared with what is staged for it.
    released: FreeSet,
    groups: Vec<Group>,
}

#[derive(Clone, Copy)]
struct Group {
    directories: u16,
    /// As the layers below have them.
    flags: u16,
}

impl Groups {
    /// Everything is free but the fixed metadata, the journal and the reserved inodes.
    pub fn empty(geometry: Geometry) -> Self {
        let mut groups = Self::full(geometry);
        groups.free_blocks.insert(geometry.journal().end..geometry.blocks);
        groups.free_inodes.insert(Ino::FIRST_ORDINARY.index()..geometry.inodes());
        groups.groups[0].directories = 1; // the root
        groups
    }

    pub fn load(geometry: Geometry, blocks: &mut Blocks) -> Result<Self> {
        let mut loaded = Self::full(geometry);
        for group in 0..geometry.groups {
            let (block, offset) = descriptor_position(geometry, group);
            let descriptor = &blocks.read(block)?[offset..offset + DESCRIPTOR_SIZE];
            if descriptor.u16_at(CHECKSUM) != checksum(group, descriptor) {
                return Err(Error::Corrupt("group descriptor"));
            }
            let flags = descriptor.u16_at(FLAGS);
            loaded.groups[group as usize] = Group { directories: descriptor.u16_at(DIRECTORIES), flags };

            for (free, range, bitmap, uninit) in [
                (
                    &mut loaded.free_blocks,
                    geometry.blocks_of(group),
                    geometry.block_bitmap(group),
                    BLOCK_UNINIT,
                ),
                (
                    &mut loaded.free_inodes,
                    geometry.inodes_of(group),
                    geometry.inode_bitmap(group),
                    INODE_UNINIT,
                ),
            ] {
                if flags & uninit != 0 {
                    free.insert(range);
                } else {
                    free.insert_bitmap(range, blocks.read(bitmap)?);
                }
            }
        }
        Ok(loaded)
    }

    fn full(geometry: Geometry) -> Self {
        let group = Group { directories: 0, flags: INODE_UNINIT | BLOCK_UNINIT };
        Self {
            geometry,
            free_blocks: FreeSet::default(),
            free_inodes: FreeSet::default(),
            released: FreeSet::default(),
            groups: vec![group; geometry.groups as usize],
        }
    }

    /// Between one and `count` neighbouring blocks. They come from past everything in use, so that a layer
    /// is one run on the disk; the holes that deletions left are filled only when that space is gone.
    pub fn allocate_blocks(&mut self, count: u32) -> Result<Range<u32>> {
        self.free_blocks.take_from_highest(count).ok_or(Error::OutOfBlocks)
    }

    pub fn release_blocks(&mut self, range: Range<u32>) {
        self.released.insert(range);
    }

    pub fn allocate_inode(&mut self, kind: Kind) -> Result<Ino> {
        let ino = Ino::from_index(self.free_inodes.take_lowest().ok_or(Error::OutOfInodes)?);
        self.group_of(ino).directories += u16::from(kind == Kind::Directory);
        Ok(ino)
    }

    pub fn release_inode(&mut self, ino: Ino, kind: Kind) {
        self.free_inodes.insert(ino.index()..ino.index() + 1);
        self.group_of(ino).directories -= u16::from(kind == Kind::Directory);
    }

    pub fn free_block_count(&self) -> u32 {
        self.free_blocks.count(0..self.geometry.blocks)
    }

    pub fn free_inode_count(&self) -> u32 {
        self.free_inodes.count(0..self.geometry.inodes())
    }

    /// Zeroes and frees the released blocks, and stages the bitmaps and descriptors.
    pub fn store(&mut self, blocks: &mut Blocks) -> Result<()> {
        for range in std::mem::take(&mut self.released).within(0..self.geometry.blocks) {
            blocks.zero(range.clone())?;
            self.free_blocks.insert(range);
        }
        (0..self.geometry.groups).try_for_each(|group| self.store_group(group, blocks))
    }

    fn store_group(&self, group: u32, blocks: &mut Blocks) -> Result<()> {
        let geometry = self.geometry;
        let state = self.groups[group as usize];
        let (own_blocks, own_inodes) = (geometry.blocks_of(group), geometry.inodes_of(group));
        let free_blocks = self.free_blocks.count(own_blocks.clone());
        let free_inodes = self.free_inodes.count(own_inodes.clone());
        let unused_tail =
            self.free_inodes.within(own_inodes.clone()).next().filter(|run| run.end == own_inodes.end);

        let mut flags = TABLE_ZEROED;
        // e2fsck wants a real bitmap for the last group.
        if free_blocks as usize == own_blocks.len() && group + 1 < geometry.groups {
            flags |= BLOCK_UNINIT;
        }
        if free_inodes == INODES_PER_GROUP {
            flags |= INODE_UNINIT;
        }
        for (free, range, bitmap, uninit) in [
            (&self.free_blocks, own_blocks, geometry.block_bitmap(group), BLOCK_UNINIT),
            (&self.free_inodes, own_inodes, geometry.inode_bitmap(group), INODE_UNINIT),
        ] {
            if flags & uninit == 0 {
                blocks.stage(bitmap, &free.bitmap(range));
            } else if state.flags & uninit == 0 {
                blocks.zero(bitmap..bitmap + 1)?;
            }
        }

        let mut descriptor = [0; DESCRIPTOR_SIZE];
        descriptor.put_u32(BLOCK_BITMAP, geometry.block_bitmap(group));
        descriptor.put_u32(INODE_BITMAP, geometry.inode_bitmap(group));
        descriptor.put_u32(INODE_TABLE, geometry.inode_table(group));
        descriptor.put_u16(FREE_BLOCKS, free_blocks as u16);
        descriptor.put_u16(FREE_INODES, free_inodes as u16);
        descriptor.put_u16(DIRECTORIES, state.directories);
        descriptor.put_u16(FLAGS, flags);
        descriptor.put_u16(TABLE_UNUSED, unused_tail.map_or(0, |run| run.len() as u16));
        let sum = checksum(group, &descriptor);
        descriptor.put_u16(CHECKSUM, sum);
        let (block, offset) = descriptor_position(geometry, group);
        blocks.patch(block, offset, &descriptor)
    }

    fn group_of(&mut self, ino: Ino) -> &mut Group {
        &mut self.groups[(ino.index() / INODES_PER_GROUP) as usize]
    }
}

fn descriptor_position(geometry: Geometry, group: u32) -> (u32, usize) {
    let offset = group as usize * DESCRIPTOR_SIZE;
    (geometry.descriptors().start + (offset / BLOCK_SIZE) as u32, offset % BLOCK_SIZE)
}

/// The descriptor checksum of `uninit_bg`.
fn checksum(group: u32, descriptor: &[u8]) -> u16 {
    static CRC16: crc::Crc<u16> = crc::Crc::<u16>::new(&crc::CRC_16_MODBUS);
    let mut digest = CRC16.digest();
    digest.update(&UUID);
    digest.update(&group.to_le_bytes());
    digest.update(&descriptor[..CHECKSUM]);
    digest.finalize()
}
