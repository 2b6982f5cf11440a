//! The disk as the filesystem should see it: with the journal's blocks in place of stale ones.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;

use aenv_registry_cache::Provenance;
use lru::LruCache;

use super::{Error, Result};

/// A read from the store costs a request and a whole chunk, so small ones are widened to windows, and so many
/// bytes of those are kept.
const KEPT_BYTES: u64 = 64 << 20;

pub(crate) trait ReadAt {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Where the start of a range comes from, if that is known, and for how many bytes.
    fn provenance(&self, range: Range<u64>) -> (Option<Provenance>, u64);
}

/// How a disk is to be read.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    pub window_size: u64,
    /// The bytes that may be handled in all. It bounds the time that a disk can take by being read in circles.
    pub allowance: u64,
}

impl Manner {
    /// For a reader of everything, who reads each file once.
    pub const WHOLE: Self = Self { window_size: 512 << 10, allowance: u64::MAX };
}

/// Where the journal has a newer version of a block.
#[derive(Clone, Copy)]
pub(super) struct Replacement {
    pub disk_offset: u64,
    pub length: u64,
    /// The block's first bytes, if the journal had to blank them.
    pub prefix: &'static [u8],
}

pub(super) struct Device<'disk> {
    disk: &'disk dyn ReadAt,
    pub size: u64,
    manner: Manner,
    windows: LruCache<u64, Vec<u8>>,
    /// By the offset of the stale block.
    pub replacements: BTreeMap<u64, Replacement>,
}

impl<'disk> Device<'disk> {
    pub fn new(disk: &'disk dyn ReadAt, size: u64, manner: Manner) -> Self {
        let windows =
            NonZeroUsize::new((KEPT_BYTES / manner.window_size) as usize).unwrap_or(NonZeroUsize::MIN);
        Self { disk, size, manner, windows: LruCache::new(windows), replacements: BTreeMap::new() }
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.manner.allowance = self.manner.allowance.checked_sub(bytes).ok_or(Error::Tangled)?;
        Ok(())
    }

    /// See [`ReadAt::provenance`]. Of a block from the journal nothing is known.
    pub fn provenance(&self, range: Range<u64>) -> (Option<Provenance>, u64) {
        let before = self.replacements.range(..=range.start).next_back();
        if let Some(end) = before.map(|(start, it)| start + it.length).filter(|&end| end > range.start) {
            return (None, end.min(range.end) - range.start);
        }
        let next = self.replacements.range(range.clone()).next();
        self.disk.provenance(range.start..next.map_or(range.end, |(&start, _)| start))
    }

    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_stored(offset, buffer)?;
        let end = offset + buffer.len() as u64;
        let overlapping: Vec<_> = (self.replacements.range(..end).rev())
            .map(|(&start, &replacement)| (start, replacement))
            .take_while(|(start, replacement)| start + replacement.length > offset)
            .collect();
        for (start, Replacement { disk_offset, length, prefix }) in overlapping {
            let mut block = vec![0; length as usize];
            self.read_stored(disk_offset, &mut block)?;
            block[..prefix.len()].copy_from_slice(prefix);
            let (from, to) = (start.max(offset), (start + length).min(end));
            buffer[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&block[(from - start) as usize..(to - start) as usize]);
        }
        Ok(())
    }

    fn read_stored(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.size) {
            return Err(Error::Corrupt("block number"));
        }
        self.spend(buffer.len() as u64)?;
        let window_size = self.manner.window_size;
        if buffer.len() as u64 >= window_size {
            return Ok(self.disk.read_at(offset, buffer)?);
        }
        while !buffer.is_empty() {
            let start = offset - offset % window_size;
            if !self.windows.contains(&start) {
                self.spend(window_size)?;
            }
            let window = self.windows.try_get_or_insert(start, || {
                let mut window = vec![0; window_size.min(self.size - start) as usize];
                self.disk.read_at(start, &mut window).map(|()| window)
            })?;
            let count = io::Read::read(&mut &window[(offset - start) as usize..], buffer)?;
            buffer = &mut buffer[count..];
            offset += count as u64;
        }
        Ok(())
    }
}
