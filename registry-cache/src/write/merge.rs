//! Merging the top of a stack into one layer that refers to the same chunks. No data is read or written.

use std::sync::Arc;

use aenv_overlaybd::Target;

use super::WriteStats;
use crate::{Layer, Registry, Result, Stack};

impl Registry {
    /// Stores a layer that can take the place of `upper` on top of `below`. `None` if a collection is moving
    /// some of the chunks, or if one of the layers is a stock one. It blocks.
    pub fn merge(&self, below: &Stack, upper: &[Arc<Layer>]) -> Result<Option<(Arc<Layer>, WriteStats)>> {
        let size = upper.iter().map(|layer| layer.disk_size()).max().unwrap_or(0);
        let mut writer = self.layer_writer(size, None).mergeable();
        for layer in upper {
            if layer.stock().is_some() {
                return Ok(None);
            }
            for extent in layer.index().extents() {
                let Target::Data(position) = extent.value else {
                    writer.zero(extent.start, extent.length)?;
                    continue;
                };
                for piece in layer.pieces(position, position + extent.length) {
                    let slice = layer.slice(piece.value, piece.length as u32);
                    if !writer.refer(extent.start + (piece.start - position), slice)? {
                        return Ok(None);
                    }
                }
            }
        }
        writer.forget_zeros(|range| !below.has_data(range));
        let (layer, WriteStats { bytes_stored, .. }) = writer.finish()?;
        Ok(Some((layer, WriteStats { bytes_stored, ..WriteStats::default() })))
    }
}
