//! Reading ahead of sequential reads.
//!
//! The window is half of what has been read in a row, so at most a third of what is fetched for a short run is never
//! read. Past the size of a program or a library it opens faster, since each doubling costs round trips.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Stack;
use crate::fetch::{Fill, Tenant};

/// Files lie side by side, and a kernel reads around a page fault: shorter runs are often chance.
const MIN_RUN: u64 = 1 << 20;
const LONG_RUN: u64 = 8 << 20;
/// Up to here it opens faster.
const QUICK_WINDOW: u64 = 32 << 20;
const MAX_WINDOW: u64 = 64 << 20;
/// More is asked for when half of the window has been read, or this much.
const LONGEST_STEP: u64 = 8 << 20;
/// A window takes at most this share of the cache, so that many readers do not evict each other's.
const WINDOWS_PER_CACHE: u64 = 64;
/// A guest's requests overtake each other.
const SLACK: u64 = 256 << 10;
const STREAMS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The end of the reads, and of what was asked for ahead of them.
    read_to: u64,
    asked_to: u64,
    /// The bytes that were read. Strides that only land near each other count for little.
    run: u64,
}

/// Follows the reads of one device.
pub struct ReadAhead {
    /// The latest first.
    streams: Mutex<[Stream; STREAMS]>,
    tenant: Tenant,
}

impl Default for ReadAhead {
    fn default() -> Self {
        Self { streams: Mutex::default(), tenant: Tenant::unique() }
    }
}

impl ReadAhead {
    /// To be told of every read, whether or not it hits. It never waits.
    pub fn note(&self, stack: &Arc<Stack>, read: Range<u64>) {
        let fetcher = stack.fetcher();
        let Some(cache) = fetcher.cache().filter(|cache| !cache.is_failing()) else { return };
        let Some(range) = self.advance(read, (cache.bound() / WINDOWS_PER_CACHE).min(MAX_WINDOW)) else {
            return;
        };
        let stack = stack.clone();
        fetcher.runtime.spawn(self.tenant.scope(async move {
            let absent = stack.fetcher().absent(stack.chunks(range).collect(), false).await?;
            // If it fails, the read itself will try again and say why.
            stack.fill(absent, Fill::ahead()).await
        }));
    }

    /// Returns the range to fetch, if it is time for another.
    fn advance(&self, read: Range<u64>, max_window: u64) -> Option<Range<u64>> {
        let mut streams = self.streams.lock();
        let found = streams.iter().position(|it| it.run > 0 && it.read_to.abs_diff(read.start) <= SLACK);
        streams[..=found.unwrap_or(STREAMS - 1)].rotate_right(1);
        let stream = &mut streams[0];
        if found.is_none() {
            *stream = Stream::default();
        }
        stream.run += read.end - read.start;
        stream.read_to = stream.read_to.max(read.end);
        let quick = (stream.run / 2 + 4 * stream.run.saturating_sub(LONG_RUN)).min(QUICK_WINDOW);
        let window = quick.max(stream.run / 2).min(max_window);
        let due = stream.read_to + window - (window / 2).min(LONGEST_STEP);
        if found.is_none() || stream.run < MIN_RUN || stream.asked_to > due {
            return None;
        }
        let range = stream.asked_to.max(stream.read_to)..stream.read_to + window;
        stream.asked_to = range.end;
        Some(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_grows_to_its_limit_for_each_of_two_readers_and_never_for_scattered_reads() {
        let (ahead, step) = (ReadAhead::default(), 128 << 10);
        let mut asked = [Vec::new(), Vec::new()];
        for number in 0..1000 {
            for (reader, asked) in asked.iter_mut().enumerate() {
                let start = ((reader as u64) << 30) + number * step;
                asked.extend(ahead.advance(start..start + step, 8 << 20));
            }
            let scattered = (4 << 30) + (number * 7919 % 1000) * (4 << 20);
            assert_eq!(ahead.advance(scattered..scattered + (1 << 20), 8 << 20), None);
        }
        for asked in asked {
            assert!(asked.windows(2).all(|pair| pair[0].end == pair[1].start));
            let lengths: Vec<_> = asked.iter().map(|range| range.end - range.start).collect();
            assert_eq!((lengths[0], lengths[lengths.len() - 1]), (512 << 10, 4 << 20));
        }
    }
}
