//! The blocks that a clean ext4 filesystem marks free, which a snapshot of it need not keep.
//!
//! The guest wrote all of this, so nothing is trusted: whatever is unusual means that no block counts as free.
//! A false bitmap costs a guest only its own data, as it would under `fstrim`.

use std::ops::Range;

use aenv_overlaybd::BLOCK_SIZE;

use crate::{BLOCK, Layers, Result};

const SUPERBLOCK: usize = 1024;
const MAGIC: u32 = 0xef53;
const STATE_CLEAN: u32 = 1;
const BLOCKS_PER_GROUP: u64 = 8 * BLOCK_SIZE;
const SIXTY_FOUR_BIT: u32 = 0x80;
/// `needs_recovery`, with which the bitmaps may be behind the journal, and `meta_bg`, which moves descriptors.
const UNFIT_FEATURES: u32 = 0x4 | 0x10;
/// With it, a bit stands for many blocks.
const BIGALLOC: u32 = 0x200;
/// The group's bitmap has never been written.
const BLOCK_UNINIT: u32 = 0x2;
/// Takes 16 MB. A disk with more holes than this keeps the later ones.
const MAX_RANGES: usize = 1 << 20;

/// Ascending ranges of bytes.
pub(crate) async fn of(disk: &Layers) -> Result<Vec<Range<u64>>> {
    let (mut first, mut free) = (vec![0; BLOCK], Vec::<Range<u64>>::new());
    disk.read(0, &mut first).await?;
    let superblock = &first[SUPERBLOCK..];
    let wide = field(superblock, 0x60, 4) & SIXTY_FOUR_BIT != 0;
    let number = |bytes: &[u8], low, high| {
        u64::from(field(bytes, low, 4)) | if wide { u64::from(field(bytes, high, 4)) << 32 } else { 0 }
    };
    let (blocks, descriptor_size) = (number(superblock, 0x04, 0x150), if wide { 64 } else { 32 });
    let is_fit = field(superblock, 0x38, 2) == MAGIC
        && field(superblock, 0x3a, 2) == STATE_CLEAN
        && field(superblock, 0x18, 4) == BLOCK_SIZE.ilog2() - 10
        && field(superblock, 0x14, 4) == 0
        && u64::from(field(superblock, 0x20, 4)) == BLOCKS_PER_GROUP
        && field(superblock, 0x60, 4) & UNFIT_FEATURES == 0
        && field(superblock, 0x64, 4) & BIGALLOC == 0
        && (!wide || field(superblock, 0xfe, 2) == 64)
        && (2..=disk.size / BLOCK_SIZE).contains(&blocks);
    if !is_fit {
        return Ok(free);
    }

    let table_size = blocks.div_ceil(BLOCKS_PER_GROUP) as usize * descriptor_size;
    let (mut table, mut bitmap) = (vec![0; table_size.next_multiple_of(BLOCK)], vec![0; BLOCK]);
    disk.read(BLOCK_SIZE, &mut table).await?;
    for (descriptor, start) in
        table.chunks(descriptor_size).zip((0..blocks).step_by(BLOCKS_PER_GROUP as usize))
    {
        let at = number(descriptor, 0x00, 0x20);
        if field(descriptor, 0x12, 2) & BLOCK_UNINIT != 0
            || !(1..blocks).contains(&at)
            || free.len() > MAX_RANGES
        {
            continue;
        }
        disk.read(at * BLOCK_SIZE, &mut bitmap).await?;
        for bit in (0..BLOCKS_PER_GROUP.min(blocks - start))
            .filter(|bit| bitmap[*bit as usize / 8] >> (bit % 8) & 1 == 0)
        {
            let offset = (start + bit) * BLOCK_SIZE;
            match free.last_mut() {
                Some(last) if last.end == offset => last.end += BLOCK_SIZE,
                _ => free.push(offset..offset + BLOCK_SIZE),
            }
        }
    }
    Ok(free)
}

fn field(bytes: &[u8], offset: usize, size: usize) -> u32 {
    bytes[offset..offset + size].iter().rfold(0, |number, &byte| number << 8 | u32::from(byte))
}
