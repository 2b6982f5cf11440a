//! Reading an entry, and telling eviction that it was read.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Key;
use super::segment::{Class, SLOT_SIZE, Segment, check_slot};
use crate::BLOCK;

/// A read from a cache file, which the caller may perform itself, as through io_uring.
#[derive(Debug)]
pub struct CacheRead {
    pub(super) segment: Arc<Segment>,
    /// The whole entry.
    pub(super) slots: Range<u32>,
    pub(super) key: Key,
    /// The wanted part of the entry.
    pub(super) bytes: Range<usize>,
}

impl CacheRead {
    /// The file, and the position and length to read from it.
    pub fn source(&self) -> (&File, u64, usize) {
        let (file, blocks) = (self.segment.file().expect("it was opened when located"), self.blocks());
        (file, Segment::position(self.slots.start + blocks.start), blocks.len() * SLOT_SIZE)
    }

    /// How many bytes it supplies.
    pub fn length(&self) -> usize {
        self.bytes.len()
    }

    /// Checks what was read from [`Self::source`] and copies the wanted bytes out. False means a miss.
    #[must_use]
    pub fn finish(&self, slots: &[u8], target: &mut [u8]) -> bool {
        self.copy_checked(slots, target) && self.count_hit()
    }

    /// Performs the read with an ordinary call. False means a miss.
    #[must_use]
    pub fn run(&self, scratch: &mut Vec<u8>, target: &mut [u8]) -> bool {
        self.peek(scratch, target) && self.count_hit()
    }

    /// Like [`Self::run`], but it does not count as a use.
    pub(crate) fn peek(&self, scratch: &mut Vec<u8>, target: &mut [u8]) -> bool {
        let (file, position, length) = self.source();
        if scratch.len() < length {
            *scratch = vec![0; length];
        }
        file.read_exact_at(&mut scratch[..length], position).is_ok()
            && self.copy_checked(&scratch[..length], target)
    }

    pub(crate) fn mark_read(&self) {
        let (blocks, first) = (self.blocks(), self.slots.start);
        let slots = first + blocks.start..first + blocks.end;
        self.keep_if_read(slots.clone());
        self.segment.marks().read.set(slots);
    }

    pub(super) fn keep_if_read(&self, mut slots: Range<u32>) {
        let marks = self.segment.marks();
        if !marks.keep.get(self.slots.start)
            && (slots.any(|slot| marks.read.get(slot)) || self.segment.class() != Class::Trial)
        {
            marks.keep.set(self.slots.clone());
        }
    }

    fn count_hit(&self) -> bool {
        self.segment.common.hits.fetch_add(1, Relaxed);
        self.mark_read();
        true
    }

    fn copy_checked(&self, slots: &[u8], mut target: &mut [u8]) -> bool {
        let mut slots = slots.chunks_exact(SLOT_SIZE);
        self.blocks().all(|number| {
            let slot = slots.next().and_then(check_slot);
            let Some((block, _)) = slot.filter(|(_, label)| label.key == self.key && label.number == number)
            else {
                return false;
            };
            let base = number as usize * BLOCK;
            let wanted = &block[self.bytes.start.saturating_sub(base)..(self.bytes.end - base).min(BLOCK)];
            target
                .split_off_mut(..wanted.len())
                .expect("the target has the read's length")
                .copy_from_slice(wanted);
            true
        })
    }

    fn blocks(&self) -> Range<u32> {
        (self.bytes.start / BLOCK) as u32..self.bytes.end.div_ceil(BLOCK) as u32
    }
}
