//! The superblock, which says what features the filesystem has, and the journal.

use super::extent::Extent;
use super::field::Fields;
use super::geometry::{BLOCKS_PER_GROUP, Geometry, INODE_SIZE, INODES_PER_GROUP};
use super::groups::Groups;
use super::inode::{EXTRA_SIZE, Inode};
use super::name_hash::{HALF_MD4, SEED};
use super::{BLOCK_SIZE, Block, Error, Filesystem, Ino, Kind, Result};

/// The same for every image: a random one would make each import differ, and ext4 mounts twins happily.
pub(super) const UUID: [u8; 16] = *b"\x8b\x1f\x52\xc6\x0d\x7a\x4e\x39\xa4\x55aenvfs";

const OFFSET: usize = 1024;
const MAGIC: u16 = 0xef53;

/// `has_journal`, `ext_attr`, `dir_index`, `sparse_super2`
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20 | 0x200;
/// `filetype`, `extent`, `flex_bg`
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink`, `extra_isize`. There is no
/// `metadata_csum`: the store verifies every byte already, and the guest would pay for it again.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

/// Without this, the kernel builds allocator state for every group after mounting, in guest memory that
/// each snapshot would then carry.
const MOUNT_OPTIONS: &[u8] = b"no_prefetch_block_bitmaps";

/// Block 0, with `struct ext4_super_block` in it. All times are zero.
pub(super) fn encode(geometry: Geometry, groups: &Groups, journal: &Inode) -> Block {
    let mut block = [0; BLOCK_SIZE];
    let fields = &mut block[OFFSET..];
    fields.put_u32(0x00, geometry.inodes());
    fields.put_u32(0x04, geometry.blocks);
    fields.put_u32(0x0c, groups.free_block_count());
    fields.put_u32(0x10, groups.free_inode_count());
    fields.put_u32(0x18, BLOCK_SIZE.ilog2() - 10); // block size
    fields.put_u32(0x1c, BLOCK_SIZE.ilog2() - 10); // cluster size
    fields.put_u32(0x20, BLOCKS_PER_GROUP);
    fields.put_u32(0x24, BLOCKS_PER_GROUP); // clusters per group
    fields.put_u32(0x28, INODES_PER_GROUP);
    fields.put_u16(0x36, u16::MAX); // no check after any number of mounts
    fields.put_u16(0x38, MAGIC);
    fields.put_u16(0x3a, 1); // state: clean
    fields.put_u16(0x3c, 2); // on errors: remount read-only
    fields.put_u32(0x4c, 1); // revision: dynamic
    fields.put_u32(0x54, Ino::FIRST_ORDINARY.number());
    fields.put_u16(0x58, INODE_SIZE as u16);
    fields.put_u32(0x5c, COMPATIBLE);
    fields.put_u32(0x60, INCOMPATIBLE);
    fields.put_u32(0x64, READ_ONLY_COMPATIBLE);
    fields.put(0x68, &UUID);
    fields.put_u32(0xe0, Ino::JOURNAL.number());
    fields.put(0xec, SEED.map(u32::to_le_bytes).as_flattened());
    fields[0xfc] = HALF_MD4;
    fields[0xfd] = 1; // a copy of the journal's map and size is at 0x10c
    fields.put_u32(0x100, 0x4 | 0x8); // default mount options: user_xattr, acl
    fields.put(0x10c, &journal.map);
    fields.put_u32(0x14c, journal.size as u32);
    fields.put_u16(0x15c, EXTRA_SIZE); // that every inode has
    fields.put_u16(0x15e, EXTRA_SIZE); // that new inodes get
    fields.put_u32(0x160, 0x2); // names are hashed as unsigned bytes
    fields[0x174] = 4; // the guest's allocator takes 2^4 groups as one
    fields.put(0x200, MOUNT_OPTIONS);
    block
}

/// Checks that block 0 is one that `encode` wrote for this geometry.
pub(super) fn check(block: &Block, geometry: Geometry) -> Result<()> {
    let fields = &block[OFFSET..];
    let ours = fields.u16_at(0x38) == MAGIC && fields[0x68..].starts_with(&UUID);
    let never_mounted = fields.u16_at(0x34) == 0;
    if ours && never_mounted && fields.u32_at(0x04) == geometry.blocks {
        Ok(())
    } else {
        Err(Error::Corrupt("superblock"))
    }
}

impl Filesystem<'_> {
    /// An empty journal is one block of header, and zeros.
    pub(super) fn create_journal(&mut self) -> Result<()> {
        let range = self.geometry.journal();
        let length = range.end - range.start;

        // `journal_superblock_t`, which is big-endian.
        let mut header = [0; BLOCK_SIZE];
        for (offset, value) in [
            (0x00, 0xc03b_3998), // magic
            (0x04, 4),           // block type: superblock, version 2
            (0x0c, BLOCK_SIZE as u32),
            (0x10, length),
            (0x14, 1), // the first block of the log
            (0x18, 1), // the next transaction
            (0x40, 1), // filesystems that use it
        ] {
            header.put(offset, &u32::to_be_bytes(value));
        }
        header.put(0x30, &UUID);
        self.blocks.stage(range.start, &header);

        let mut inode = Inode::new(Kind::File);
        inode.permissions = 0o600;
        inode.size = u64::from(length) * BLOCK_SIZE as u64;
        self.map_extents(&mut inode, &[Extent { logical: 0, physical: range.start, length }])?;
        self.put_inode(Ino::JOURNAL, &inode)
    }
}
