//! What a reader needs of `struct ext4_super_block`.

use super::{Device, Error, Result};
use crate::ext4::field::Fields;

const OFFSET: u64 = 1024;
const MAGIC: u16 = 0xef53;

const RECOVER: u32 = 0x4;
const SIXTY_FOUR_BIT: u32 = 0x80;
/// Also `filetype`, `extent`, `mmp`, `flex_bg`, `csum_seed`, `large_dir` and `casefold`; and `ea_inode`,
/// `inline_data` and `encrypt`, which are refused only on the inodes that use them.
const UNDERSTOOD: u32 = RECOVER
    | SIXTY_FOUR_BIT
    | 0x2
    | 0x40
    | 0x100
    | 0x200
    | 0x2000
    | 0x4000
    | 0x2_0000
    | 0x400
    | 0x8000
    | 0x1_0000;

pub(super) struct Superblock {
    pub block_size: u64,
    /// All of them lie on the disk.
    pub blocks: u64,
    pub inodes: u32,
    pub inodes_per_group: u32,
    pub inode_size: u64,
    pub descriptor_size: u64,
    pub journal_inode: u32,
    pub needs_recovery: bool,
}

impl Superblock {
    pub fn read(device: &mut Device) -> Result<Self> {
        let mut raw = [0; 1024];
        if device.size >= OFFSET + raw.len() as u64 {
            device.read(OFFSET, &mut raw)?;
        }
        if raw.u16_at(0x38) != MAGIC {
            return Err(Error::NotExt4);
        }
        let features = raw.u32_at(0x60);
        if features & !UNDERSTOOD != 0 {
            return Err(Error::Feature(format!("the incompatible features {:#x}", features & !UNDERSTOOD)));
        }
        let wide = features & SIXTY_FOUR_BIT != 0;
        let superblock = Self {
            block_size: 1024 << raw.u32_at(0x18).min(7),
            blocks: u64::from(raw.u32_at(0x04)) | if wide { u64::from(raw.u32_at(0x150)) << 32 } else { 0 },
            inodes: raw.u32_at(0x00),
            inodes_per_group: raw.u32_at(0x28),
            inode_size: if raw.u32_at(0x4c) == 0 { 128 } else { raw.u16_at(0x58).into() },
            descriptor_size: if wide { raw.u16_at(0xfe).into() } else { 32 },
            journal_inode: raw.u32_at(0xe0),
            needs_recovery: features & RECOVER != 0,
        };
        let Self { block_size, blocks, inodes_per_group, inode_size, descriptor_size, .. } = superblock;
        // Linux on x86 mounts no larger blocks.
        let sound = block_size <= 4096
            && blocks <= device.size / block_size
            && inodes_per_group > 0
            && inode_size.is_power_of_two()
            && (128..=block_size).contains(&inode_size)
            && descriptor_size.is_power_of_two()
            && (32..=block_size).contains(&descriptor_size);
        if sound { Ok(superblock) } else { Err(Error::Corrupt("superblock")) }
    }

    /// The group descriptors start in the block after the superblock's.
    pub fn descriptor_offset(&self, group: u32) -> u64 {
        (OFFSET / self.block_size + 1) * self.block_size + u64::from(group) * self.descriptor_size
    }
}
