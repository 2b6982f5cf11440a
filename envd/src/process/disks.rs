//! Tells whether the guest's disks are full.

use std::fs::File;

use nix::sys::statvfs::fstatvfs;
use parking_lot::Mutex;

/// A write can fail with a little left, which ext4 had set aside for metadata and then did not need.
const LEAST_FREE_BYTES: u64 = 1 << 20;

/// A folder on each writable filesystem. They are open already, so asking never waits for a disk.
#[derive(Default)]
pub struct Disks(Mutex<Vec<File>>);

impl Disks {
    pub fn watch(&self, folders: Vec<File>) {
        *self.0.lock() = folders;
    }

    pub fn is_any_full(&self) -> bool {
        // The initramfs has no size.
        self.0.lock().iter().flat_map(fstatvfs).filter(|disk| disk.blocks() > 0).any(|disk| {
            disk.blocks_available() * disk.fragment_size() < LEAST_FREE_BYTES || disk.files_available() == 0
        })
    }
}
