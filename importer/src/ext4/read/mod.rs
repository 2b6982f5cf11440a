//! Reads an ext4 filesystem that anyone may have written, such as a sandbox's guest.
//!
//! It shares nothing with the writer but plain types, because the two trust different things. Here every
//! number is checked before it is used, and every walk has a bound: no block belongs to two files, so all
//! that is read through inodes must add up to no more than the filesystem's size.
//!
//! A disk that was captured while mounted has its newest metadata in the journal. That is replayed in
//! memory, as a mount would replay it, and the disk is never written.

mod device;
mod directory;
mod inode;
mod journal;
mod map;
mod superblock;
mod xattr;

use std::io;
use std::ops::Range;

use aenv_registry_cache::Provenance;
use device::Device;
pub(crate) use device::{Manner, ReadAt};
pub(crate) use inode::Inode;
pub(crate) use map::Run;
use superblock::Superblock;

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the disk does not hold an ext4 filesystem; export it as raw:FILE")]
    NotExt4,
    #[error("the filesystem uses {0}, which is not supported; export it as raw:FILE")]
    Feature(String),
    #[error("the filesystem is damaged: bad {0}; export it as raw:FILE and run e2fsck")]
    Corrupt(&'static str),
    #[error(
        "the filesystem takes far more reading than its size explains; export it as raw:FILE and run e2fsck"
    )]
    Tangled,
    #[error(transparent)]
    Disk(#[from] io::Error),
}

pub(crate) struct Volume<'disk> {
    device: Device<'disk>,
    superblock: Superblock,
    /// How many more blocks inodes may claim.
    unclaimed_blocks: u64,
    /// How many transactions were taken from the journal.
    pub replayed: u32,
}

impl<'disk> Volume<'disk> {
    pub const ROOT: u32 = 2;

    pub fn open(disk: &'disk dyn ReadAt, disk_size: u64, manner: Manner) -> Result<Self> {
        let mut device = Device::new(disk, disk_size, manner);
        let superblock = Superblock::read(&mut device)?;
        let mut volume = Self { device, unclaimed_blocks: superblock.blocks, superblock, replayed: 0 };
        if volume.superblock.needs_recovery {
            volume.replayed = volume.replay_journal()?;
            // The superblock is journalled too.
            let replayed = Superblock::read(&mut volume.device)?;
            if replayed.block_size != volume.superblock.block_size {
                return Err(Error::Corrupt("superblock in the journal"));
            }
            (volume.unclaimed_blocks, volume.superblock) = (replayed.blocks, replayed);
        }
        Ok(volume)
    }

    /// Fills `buffer` from `offset` in the file that `runs` maps.
    pub fn read(&mut self, runs: &[Run], offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        let end = offset + buffer.len() as u64;
        let first = runs.partition_point(|run| run.end() <= offset);
        for run in runs[first..].iter().take_while(|run| run.offset < end) {
            let (from, to) = (run.offset.max(offset), run.end().min(end));
            let part = &mut buffer[(from - offset) as usize..(to - offset) as usize];
            self.device.read(run.disk_offset + (from - run.offset), part)?;
        }
        Ok(())
    }

    /// See [`ReadAt::provenance`]. The range is of the file that `runs` maps, and not empty.
    pub fn provenance(&mut self, runs: &[Run], range: Range<u64>) -> Result<(Option<Provenance>, u64)> {
        // About what it costs to read so much.
        self.device.spend(512)?;
        Ok(match runs.get(runs.partition_point(|run| run.end() <= range.start)) {
            Some(run) if run.offset <= range.start => {
                let start = run.disk_offset + (range.start - run.offset);
                self.device.provenance(start..start + (run.end().min(range.end) - range.start))
            }
            next => (
                Some(Provenance::Zeros),
                next.map_or(range.end, |run| run.offset.min(range.end)) - range.start,
            ),
        })
    }

    /// Lets inodes be mapped again. From then on only the allowance bounds the work.
    pub fn forget_claims(&mut self) {
        self.unclaimed_blocks = self.superblock.blocks;
    }

    fn block(&mut self, number: u64) -> Result<Vec<u8>> {
        if number >= self.superblock.blocks {
            return Err(Error::Corrupt("block number"));
        }
        let mut block = vec![0; self.superblock.block_size as usize];
        self.device.read(number * self.superblock.block_size, &mut block)?;
        Ok(block)
    }
}
