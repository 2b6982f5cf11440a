//! Inodes, and their 256 bytes in the inode table.

use std::collections::BTreeMap;

use super::field::Fields;
use super::geometry::INODE_SIZE;
use super::{BLOCK_SIZE, Error, Filesystem, Result};

/// The fields past the original 128 bytes. The rest of the inode holds extended attributes.
pub(super) const EXTRA_SIZE: u16 = 32;
const XATTR_OFFSET: usize = 128 + EXTRA_SIZE as usize;
pub(super) const XATTR_SPACE: usize = INODE_SIZE - XATTR_OFFSET;
pub(super) const MAP_SIZE: usize = 60;
pub(super) const MAX_LINKS: u16 = 65_000;

pub(super) const FLAG_INDEXED: u32 = 0x1000;
pub(super) const FLAG_EXTENTS: u32 = 0x8_0000;

const SECTORS_PER_BLOCK: u64 = BLOCK_SIZE as u64 / 512;

/// An inode's number, which counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ino(u32);

impl Ino {
    pub const ROOT: Self = Self(2);
    pub(super) const JOURNAL: Self = Self(8);
    pub(super) const FIRST_ORDINARY: Self = Self(11);

    pub(super) fn from_index(index: u32) -> Self {
        Self(index + 1)
    }

    /// Its position in the inode tables and bitmaps.
    pub(super) fn index(self) -> u32 {
        self.0 - 1
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }
}

/// The values are those of a directory entry's type field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    File = 1,
    Directory = 2,
    CharacterDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Symlink = 7,
}

impl Kind {
    pub(super) const ALL: [Self; 6] =
        [Self::File, Self::Directory, Self::CharacterDevice, Self::BlockDevice, Self::Fifo, Self::Symlink];

    pub(super) fn mode_bits(self) -> u16 {
        match self {
            Self::File => 0o100_000,
            Self::Directory => 0o040_000,
            Self::CharacterDevice => 0o020_000,
            Self::BlockDevice => 0o060_000,
            Self::Fifo => 0o010_000,
            Self::Symlink => 0o120_000,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Timestamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Timestamp {
    /// A signed 32-bit second, and a word with the nanoseconds and two more bits of seconds. Times are
    /// clamped to the years 1901 to 2310; e2fsck takes later ones for an old kernel's mistake.
    fn encode(self) -> (u32, u32) {
        let seconds = self.seconds.clamp(i32::MIN.into(), (2 << 32) + i64::from(i32::MAX));
        let epoch = (seconds - i64::from(seconds as i32)) >> 32;
        (seconds as u32, self.nanoseconds << 2 | epoch as u32)
    }

    pub(super) fn decode(low: u32, extra: u32) -> Self {
        Self { seconds: i64::from(low as i32) + (i64::from(extra & 3) << 32), nanoseconds: extra >> 2 }
    }
}

/// What an archive says about a file, besides its type and content.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Attributes {
    /// The low 12 bits of the mode.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timestamp,
    /// Names and values, as `setxattr` takes them.
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub(super) struct Inode {
    pub kind: Kind,
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// Also written as the times of access, change and creation.
    pub modified: Timestamp,
    pub size: u64,
    pub links: u16,
    /// Blocks of data and of the extent tree.
    pub mapped_blocks: u32,
    pub flags: u32,
    /// `i_block`: the root of the extent tree, a short symlink's target, or a device number.
    pub map: [u8; MAP_SIZE],
    pub xattr_block: Option<u32>,
    pub xattr_space: [u8; XATTR_SPACE],
}

impl Inode {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            permissions: 0,
            uid: 0,
            gid: 0,
            modified: Timestamp::default(),
            size: 0,
            links: 1,
            mapped_blocks: 0,
            flags: 0,
            map: [0; MAP_SIZE],
            xattr_block: None,
            xattr_space: [0; XATTR_SPACE],
        }
    }

    /// `struct ext4_inode`, in which the wider fields are split into a low and a high part.
    fn encode(&self) -> [u8; INODE_SIZE] {
        let mut raw = [0; INODE_SIZE];
        let sectors =
            (u64::from(self.mapped_blocks) + u64::from(self.xattr_block.is_some())) * SECTORS_PER_BLOCK;
        raw.put_u16(0x00, self.kind.mode_bits() | self.permissions);
        for (low, high, id) in [(0x02, 0x78, self.uid), (0x18, 0x7a, self.gid)] {
            raw.put_u16(low, id as u16);
            raw.put_u16(high, (id >> 16) as u16);
        }
        raw.put_u32(0x04, self.size as u32);
        raw.put_u32(0x6c, (self.size >> 32) as u32);
        let (seconds, extra) = self.modified.encode();
        for (low, high) in [(0x08, 0x8c), (0x0c, 0x84), (0x10, 0x88), (0x90, 0x94)] {
            raw.put_u32(low, seconds);
            raw.put_u32(high, extra);
        }
        raw.put_u16(0x1a, self.links);
        raw.put_u32(0x1c, sectors as u32);
        raw.put_u16(0x74, (sectors >> 32) as u16);
        raw.put_u32(0x20, self.flags);
        raw.put(0x28, &self.map);
        raw.put_u32(0x68, self.xattr_block.unwrap_or(0));
        raw.put_u16(0x80, EXTRA_SIZE);
        raw.put(XATTR_OFFSET, &self.xattr_space);
        raw
    }

    fn decode(raw: &[u8]) -> Option<Self> {
        let mode = raw.u16_at(0x00);
        let id = |low, high| u32::from(raw.u16_at(low)) | u32::from(raw.u16_at(high)) << 16;
        let sectors = u64::from(raw.u32_at(0x1c)) | u64::from(raw.u16_at(0x74)) << 32;
        let xattr_block = Some(raw.u32_at(0x68)).filter(|&block| block != 0);
        Some(Self {
            kind: Kind::ALL.into_iter().find(|kind| kind.mode_bits() == mode & 0o170_000)?,
            permissions: mode & 0o7777,
            uid: id(0x02, 0x78),
            gid: id(0x18, 0x7a),
            modified: Timestamp::decode(raw.u32_at(0x10), raw.u32_at(0x88)),
            size: u64::from(raw.u32_at(0x04)) | u64::from(raw.u32_at(0x6c)) << 32,
            links: raw.u16_at(0x1a),
            mapped_blocks: ((sectors / SECTORS_PER_BLOCK) as u32)
                .checked_sub(xattr_block.is_some().into())?,
            flags: raw.u32_at(0x20),
            map: *raw[0x28..].first_chunk()?,
            xattr_block,
            xattr_space: *raw[XATTR_OFFSET..].first_chunk()?,
        })
    }
}

impl Filesystem<'_> {
    pub(super) fn inode(&mut self, ino: Ino) -> Result<Inode> {
        let (block, offset) = self.geometry.locate(ino);
        Inode::decode(&self.blocks.read(block)?[offset..]).ok_or(Error::Corrupt("inode"))
    }

    pub(super) fn put_inode(&mut self, ino: Ino, inode: &Inode) -> Result<()> {
        let (block, offset) = self.geometry.locate(ino);
        self.blocks.patch(block, offset, &inode.encode())
    }

    /// Frees an inode and all its blocks.
    pub(super) fn delete_inode(&mut self, ino: Ino, mut inode: Inode) -> Result<()> {
        for extent in self.unmap_extents(&mut inode)? {
            self.groups.release_blocks(extent.blocks());
        }
        if let Some(block) = inode.xattr_block {
            self.groups.release_blocks(block..block + 1);
        }
        self.groups.release_inode(ino, inode.kind);
        let (block, offset) = self.geometry.locate(ino);
        self.blocks.patch(block, offset, &[0; INODE_SIZE])
    }

    pub(super) fn apply_attributes(&mut self, inode: &mut Inode, attributes: &Attributes) -> Result<()> {
        // Linux has no way to give a symlink any other mode.
        inode.permissions = if inode.kind == Kind::Symlink { 0o777 } else { attributes.permissions };
        inode.uid = attributes.uid;
        inode.gid = attributes.gid;
        inode.modified = attributes.modified;
        self.replace_xattrs(inode, &attributes.xattrs)
    }
}
