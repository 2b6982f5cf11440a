//! The disk as the filesystem should see it: with the journal's blocks in place of stale ones.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;

use lru::LruCache;

use super::{Error, Result};

/// A read from the store costs a request and a whole chunk, so small ones are widened and kept.
const WINDOW_SIZE: u64 = 512 << 10;
const WINDOWS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

pub(crate) trait ReadAt {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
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
    windows: LruCache<u64, Vec<u8>>,
    /// By the offset of the stale block.
    pub replacements: BTreeMap<u64, Replacement>,
}

impl<'disk> Device<'disk> {
    pub fn new(disk: &'disk dyn ReadAt, size: u64) -> Self {
        Self { disk, size, windows: LruCache::new(WINDOWS), replacements: BTreeMap::new() }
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
        if buffer.len() as u64 >= WINDOW_SIZE {
            return Ok(self.disk.read_at(offset, buffer)?);
        }
        while !buffer.is_empty() {
            let start = offset - offset % WINDOW_SIZE;
            let window = self.windows.try_get_or_insert(start, || {
                let mut window = vec![0; WINDOW_SIZE.min(self.size - start) as usize];
                self.disk.read_at(start, &mut window).map(|()| window)
            })?;
            let count = io::Read::read(&mut &window[(offset - start) as usize..], buffer)?;
            buffer = &mut buffer[count..];
            offset += count as u64;
        }
        Ok(())
    }
}
