//! The cache's writing side: appending to the newest segment, and evicting to make room for the next.
//!
//! Eviction is LRU by second chance, as in CLOCK. When the oldest segment's turn comes, the entries that
//! were read since its last turn are kept and the rest go. If they are most of it, the whole segment counts
//! as new again and nothing is copied; otherwise they are copied to the segment that replaces it.

use std::fs;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;

use super::segment::{SLOT_SIZE, Segment, Slot};
use super::{Address, Cache, Key};

#[derive(Debug)]
pub struct Log {
    /// Every segment, the newest included.
    order: LruCache<u32, Arc<Segment>>,
    /// The segment being filled, and its first free slot.
    head: Option<(Arc<Segment>, u32)>,
    last_number: u32,
}

impl Log {
    /// Takes over segments, given oldest first.
    pub fn resume(segments: &[Arc<Segment>]) -> Self {
        let mut order = LruCache::unbounded();
        for segment in segments {
            order.put(segment.number, segment.clone());
        }
        let head = segments.last().and_then(|last| Some((last.clone(), last.filled()?)));
        Self { order, head, last_number: segments.last().map_or(0, |last| last.number) }
    }

    /// The most that the segments can take now, in slots.
    pub fn slots_in_use(&self, capacity: u32) -> u64 {
        let free = self.head.as_ref().map_or(0, |(_, filled)| capacity.saturating_sub(*filled));
        self.order.len() as u64 * u64::from(capacity) - u64::from(free)
    }

    /// `slots` must fill at most half a segment, so that they fit beside whatever an eviction keeps.
    pub fn append(&mut self, cache: &Cache, key: &Key, slots: &[u8]) -> io::Result<Address> {
        let count = (slots.len() / SLOT_SIZE) as u32;
        if self.head.as_ref().is_none_or(|(_, filled)| filled.saturating_add(count) > cache.segment_slots) {
            self.start_segment(cache)?;
        }
        let (segment, filled) = self.head.as_mut().expect("a segment was just started");
        let address = Address { segment: segment.number, slot: *filled };
        segment.write(*filled, slots)?;
        *filled += count;
        cache.index.put(key, address, |old| cache.segments.contains_key(&old.segment))?;
        Ok(address)
    }

    fn start_segment(&mut self, cache: &Cache) -> io::Result<()> {
        self.head = None;
        let kept = if self.order.len() >= cache.max_segments { self.evict(cache) } else { Vec::new() };
        // Number 0 would make an address that means "none".
        self.last_number = self.last_number.checked_add(1).unwrap_or(1);
        fs::create_dir_all(&cache.folder)?;
        let path = cache.segment_path(self.last_number);
        let segment = Arc::new(Segment::create(self.last_number, path, cache.segment_slots)?);
        cache.segments.insert(segment.number, segment.clone());
        cache.head_number.store(segment.number, Relaxed);
        self.order.put(segment.number, segment.clone());
        self.head = Some((segment, 0));
        kept.iter().try_for_each(|(key, slots)| self.append(cache, key, slots).map(drop))
    }

    /// Removes one segment, and returns its entries that are still in use: at most half a segment.
    fn evict(&mut self, cache: &Cache) -> Vec<(Key, Vec<u8>)> {
        let mut chances = self.order.len();
        while let Some((number, segment)) = self.order.pop_lru() {
            let mut used = segment.take_used();
            if used.len() > cache.segment_slots as usize / 2 {
                if chances > 0 {
                    chances -= 1;
                    self.order.put(number, segment);
                    continue;
                }
                used.clear();
            }
            let kept = used_entries(&segment, &used);
            cache.segments.remove(&number);
            segment.destroy();
            cache.counters.evictions.fetch_add(1, Relaxed);
            return kept;
        }
        Vec::new()
    }
}

fn used_entries(segment: &Segment, mut used: &[u32]) -> Vec<(Key, Vec<u8>)> {
    let mut entries = Vec::new();
    while let Some(&first) = used.first() {
        let slot = segment.read(first, 1);
        let start = slot.as_deref().and_then(Slot::check).filter(|slot| slot.number == 0);
        let entry = start.filter(|slot| (1..=used.len()).contains(&(slot.count as usize)));
        used = &used[entry.as_ref().map_or(1, |slot| slot.count as usize)..];
        entries.extend(entry.and_then(|slot| Some((slot.key, segment.read(first, slot.count)?))));
    }
    entries
}
