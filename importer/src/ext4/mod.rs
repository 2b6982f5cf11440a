//! A small ext4 writer for disks that are built a layer at a time and read lazily.
//!
//! A [`Filesystem`] is one layer's worth of changes. It is formatted, or opened on the disk that the layers
//! below left; edited; and committed. File data goes to the [`Disk`] at once, in the order in which it
//! arrives. Metadata is read on demand, edited in memory, and written at the commit if it changed. No state
//! is carried from one layer to the next except on the disk, and nothing depends on a clock or on chance,
//! so a stack comes out the same whether it was converted in one run or resumed years later.
//!
//! What always holds on a committed disk:
//! - Free blocks and free inodes are zero, so they cost nothing in the store.
//! - Groups with nothing in them are marked uninitialised, and every inode table as zeroed, so the kernel
//!   has nothing to write after mounting.
//! - `/lost+found` exists, since `e2fsck` counts its absence as damage.
//!
//! This is not a general ext4 editor: it opens only disks that it wrote; [`read`] is for the others.
//! Structures follow the kernel's
//! `Documentation/filesystems/ext4`, and [`geometry`] has the layout.

mod blocks;
mod content;
mod directory;
mod extent;
mod field;
mod free;
mod geometry;
mod groups;
mod inode;
mod name_hash;
pub(crate) mod read;
mod superblock;
mod tree;
mod xattr;

use std::collections::BTreeMap;
use std::io;

use blocks::Blocks;
use directory::Directory;
pub(crate) use directory::Entry;
use geometry::Geometry;
pub use geometry::{MAX_DISK_SIZE, MIN_DISK_SIZE};
use groups::Groups;
pub(crate) use inode::{Attributes, Ino, Kind, Timestamp};
pub(crate) use tree::Node;

const BLOCK_SIZE: usize = 4096;
type Block = [u8; BLOCK_SIZE];

/// The disk under one layer. Offsets and lengths are multiples of 4 KiB.
pub(crate) trait Disk {
    /// Reads what the layers below hold, whatever has been written since.
    fn read_below(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()>;
    /// Says that what is written next has nothing to do with what came before.
    fn cut(&mut self);
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the disk size must be a multiple of 4 KiB from 64 MiB to 4 TiB, and {0} bytes is not")]
    DiskSize(u64),
    #[error("the disk is full; import with a larger disk size")]
    OutOfBlocks,
    #[error("the disk has no free inode (it has one per 16 KiB); import with a larger disk size")]
    OutOfInodes,
    #[error("ext4 cannot hold {0}")]
    Limit(&'static str),
    #[error("its access control list is malformed")]
    Acl,
    #[error("the layers below do not hold the filesystem that was written: bad {0}")]
    Corrupt(&'static str),
    #[error("cannot read its content")]
    Content(#[source] io::Error),
    #[error(transparent)]
    Disk(io::Error),
}

pub(crate) struct Filesystem<'disk> {
    geometry: Geometry,
    blocks: Blocks<'disk>,
    groups: Groups,
    /// The directories that were looked at, in an order that makes the commit repeatable.
    directories: BTreeMap<Ino, Directory>,
}

impl<'disk> Filesystem<'disk> {
    /// Starts an empty filesystem on a disk of zeros.
    pub fn format(disk: &'disk mut dyn Disk, disk_size: u64) -> Result<Self> {
        let geometry = Geometry::new(disk_size)?;
        let groups = Groups::empty(geometry);
        let mut filesystem =
            Self { geometry, blocks: Blocks::new(disk), groups, directories: BTreeMap::new() };
        filesystem.create_journal()?;
        filesystem.create_root()?;
        Ok(filesystem)
    }

    /// Continues from a disk that an earlier commit left.
    pub fn open(disk: &'disk mut dyn Disk, disk_size: u64) -> Result<Self> {
        let geometry = Geometry::new(disk_size)?;
        let mut blocks = Blocks::new(disk);
        superblock::check(blocks.read(0)?, geometry)?;
        let groups = Groups::load(geometry, &mut blocks)?;
        Ok(Self { geometry, blocks, groups, directories: BTreeMap::new() })
    }

    /// Writes the metadata that changed, leaving a clean filesystem.
    pub fn commit(mut self) -> Result<()> {
        self.ensure_lost_and_found()?;
        self.store_directories()?;
        self.groups.store(&mut self.blocks)?;
        let journal = self.inode(Ino::JOURNAL)?;
        self.blocks.stage(0, &superblock::encode(self.geometry, &self.groups, &journal));
        self.blocks.flush()
    }
}

pub(crate) fn check_disk_size(disk_size: u64) -> Result<()> {
    Geometry::new(disk_size).map(drop)
}
