//! Converts one layer, on top of those below it.

use std::io;
use std::sync::Arc;

use aenv_registry_cache::{self as store, LayerWriter, Registry, Stack, WriteStats};
use tokio::runtime::Handle;

use crate::Result;
use crate::apply::apply;
use crate::archive::Reader;
use crate::ext4::{Disk, Filesystem};
use crate::source::Layer;
use crate::stream::with_tar;

/// Part of the key of every kept conversion. Raise it with any change to the bytes that a layer becomes:
/// a layer is only right on top of the very disk that it was converted on.
pub(crate) const VERSION: u32 = 2;

/// Blocks, so it must run on a blocking thread of the runtime.
pub(crate) fn convert(
    registry: &Registry,
    below: &Stack,
    layer: &Layer,
    disk_size: u64,
) -> Result<(Arc<store::Layer>, WriteStats)> {
    let mut disk = StoredDisk { below, writer: registry.layer_writer(disk_size, Some(below)) };
    with_tar(layer, |tar| {
        let start = if below.layers().is_empty() { Filesystem::format } else { Filesystem::open };
        let mut filesystem = start(&mut disk, disk_size).map_err(|error| layer.error(error))?;
        let mut tar = Reader::new(tar, layer.end_marker, disk_size);
        apply(&mut filesystem, &mut tar).map_err(|error| layer.error(error))?;
        tar.finish().map_err(|error| layer.error(error))?;
        filesystem.commit().map_err(|error| layer.error(error))
    })?;
    Ok(disk.writer.finish()?)
}

struct StoredDisk<'stack> {
    below: &'stack Stack,
    writer: LayerWriter,
}

impl Disk for StoredDisk<'_> {
    fn read_below(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Handle::current().block_on(self.below.read(offset, buffer)).map_err(io::Error::other)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.writer.write(offset, data).map_err(io::Error::other)
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.writer.zero(offset, length).map_err(io::Error::other)
    }

    fn cut(&mut self) {
        self.writer.cut();
    }
}
