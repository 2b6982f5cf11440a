//! A disk in the store, for the ext4 reader. Its reads block, on a blocking thread of the runtime.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_registry_cache::{Disk, Provenance, Registry, Stack};
use tokio::runtime::Handle;

use crate::Result;
use crate::ext4::read::ReadAt;

pub(crate) struct StoredDisk {
    pub stack: Arc<Stack>,
    pub size: u64,
}

impl StoredDisk {
    pub async fn open(registry: &Registry, disk: &Disk) -> Result<Self> {
        Ok(Self { stack: registry.open_stack(&disk.layers).await?, size: disk.size })
    }
}

impl ReadAt for StoredDisk {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Handle::current().block_on(self.stack.read(offset, buffer)).map_err(io::Error::other)
    }

    fn provenance(&self, range: Range<u64>) -> (Option<Provenance>, u64) {
        let (provenance, length) = self.stack.provenance(range);
        (Some(provenance), length)
    }
}
