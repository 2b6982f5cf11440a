//! What has been read in one segment since its last turn to be evicted. Two bits a slot, in memory only.
//!
//! Uses are counted by block, not by entry. A scan reads each block once, however it is cut into requests
//! and however long after read-ahead brought it; a guest has a page cache, so a second read means a second
//! reader.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::segment::MAX_SLOTS;

#[derive(Debug, Default)]
pub struct Marks {
    /// Blocks that were read.
    pub read: Bits,
    /// Whole entries that have earned another turn.
    pub keep: Bits,
}

#[derive(Debug)]
pub struct Bits([AtomicU64; MAX_SLOTS as usize / 64]);

impl Default for Bits {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Bits {
    pub fn get(&self, slot: u32) -> bool {
        self.0.get(slot as usize / 64).is_some_and(|word| word.load(Relaxed) & (1 << (slot % 64)) != 0)
    }

    pub fn set(&self, slots: Range<u32>) {
        // Looking first keeps the readers of a hot chunk from passing a cache line around.
        for slot in slots.filter(|&slot| !self.get(slot)) {
            self.0.get(slot as usize / 64).map(|word| word.fetch_or(1 << (slot % 64), Relaxed));
        }
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.load(Relaxed).count_ones()).sum()
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }
}
