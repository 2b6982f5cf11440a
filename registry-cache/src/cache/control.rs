//! What an operator can do to the cache as a whole. All of it blocks.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;

use super::index::{Bounds, Index};
use super::log::{Geometry, Log};
use super::segment::Class;
use super::{Cache, Key, tag_of};

const BOUNDS: std::ops::RangeInclusive<u64> = 2 << 20..=1 << 50;
/// Entries that are erased in one turn at the log.
const BATCH: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Store(#[from] crate::Error),
    #[error("cannot change the cache's files")]
    Files(#[from] io::Error),
    #[error("a cache cannot have a bound of {}", size(*.0))]
    Bound(u64),
    #[error(
        "pins would take {}, and a cache of {} has {} for them; unpin something, or resize the cache",
        size(*needed), size(*bound), size(*limit)
    )]
    PastBound { needed: u64, limit: u64, bound: u64 },
    #[error("{0} is pinned; unpin it first")]
    Pinned(String),
    #[error("{0} is not pinned")]
    NotPinned(String),
    #[error("the cache could not keep what was fetched; its disk may be full")]
    NotKept,
    #[error("this process has no cache")]
    NoCache,
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn check_bound(bound: u64) -> Result<(), ControlError> {
    if BOUNDS.contains(&bound) { Ok(()) } else { Err(ControlError::Bound(bound)) }
}

impl Cache {
    /// Keeps what fits, and returns once the files are within the new bound. Meanwhile hits are served, and
    /// misses are served but not kept.
    pub fn resize(&self, bound: u64) -> Result<(), ControlError> {
        check_bound(bound)?;
        self.with_log(|log| {
            let (needed, limit) = (log.pins.cost(), Geometry::new(bound).pin_limit());
            if needed > limit {
                return Err(ControlError::PastBound { needed, limit, bound });
            }
            let bounds = Bounds { current: bound, ..self.index.read().bounds };
            Ok(self.change_bounds(log, bounds)?)
        })
    }

    /// Drops all that is not pinned.
    pub fn clear(&self) -> Result<(), ControlError> {
        self.with_log(|log| {
            // So that coming back after this does not count as a second use.
            log.last_number = log.last_number.wrapping_add(log.geometry.memory_span());
            Ok(self.destroy_all(log, &[Class::Trial, Class::Proven])?)
        })
    }

    /// Frees an eighth of the cache for other users of a full disk, and stays that small for a while.
    /// False if there was nothing to free.
    pub fn give_way(&self) -> bool {
        let shed = |log: &mut Log| io::Result::Ok(log.shed(self, log.used().div_ceil(8)));
        self.with_log(shed).unwrap_or(false)
    }

    /// Drops those of the entries that are not pinned.
    pub(super) fn evict(&self, keys: &[Key]) -> io::Result<()> {
        let evicted = keys.chunks(BATCH).try_for_each(|keys| {
            self.with_log(|log| {
                let unpinned = keys.iter().filter(|key| !log.pins.covers(tag_of(key)));
                let mut found: Vec<_> = unpinned.filter_map(|key| self.find(key)).collect();
                found.iter().try_for_each(|read| self.index.read().remove(tag_of(&read.key)))?;
                // Slots straddle the filesystem's blocks, so neighbours free more if they go together.
                found.sort_unstable_by_key(|read| (read.segment.number, read.slots.start));
                found
                    .chunk_by(|a, b| a.segment.number == b.segment.number && a.slots.end == b.slots.start)
                    .try_for_each(|run| {
                        log.erase(&run[0].segment, run[0].slots.start..run[run.len() - 1].slots.end)
                    })
            })
        });
        self.holdings.in_doubt.store(true, Relaxed);
        evicted
    }

    /// For a start with no index, or with another configured bound. That bound comes before any pin.
    pub(super) fn start_with(&self, log: &mut Log, bounds: Bounds, index_is_new: bool) -> io::Result<()> {
        if index_is_new {
            self.destroy_all(log, &Class::ALL)?;
        }
        while log.pins.cost() > Geometry::new(bounds.current).pin_limit()
            && let Some(pin) = log.pins.list().into_iter().max_by_key(|pin| pin.bytes)
        {
            tracing::warn!(name = pin.name, "a pin is dropped, since the cache is now too small for it");
            self.remove_pin(log, &pin.name)?;
        }
        if index_is_new { Ok(()) } else { self.change_bounds(log, bounds) }
    }

    fn change_bounds(&self, log: &mut Log, bounds: Bounds) -> io::Result<()> {
        let (old, new) = (log.geometry, Geometry::new(bounds.current));
        // For a moment there are two indexes, and the larger bound has to cover both.
        let smaller_index = Index::file_size(bounds.current.min(self.bound()));
        let target = new.room.min(old.room.max(new.room) - smaller_index);
        log.geometry.segment_slots = new.segment_slots;
        let mut change = || {
            if log.cost(Class::Pinned) > new.pin_limit() {
                let pinned: Vec<_> = log.segments(Class::Pinned).collect();
                pinned.iter().try_for_each(|segment| self.release_segment(log, segment))?;
            }
            log.shrink_to(self, target)?;
            let path = self.common.folder.join("index");
            self.index.read().rebuilt(&path, bounds, |address| self.segment_at(address).is_some())
        };
        let index = change().inspect_err(|_| log.geometry = old)?;
        *self.index.write() = index;
        log.geometry = new;
        self.bound.store(bounds.current, Relaxed);
        Ok(())
    }

    fn destroy_all(&self, log: &mut Log, classes: &[Class]) -> io::Result<()> {
        let segments: Vec<_> = classes.iter().flat_map(|&class| log.segments(class)).collect();
        segments.iter().try_for_each(|segment| log.destroy(self, segment))
    }
}
