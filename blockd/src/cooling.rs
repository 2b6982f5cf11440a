//! Keeps the host from caching what guests already cache.
//!
//! A block that a guest has read could lie in its own page cache, in the host's of its device, and in the host's
//! of a delta or a cache segment. The kernel would drop the last two only under pressure, along with pages that
//! are worth keeping, and until then nobody could tell how much memory is really needed.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_snapshotter::Volume;

use crate::attachment::MemoryFile;
use crate::daemon::Daemon;
use crate::error::blocking;
use crate::heap;

const ROUND: Duration = Duration::from_secs(5);
/// Zeros are looked for in pieces of this size.
const ZERO_STRIDE: u64 = 256 << 10;

impl Daemon {
    pub async fn keep_host_cache_small(self: Arc<Self>) {
        loop {
            tokio::time::sleep(ROUND).await;
            let daemon = self.clone();
            let round = move || {
                daemon.cool_devices();
                daemon.scratch.cool();
                daemon.registry.cache().inspect(|cache| cache.cool());
                daemon.registry.close_idle();
                heap::return_freed();
                Ok(())
            };
            let _ = blocking(round).await;
        }
    }

    /// Pages that a VMM has mapped are never dropped.
    fn cool_devices(&self) {
        let keeper = self.fuse.keeper();
        for attachment in self.all_attachments() {
            for disk in &attachment.disks {
                // Twice, since dirty pages can go only once they are written.
                if let (Some(ublk), 1 | 2) = (&disk.ublk, disk.device.volume.age()) {
                    keeper.evict(&ublk.path(), std::slice::from_ref(&(0..disk.device.volume.size())));
                }
            }
        }

        let evict_whole = |file: &MemoryFile| {
            keeper
                .evict(&self.fuse.path(&file.device), std::slice::from_ref(&(0..file.device.volume.size())));
        };
        self.lingering.expire().iter().for_each(|file| evict_whole(file));
        let files: Vec<_> = self.memory_files.lock().values().filter_map(Weak::upgrade).collect();
        for file in files {
            let (volume, path) = (&file.device.volume, self.fuse.path(&file.device));
            match volume.age() {
                // A guest's first write to a page reads it, and leaves the original here.
                1 => keeper.evict(&path, &zeros_of(volume)),
                3 if !file.source.is_some_and(|id| self.lingering.has(id)) => evict_whole(&file),
                _ => {}
            }
        }
    }
}

fn zeros_of(volume: &Volume) -> Vec<Range<u64>> {
    let (layers, mut zeros) = (volume.layers(), Vec::<Range<u64>>::new());
    let pieces = (0..volume.size()).step_by(ZERO_STRIDE as usize);
    for piece in pieces.map(|start| start..volume.size().min(start + ZERO_STRIDE)) {
        match zeros.last_mut() {
            _ if layers.has_data(piece.clone()) => {}
            Some(last) if last.end == piece.start => last.end = piece.end,
            _ => zeros.push(piece),
        }
    }
    zeros
}
