//! ZFile: a file cut into blocks that are compressed one by one, so that any range can be read alone.
//!
//! ```text
//! header (512)   blocks, end to end, each with its CRC   their stored lengths (4 each)   trailer (512)
//! ```

pub(crate) mod record;
pub(crate) mod writer;

use std::ops::{Range, RangeInclusive};

use crate::LayerError;

pub const ZFILE_BLOCK_SIZES: RangeInclusive<u32> = 4096..=65536;
/// 128 GiB at the usual block size, for which the table takes 128 MiB.
pub(crate) const MAX_BLOCKS: u64 = 1 << 25;
/// A position is kept for one block in this many, and the rest are found by adding lengths.
const GROUP: usize = 16;
const BLOCK_CRC_SEED: u32 = 100_007;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Lz4 = 1,
    Zstd = 2,
}

impl TryFrom<u8> for Algorithm {
    type Error = LayerError;

    fn try_from(number: u8) -> Result<Self, LayerError> {
        match number {
            1 => Ok(Self::Lz4),
            2 => Ok(Self::Zstd),
            _ => Err(LayerError::Unsupported("a compression other than LZ4 and zstd")),
        }
    }
}

/// How a file's blocks are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub algorithm: Algorithm,
    pub block_size: u32,
    /// Whether each block ends in a CRC.
    pub checksums: bool,
}

/// Where each block of a ZFile lies, and how to expand it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockTable {
    coding: Coding,
    expanded_size: u64,
    lengths: Vec<u32>,
    /// Has an entry for the group of the block after the last, too.
    group_starts: Vec<u64>,
}

impl BlockTable {
    pub fn new(coding: Coding, expanded_size: u64, lengths: Vec<u32>) -> Result<Self, LayerError> {
        let Coding { block_size, .. } = coding;
        if !block_size.is_power_of_two() || !ZFILE_BLOCK_SIZES.contains(&block_size) {
            return Err(LayerError::Unsupported("a block size that is not a power of two from 4 to 64 KiB"));
        }
        // More than either algorithm adds to a block that it cannot shrink. It bounds what a read fetches.
        let plausible = 1..=block_size + block_size / 128 + 128;
        if expanded_size.div_ceil(block_size.into()) != lengths.len() as u64
            || !lengths.iter().all(|length| plausible.contains(length))
        {
            return Err(LayerError::Damaged("ZFile block table"));
        }
        let mut group_starts = vec![record::SIZE as u64];
        for group in lengths.chunks_exact(GROUP) {
            group_starts.push(group_starts[group_starts.len() - 1] + total(group));
        }
        Ok(Self { coding, expanded_size, lengths, group_starts })
    }

    pub fn coding(&self) -> Coding {
        self.coding
    }

    pub fn expanded_size(&self) -> u64 {
        self.expanded_size
    }

    pub fn lengths(&self) -> &[u32] {
        &self.lengths
    }

    /// The part of the ZFile that holds a range of the expanded file.
    pub(crate) fn stored_range(&self, range: Range<u64>) -> Range<u64> {
        let blocks = self.blocks(&range);
        self.position(blocks.start)..self.position(blocks.end)
    }

    /// Expands the bytes of [`Self::stored_range`], checking each block, and returns just `range`.
    pub(crate) fn expand(&self, range: Range<u64>, mut stored: &[u8]) -> Result<Vec<u8>, LayerError> {
        let (blocks, block_size) = (self.blocks(&range), self.coding.block_size as usize);
        let start = (blocks.start * block_size) as u64;
        let end = self.expanded_size.min((blocks.end * block_size) as u64);
        let mut expanded = vec![0; (end - start) as usize];
        let mut zstd = None;
        for (number, target) in blocks.zip(expanded.chunks_mut(block_size)) {
            let block = stored.split_off(..self.lengths[number] as usize).ok_or(LayerError::Cut)?;
            let length = self.checked(block).and_then(|block| match self.coding.algorithm {
                Algorithm::Lz4 => lz4_flex::block::decompress_into(block, target).ok(),
                Algorithm::Zstd => {
                    let zstd = zstd.get_or_insert_with(zstd::bulk::Decompressor::default);
                    zstd.decompress_to_buffer(block, target).ok()
                }
            });
            if length != Some(target.len()) {
                return Err(LayerError::DamagedBlock(number as u64));
            }
        }
        expanded.truncate((range.end - start) as usize);
        expanded.drain(..(range.start - start) as usize);
        Ok(expanded)
    }

    /// The block without its CRC; `None` if that is wrong.
    fn checked<'a>(&self, block: &'a [u8]) -> Option<&'a [u8]> {
        if !self.coding.checksums {
            return Some(block);
        }
        let (body, stated) = block.split_last_chunk()?;
        (crc(BLOCK_CRC_SEED, body) == u32::from_le_bytes(*stated)).then_some(body)
    }

    fn blocks(&self, range: &Range<u64>) -> Range<usize> {
        let block_size = u64::from(self.coding.block_size);
        (range.start / block_size) as usize..range.end.div_ceil(block_size) as usize
    }

    fn position(&self, block: usize) -> u64 {
        self.group_starts[block / GROUP] + total(&self.lengths[block - block % GROUP..block])
    }
}

fn total(lengths: &[u32]) -> u64 {
    lengths.iter().copied().map(u64::from).sum()
}

/// CRC-32C without the inversions that the standard one makes before and after.
pub(crate) fn crc(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crcs_are_those_of_overlaybd() {
        assert_eq!(crc(BLOCK_CRC_SEED, b"123456789"), 0x3C9B_D4E0);
        assert_eq!(crc(0, b"123456789"), 0x58E3_FA20);
    }
}
