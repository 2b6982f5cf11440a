//! The cache's writing side: three queues of segments, and eviction to make room in them.
//!
//! Eviction is segmented LRU, kept by second chances. An entry starts on *trial*. When its segment's turn
//! comes it goes, unless a block of it was read twice; then it is *proven*. Proven entries get a turn only
//! while they take more than half of the room, and stay if they were read at all. So a scan of any length
//! only cycles the trial queue. *Pinned* entries get no turn.
//!
//! A segment that is mostly to be kept just changes its place. From any other, the keepers are copied.

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::index::Index;
use super::pins::Pins;
use super::segment::{Class, FILE_OVERHEAD, MAX_ENTRY_SLOTS, MAX_SLOTS, SLOT_SIZE, Segment};
use super::{Address, Cache, Key, tag_of, users};

/// How long the cache stays small after the disk was found full.
const FULL_DISK_RESPITE: Duration = Duration::from_secs(30);

/// What follows from the bound.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// For segments and the pins' lists.
    pub room: u64,
    /// An eviction frees a thirty-second of the cache, within limits.
    pub segment_slots: u32,
}

impl Geometry {
    pub fn new(bound: u64) -> Self {
        let fixed = Index::file_size(bound) + users::FILE_SIZE + 3 * FILE_OVERHEAD;
        let slots = (bound / 32 / SLOT_SIZE as u64).clamp((2 * MAX_ENTRY_SLOTS).into(), MAX_SLOTS.into());
        Self { room: bound.saturating_sub(fixed), segment_slots: slots as u32 }
    }

    pub fn segment_cost(self) -> u64 {
        Segment::position(self.segment_slots) + FILE_OVERHEAD
    }

    /// Pins leave an eighth, so that everything else can still be read at a fair speed.
    pub fn pin_limit(self) -> u64 {
        self.room.saturating_sub((self.room / 8).max(2 * self.segment_cost()))
    }

    /// How many segments ago an entry may have been written for its return to count as a second use.
    pub fn memory_span(self) -> u32 {
        (self.room / self.segment_cost() * 3 / 2) as u32
    }
}

#[derive(Debug)]
struct Queue {
    /// The head included.
    order: LruCache<u32, Arc<Segment>>,
    /// The segment being filled, and its first free slot.
    head: Option<(Arc<Segment>, u32)>,
    cost: u64,
}

#[derive(Debug)]
pub struct Log {
    queues: [Queue; 3],
    pub last_number: u32,
    pub geometry: Geometry,
    pub pins: Pins,
    /// A lower limit than the room, and when it ends.
    ceiling: Option<(u64, Instant)>,
}

impl Log {
    /// Takes over the files in the cache's folder.
    pub fn load(cache: &Cache) -> io::Result<Self> {
        let queues = Class::ALL.map(|_| Queue { order: LruCache::unbounded(), head: None, cost: 0 });
        let geometry = Geometry::new(cache.bound());
        let mut log = Self { queues, last_number: 0, geometry, pins: Pins::default(), ceiling: None };
        let mut found = Vec::new();
        fs::create_dir_all(&cache.common.folder)?;
        for entry in fs::read_dir(&cache.common.folder)? {
            let path = entry?.path();
            found.extend(Class::parse(&path));
            log.pins.load(&path)?;
        }
        found.sort_unstable_by_key(|(_, number)| *number);
        for (class, number) in found {
            let open = || Segment::existing(&cache.common, class, number).map(Arc::new);
            let segment = cache.segments.entry(number).or_try_insert_with(open)?.clone();
            log.push(segment);
            log.last_number = number;
        }
        Ok(log)
    }

    pub fn used(&self) -> u64 {
        self.queues.iter().map(|queue| queue.cost).sum::<u64>() + self.pins.file_cost()
    }

    pub fn cost(&self, class: Class) -> u64 {
        self.queues[class as usize].cost
    }

    /// Oldest first.
    pub fn segments(&self, class: Class) -> impl Iterator<Item = Arc<Segment>> {
        self.queues[class as usize].order.iter().rev().map(|(_, segment)| segment.clone())
    }

    /// Adds an entry, pinned or on trial.
    pub fn append(&mut self, cache: &Cache, key: &Key, slots: &[u8]) -> io::Result<Address> {
        let class = if self.pins.covers(tag_of(key)) { Class::Pinned } else { Class::Trial };
        let attempt = |log: &mut Self| {
            log.make_room(cache, slots.len() as u64 + FILE_OVERHEAD)?;
            cache.reserve.admit(slots.len() as u64)?;
            log.write(cache, class, key, slots)
        };
        match attempt(self) {
            Err(error) if is_disk_full(&error) && self.shed(cache, self.geometry.segment_cost()) => {
                attempt(self)
            }
            outcome => outcome,
        }
    }

    /// Gives up about `bytes` and stays that small for a while. False if there was nothing to give up.
    pub fn shed(&mut self, cache: &Cache, bytes: u64) -> bool {
        let before = self.used();
        let _ = self.shrink_to(cache, before.saturating_sub(bytes));
        let ceiling = self.used().max(self.cost(Class::Pinned) + self.geometry.segment_cost());
        self.ceiling = Some((ceiling, Instant::now() + FULL_DISK_RESPITE));
        self.used() < before
    }

    pub fn make_room(&mut self, cache: &Cache, bytes: u64) -> io::Result<()> {
        self.ceiling.take_if(|(_, until)| *until < Instant::now());
        let limit = self.ceiling.map_or(u64::MAX, |(ceiling, _)| ceiling).min(self.geometry.room);
        self.shrink_to(cache, limit.saturating_sub(bytes))
    }

    pub fn shrink_to(&mut self, cache: &Cache, target: u64) -> io::Result<()> {
        // Readers could otherwise keep every segment in use for ever.
        let mut chances = 2 * cache.segments.len() + (self.used() / self.geometry.segment_cost()) as usize;
        while self.used() > target {
            let share = target.saturating_sub(self.cost(Class::Pinned)) / 2;
            let proven = self.cost(Class::Proven) > share || self.cost(Class::Trial) == 0;
            let victim = self.segments(if proven { Class::Proven } else { Class::Trial }).next();
            let victim = victim.ok_or_else(|| io::Error::other("there is no room beside what is pinned"))?;
            self.take_turn(cache, &victim, chances > 0)?;
            chances = chances.saturating_sub(1);
        }
        Ok(())
    }

    fn take_turn(&mut self, cache: &Cache, segment: &Arc<Segment>, may_keep: bool) -> io::Result<()> {
        let marks = segment.marks();
        // Never one from before the cache shrank, which might hold more than the proven share.
        let mostly_kept =
            marks.keep.count() > segment.slots() / 4 * 3 && segment.slots() <= self.geometry.segment_slots;
        if may_keep && mostly_kept && self.reclassify(segment, Class::Proven).is_ok() {
            marks.keep.clear();
            return Ok(());
        }
        for (key, slots) in self.take_tail(cache, segment, |slot| may_keep && marks.keep.get(slot))? {
            if self.used() + slots.len() as u64 + FILE_OVERHEAD <= self.geometry.room {
                // On a full disk the eviction has to go on without them.
                let _ = self.write(cache, Class::Proven, &key, &slots);
            }
        }
        cache.common.evictions.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Removes a segment, or a segment's worth from the end of one that is from a larger cache. Returns the
    /// `wanted` entries of that part.
    pub fn take_tail(
        &mut self,
        cache: &Cache,
        segment: &Arc<Segment>,
        wanted: impl Fn(u32) -> bool,
    ) -> io::Result<Vec<(Key, Vec<u8>)>> {
        let cut = segment.slots().saturating_sub(self.geometry.segment_slots);
        let cut = if cut == 0 { 0 } else { cut - segment.label(cut).map_or(0, |label| label.number) };
        let entries = cache.current_entries(segment, cut..segment.slots(), wanted);
        let kept = entries.into_iter().filter_map(|(key, slots)| Some((key, segment.read(slots)?))).collect();
        self.queues[segment.class() as usize].head.take_if(|(head, _)| head.number == segment.number);
        if cut == 0 || self.charge(segment, || segment.truncate(cut)).is_err() {
            self.destroy(cache, segment)?;
        }
        Ok(kept)
    }

    pub fn destroy(&mut self, cache: &Cache, segment: &Segment) -> io::Result<()> {
        segment.destroy()?;
        self.pop(segment);
        cache.segments.remove(&segment.number);
        Ok(())
    }

    /// Moves a segment to the young end of a queue.
    pub fn reclassify(&mut self, segment: &Arc<Segment>, class: Class) -> io::Result<()> {
        self.pop(segment);
        let outcome = segment.reclassify(class);
        self.push(segment.clone());
        outcome
    }

    pub fn erase(&mut self, segment: &Segment, slots: Range<u32>) -> io::Result<()> {
        self.charge(segment, || segment.erase(slots))
    }

    fn write(&mut self, cache: &Cache, class: Class, key: &Key, slots: &[u8]) -> io::Result<Address> {
        let count = (slots.len() / SLOT_SIZE) as u32;
        let (segment, first) = match self.queues[class as usize].head.take() {
            Some((segment, filled)) if filled + count <= segment.slots() => (segment, filled),
            _ => (self.start_segment(cache, class)?, 0),
        };
        self.queues[class as usize].head = Some((segment.clone(), first + count));
        self.charge(&segment, || segment.write(first, slots))?;

        let address = Address { segment: segment.number, slot: first };
        let worth = |old| cache.segment_at(old).map_or(0, |segment| 1 + segment.class() as u8);
        let before = cache.index.read().put(tag_of(key), address, worth)?;
        // Without this, a working set a little larger than the trial queue would never prove itself.
        let left_lately = |old: Address| {
            worth(old) == 0 && self.last_number.wrapping_sub(old.segment) <= self.geometry.memory_span()
        };
        if before.is_some_and(left_lately) {
            segment.marks().read.set(first..first + count);
        }
        Ok(address)
    }

    fn start_segment(&mut self, cache: &Cache, class: Class) -> io::Result<Arc<Segment>> {
        // Number 0 would make an address that means "none".
        while {
            self.last_number = self.last_number.wrapping_add(1);
            self.last_number == 0 || cache.segments.contains_key(&self.last_number)
        } {}
        let slots = self.geometry.segment_slots;
        let segment = Arc::new(Segment::create(&cache.common, class, self.last_number, slots)?);
        cache.segments.insert(segment.number, segment.clone());
        self.push(segment.clone());
        Ok(segment)
    }

    /// Does something that changes what a segment costs.
    fn charge<T>(&mut self, segment: &Segment, change: impl FnOnce() -> T) -> T {
        let (queue, before) = (&mut self.queues[segment.class() as usize], segment.cost());
        let outcome = change();
        if queue.order.contains(&segment.number) {
            queue.cost = queue.cost - before + segment.cost();
        }
        outcome
    }

    fn push(&mut self, segment: Arc<Segment>) {
        let (queue, cost) = (&mut self.queues[segment.class() as usize], segment.cost());
        if queue.order.put(segment.number, segment).is_none() {
            queue.cost += cost;
        }
    }

    fn pop(&mut self, segment: &Segment) {
        let queue = &mut self.queues[segment.class() as usize];
        queue.head.take_if(|(head, _)| head.number == segment.number);
        queue.cost -= queue.order.pop(&segment.number).map_or(0, |segment| segment.cost());
    }
}

fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
