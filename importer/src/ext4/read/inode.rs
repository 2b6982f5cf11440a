//! `struct ext4_inode`.

use super::{Error, Result, Volume};
use crate::ext4::field::Fields;
use crate::ext4::inode::MAP_SIZE;
use crate::ext4::{Attributes, Kind, Timestamp};

const FLAG_ENCRYPTED: u32 = 0x800;
const FLAG_INLINE_DATA: u32 = 0x1000_0000;
const SOCKET: u16 = 0o140_000;
/// The size of the original inode, which `i_extra_isize` counts from.
const OLD_SIZE: usize = 128;

pub(crate) struct Inode {
    /// `None` for a socket.
    pub kind: Option<Kind>,
    pub size: u64,
    pub links: u16,
    pub(super) raw: Vec<u8>,
}

impl Inode {
    pub(super) fn flags(&self) -> u32 {
        self.raw.u32_at(0x20)
    }

    pub(super) fn map(&self) -> &[u8] {
        &self.raw[0x28..][..MAP_SIZE]
    }

    /// Where the fields end and the extended attributes begin.
    pub(super) fn fields_end(&self) -> usize {
        let extra = if self.raw.len() > OLD_SIZE { self.raw.u16_at(OLD_SIZE).into() } else { 0 };
        (OLD_SIZE + extra).min(self.raw.len())
    }

    /// The major and minor number of a device.
    pub fn device(&self) -> (u32, u32) {
        match (self.map().u32_at(0), self.map().u32_at(4)) {
            (0, wide) => (wide >> 8 & 0xfff, wide & 0xff | wide >> 12 & 0xf_ff00),
            (small, _) => (small >> 8 & 0xff, small & 0xff),
        }
    }
}

impl Volume<'_> {
    pub fn inode(&mut self, number: u32) -> Result<Inode> {
        let superblock = &self.superblock;
        let index = number.checked_sub(1).filter(|&index| index < superblock.inodes);
        let index = index.ok_or(Error::Corrupt("inode number"))?;
        let mut descriptor = [0; 64];
        let stored = &mut descriptor[..superblock.descriptor_size.min(64) as usize];
        self.device.read(superblock.descriptor_offset(index / superblock.inodes_per_group), stored)?;
        let table = u64::from(descriptor.u32_at(0x08)) | u64::from(descriptor.u32_at(0x28)) << 32;
        if table >= superblock.blocks {
            return Err(Error::Corrupt("group descriptor"));
        }
        let mut raw = vec![0; superblock.inode_size as usize];
        let within = u64::from(index % superblock.inodes_per_group) * superblock.inode_size;
        self.device.read(table * superblock.block_size + within, &mut raw)?;

        let mode = raw.u16_at(0x00) & 0o170_000;
        let inode = Inode {
            kind: Kind::ALL.into_iter().find(|kind| kind.mode_bits() == mode),
            size: u64::from(raw.u32_at(0x04)) | u64::from(raw.u32_at(0x6c)) << 32,
            links: raw.u16_at(0x1a),
            raw,
        };
        if inode.links == 0
            || inode.size > superblock.block_size << 32
            || inode.kind.is_none() && mode != SOCKET
        {
            return Err(Error::Corrupt("inode"));
        }
        for (flag, feature) in [(FLAG_ENCRYPTED, "encryption"), (FLAG_INLINE_DATA, "inline data")] {
            if inode.flags() & flag != 0 {
                return Err(Error::Feature(feature.into()));
            }
        }
        Ok(inode)
    }

    pub fn attributes(&mut self, inode: &Inode) -> Result<Attributes> {
        let raw = &inode.raw;
        let id = |low, high| u32::from(raw.u16_at(low)) | u32::from(raw.u16_at(high)) << 16;
        let extra = if inode.fields_end() >= 0x8c { raw.u32_at(0x88) } else { 0 };
        let mut modified = Timestamp::decode(raw.u32_at(0x10), extra);
        modified.nanoseconds = modified.nanoseconds.min(999_999_999);
        Ok(Attributes {
            permissions: raw.u16_at(0x00) & 0o7777,
            uid: id(0x02, 0x78),
            gid: id(0x18, 0x7a),
            modified,
            xattrs: self.xattrs(inode)?,
        })
    }

    pub fn symlink_target(&mut self, inode: &Inode) -> Result<Vec<u8>> {
        let mut target = vec![0; inode.size.min(self.superblock.block_size) as usize];
        if inode.size < MAP_SIZE as u64 {
            target.copy_from_slice(&inode.map()[..inode.size as usize]);
        } else {
            let runs = self.runs(inode)?;
            self.read(&runs, 0, &mut target)?;
        }
        if target.is_empty() || target.len() as u64 != inode.size || target.contains(&0) {
            return Err(Error::Corrupt("symlink"));
        }
        Ok(target)
    }
}
