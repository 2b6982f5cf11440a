//! The end of a disk's free space, which bulk data leaves to the node's records.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytesize::ByteSize;
use nix::sys::statvfs::statvfs;

/// Enough for the records of thousands of sandboxes, each with a VMM's state.
const MOST: u64 = 256 << 20;
/// Of a small filesystem, one part in so many.
const SHARE: u64 = 16;
/// So much is admitted after one look at the filesystem.
const STRIDE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Reserve {
    folder: PathBuf,
    credit: AtomicU64,
}

impl Reserve {
    /// On the filesystem that holds `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), credit: 0.into() }
    }

    /// Fails with [`io::ErrorKind::StorageFull`] if writing so much more would cut into the reserve.
    pub fn admit(&self, bytes: u64) -> io::Result<()> {
        if self.credit.fetch_update(Relaxed, Relaxed, |credit| credit.checked_sub(bytes)).is_ok() {
            return Ok(());
        }
        // Where the filesystem does not say, the write itself will.
        let Some(disk) = statvfs(&self.folder).ok().filter(|disk| disk.blocks() > 0) else { return Ok(()) };
        let [size, free] = [disk.blocks(), disk.blocks_available()]
            .map(|blocks| blocks.saturating_mul(disk.fragment_size()));
        let reserve = MOST.min(size / SHARE);
        let spare = free.checked_sub(reserve + bytes);
        self.credit.store(spare.unwrap_or(0).min(STRIDE), Relaxed);
        spare.map(drop).ok_or_else(|| {
            let (folder, reserve) = (self.folder.display(), ByteSize(reserve).display().iec());
            let message = format!("No space left for {folder}, beyond {reserve} that are kept for records");
            io::Error::new(io::ErrorKind::StorageFull, message)
        })
    }
}
