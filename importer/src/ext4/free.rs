//! A set of free blocks or inodes, kept as ranges because nearly all of a disk is one of them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{BLOCK_SIZE, Block};

/// Maps the start of each range to its end. Ranges neither overlap nor touch.
#[derive(Default)]
pub(super) struct FreeSet(BTreeMap<u32, u32>);

impl FreeSet {
    /// Adds numbers that are not in the set.
    pub fn insert(&mut self, range: Range<u32>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        match self.0.range_mut(..range.start).next_back() {
            Some((_, before)) if *before == range.start => *before = end,
            _ => _ = self.0.insert(range.start, end),
        }
    }

    /// Adds the numbers of `range` whose bit is clear. Bit 0 stands for `range.start`.
    pub fn insert_bitmap(&mut self, range: Range<u32>, bitmap: &Block) {
        let is_free = |number: u32| {
            let bit = (number - range.start) as usize;
            number < range.end && bitmap[bit / 8] & (1 << (bit % 8)) == 0
        };
        let mut run_start = None;
        for number in range.start..=range.end {
            if is_free(number) {
                run_start.get_or_insert(number);
            } else if let Some(start) = run_start.take() {
                self.insert(start..number);
            }
        }
    }

    /// The bitmap of `range`, with the bits past its end set, as ext4 wants them.
    pub fn bitmap(&self, range: Range<u32>) -> Block {
        let mut bitmap = [0xff; BLOCK_SIZE];
        for number in self.within(range.clone()).flatten() {
            let bit = (number - range.start) as usize;
            bitmap[bit / 8] &= !(1 << (bit % 8));
        }
        bitmap
    }

    /// Takes the lowest number.
    pub fn take_lowest(&mut self) -> Option<u32> {
        let (start, end) = self.0.pop_first()?;
        Some(self.take_from(start..end, 1).start)
    }

    /// Takes up to `count` numbers from the start of the highest range.
    pub fn take_from_highest(&mut self, count: u32) -> Option<Range<u32>> {
        let (start, end) = self.0.pop_last()?;
        Some(self.take_from(start..end, count))
    }

    /// The free parts of `range`, highest first.
    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        self.0
            .range(..range.end)
            .rev()
            .take_while(move |(_, end)| **end > range.start)
            .map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
    }

    pub fn count(&self, range: Range<u32>) -> u32 {
        self.within(range).map(|part| part.end - part.start).sum()
    }

    fn take_from(&mut self, popped: Range<u32>, count: u32) -> Range<u32> {
        let split = popped.end.min(popped.start.saturating_add(count));
        if split < popped.end {
            self.0.insert(split, popped.end);
        }
        popped.start..split
    }
}
