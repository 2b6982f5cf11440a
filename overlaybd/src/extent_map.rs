//! Ranges of a disk with a value each, where a later insert overwrites whatever it overlaps.

use std::collections::BTreeMap;

/// A value that describes a whole range, and so can also describe the tail of it.
pub trait Sliceable: Copy + PartialEq {
    /// The value for the part of the range that starts `bytes` further on.
    fn skip(self, bytes: u64) -> Self;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent<T> {
    pub start: u64,
    pub length: u64,
    pub value: T,
}

impl<T: Sliceable> Extent<T> {
    pub fn end(&self) -> u64 {
        self.start + self.length
    }

    /// The part that lies inside `start..end`, which must overlap it.
    pub fn clip(&self, start: u64, end: u64) -> Self {
        let from = start.max(self.start);
        Self { start: from, length: end.min(self.end()) - from, value: self.value.skip(from - self.start) }
    }

    /// Appends this extent to an ascending list, growing the last one if this continues it.
    pub fn append_to(self, list: &mut Vec<Self>) {
        match list.last_mut() {
            Some(last) if last.end() == self.start && last.value.skip(last.length) == self.value => {
                last.length += self.length;
            }
            _ => list.push(self),
        }
    }
}

/// The parts of an ascending list that lie inside `start..end`.
pub fn overlapping<T: Sliceable>(
    list: &[Extent<T>],
    start: u64,
    end: u64,
) -> impl Iterator<Item = Extent<T>> {
    let first = list.partition_point(|extent| extent.end() <= start);
    let inside = list[first..].iter().take_while(move |extent| extent.start < end && start < end);
    inside.map(move |extent| extent.clip(start, end))
}

#[derive(Debug)]
pub struct ExtentMap<T> {
    by_start: BTreeMap<u64, Extent<T>>,
}

impl<T> Default for ExtentMap<T> {
    fn default() -> Self {
        Self { by_start: BTreeMap::new() }
    }
}

impl<T: Sliceable> ExtentMap<T> {
    pub fn insert(&mut self, extent: Extent<T>) {
        if extent.length > 0 {
            self.remove(extent.start, extent.end());
            self.by_start.insert(extent.start, extent);
        }
    }

    pub fn remove(&mut self, start: u64, end: u64) {
        while let Some((_, &old)) = self.by_start.range(..end).next_back().filter(|(_, e)| e.end() > start) {
            self.by_start.remove(&old.start);
            if old.end() > end {
                self.by_start.insert(end, old.clip(end, old.end()));
            }
            if old.start < start {
                self.by_start.insert(old.start, old.clip(old.start, start));
            }
        }
    }

    /// The extents in ascending order, with those that continue each other joined.
    pub fn into_sorted(self) -> Vec<Extent<T>> {
        let mut list = Vec::new();
        self.by_start.into_values().for_each(|extent| extent.append_to(&mut list));
        list
    }
}
