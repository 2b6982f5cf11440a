//! What a start will read of a layer that has no record.

use std::sync::Arc;

use aenv_overlaybd::Target;

use crate::fetch::Wanted;
use crate::{BLOCK_SIZE, Layer};

/// Metadata is about a two-hundredth of a Debian image, as stored. A thirty-second is taken, within these.
const METADATA_BYTES: std::ops::RangeInclusive<u64> = 256 << 10..=4 << 20;
const MAX_MEMORY_BYTES: u64 = 16 << 20;

/// A disk layer's filesystem metadata.
///
/// An import writes a layer's files, then all of its metadata from the superblock on. So the metadata is
/// what follows the first block in its pack, and no filesystem has to be parsed to find it.
pub fn metadata(layer: &Arc<Layer>) -> Vec<Wanted> {
    let first = layer.index().extents().first().filter(|extent| extent.start == 0 && layer.stock().is_none());
    let Some(Target::Data(position)) = first.map(|extent| extent.value) else { return Vec::new() };
    let Some(piece) = layer.pieces(position, position + BLOCK_SIZE).next() else { return Vec::new() };
    let start = layer.location(piece.value.chunk);
    let length = (layer.stored_size() / 32).clamp(*METADATA_BYTES.start(), *METADATA_BYTES.end());
    let range = u64::from(start.offset)..u64::from(start.offset) + length;
    let follows = |number: &u32| {
        let location = layer.location(*number);
        location.pack == start.pack && range.contains(&location.offset.into())
    };
    (0..layer.chunk_count()).filter(follows).map(|number| Wanted::new(layer.clone(), number)).collect()
}

/// The newest layer of a paused guest's memory is the pages that it wrote last, and will touch first.
pub fn working_set(layer: &Arc<Layer>) -> Vec<Wanted> {
    let count = if layer.stored_size() <= MAX_MEMORY_BYTES { layer.chunk_count() } else { 0 };
    (0..count).map(|number| Wanted::new(layer.clone(), number)).collect()
}
