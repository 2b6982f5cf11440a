//! Turning a sealed delta into a stored layer that holds only what really changed.
//!
//! "Written" is a wide guess at "changed": a VMM reports pages that were only touched, and a filesystem
//! rewrites blocks as they were. So each block is compared with the layers below and dropped if equal. A
//! memory page that equals a block of the guest's disk, as its page cache does, becomes a reference to it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use aenv_overlaybd::{BLOCK_SIZE, BlockState};
use aenv_registry_cache::{ChunkSlice, Layer, LayerWriter, Registry, Stack, WriteStats};
use tokio::runtime::Handle;
use xxhash_rust::xxh3::xxh3_64;

use crate::{BLOCK, Delta, Result};

const STRIDE: usize = 1 << 20;

/// What a delta holds, which decides where its duplicates are looked for.
#[derive(Clone)]
pub enum Content {
    Disk,
    Memory(Arc<DiskBlocks>),
}

/// Blocks of a guest's disks that its memory may hold copies of, by a quick hash of their bytes.
#[derive(Default)]
pub struct DiskBlocks {
    disks: Vec<Arc<Stack>>,
    by_hash: HashMap<u64, (usize, u64)>,
}

impl DiskBlocks {
    /// Adds the latest `limit` bytes of `recent`, as far as the cache has them. It blocks.
    pub fn add(&mut self, disk: Arc<Stack>, recent: &[Range<u64>], limit: u64) {
        let (mut buffer, mut left) = (vec![0; STRIDE], limit);
        for range in recent.iter().rev().flat_map(|range| strides(range.clone()).rev()) {
            let Some(rest) = left.checked_sub(range.end - range.start) else { break };
            left = rest;
            let blocks = &mut buffer[..(range.end - range.start) as usize];
            if disk.read_cached(range.start, blocks) {
                for (block, offset) in blocks.chunks_exact(BLOCK).zip(range.step_by(BLOCK)) {
                    self.by_hash.insert(xxh3_64(block), (self.disks.len(), offset));
                }
            }
        }
        self.disks.push(disk);
    }

    /// A guest can make the hash collide, so a match counts only once the bytes have been compared.
    fn find(&self, page: &[u8]) -> Option<ChunkSlice> {
        let &(disk, offset) = self.by_hash.get(&xxh3_64(page))?;
        let (slice, mut block) = (self.disks[disk].block_slice(offset)?, [0; BLOCK]);
        (self.disks[disk].read_cached(offset, &mut block) && block == page).then_some(slice)
    }
}

/// What became of a delta.
pub(crate) struct Converted {
    pub layer: Arc<Layer>,
    pub stats: WriteStats,
    /// Whether it hides stored blocks because they are free.
    pub has_trimmed: bool,
}

/// `free` is ascending, and is to read as zeros. Returns `None` if the delta changes nothing. It blocks.
pub(crate) fn to_layer(
    registry: &Registry,
    below: &Stack,
    delta: &Delta,
    content: &Content,
    free: &[Range<u64>],
) -> Result<Option<Converted>> {
    let size = delta.layer.disk_size();
    let writer = match content {
        Content::Disk => registry.layer_writer(size, Some(below)),
        Content::Memory(_) => registry.layer_writer(size, Some(below)).without_store_search(),
    };
    // A first layer is a blank's, which all sandboxes share.
    let writer = if below.layers().is_empty() { writer } else { writer.mergeable() };
    let mut conversion = Conversion { writer, below, content, changed: false };
    free.iter().try_for_each(|range| conversion.zero(range.clone()))?;
    let has_trimmed = conversion.changed;

    let starts = [0].into_iter().chain(free.iter().map(|range| range.end));
    let in_use =
        starts.zip(free.iter().map(|range| range.start).chain([size])).filter(|(start, end)| start < end);
    let (mut new, mut old) = (vec![0; STRIDE], vec![0; STRIDE]);
    for run in in_use.flat_map(|(start, end)| delta.layer.runs(start..end)) {
        match run.value {
            BlockState::Untouched => {}
            BlockState::Zero => conversion.zero(run.start..run.end())?,
            BlockState::Data => {
                // On a disk, a new run is usually a new file. Pages of memory compress better together.
                if let Content::Disk = content {
                    conversion.writer.cut();
                }
                for range in strides(run.start..run.end()) {
                    let length = (range.end - range.start) as usize;
                    delta.layer.read(range.start, &mut new[..length])?;
                    conversion.write(range.start, &new[..length], &mut old[..length])?;
                }
            }
        }
    }
    let finished = conversion.changed.then(|| conversion.writer.finish()).transpose()?;
    Ok(finished.map(|(layer, stats)| Converted { layer, stats, has_trimmed }))
}

struct Conversion<'a> {
    writer: LayerWriter,
    below: &'a Stack,
    content: &'a Content,
    changed: bool,
}

impl Conversion<'_> {
    fn zero(&mut self, range: Range<u64>) -> Result<()> {
        if self.below.has_data(range.clone()) {
            self.changed = true;
            self.writer.zero(range.start, range.end - range.start)?;
        }
        Ok(())
    }

    fn write(&mut self, start: u64, new: &[u8], old: &mut [u8]) -> Result<()> {
        let comparable = match self.content {
            _ if !self.below.has_data(start..start + new.len() as u64) => false,
            // Disk blocks that were written have nearly always changed: not worth a fetch to find out.
            Content::Disk => self.below.read_cached(start, old),
            Content::Memory(_) => Handle::current().block_on(self.below.read(start, old)).map(|()| true)?,
        };
        for ((block, before), offset) in
            new.chunks_exact(BLOCK).zip(old.chunks_exact(BLOCK)).zip((start..).step_by(BLOCK))
        {
            if comparable && block == before {
                continue;
            }
            if block == [0; BLOCK] {
                self.zero(offset..offset + BLOCK_SIZE)?;
                continue;
            }
            self.changed = true;
            let on_disk = if let Content::Memory(disks) = self.content { disks.find(block) } else { None };
            if !on_disk.map_or(Ok(false), |slice| self.writer.refer(offset, slice))? {
                self.writer.write(offset, block)?;
            }
        }
        Ok(())
    }
}

fn strides(range: Range<u64>) -> impl DoubleEndedIterator<Item = Range<u64>> {
    let count = (range.end - range.start).div_ceil(STRIDE as u64);
    (0..count)
        .map(move |n| range.start + n * STRIDE as u64)
        .map(move |at| at..range.end.min(at + STRIDE as u64))
}
