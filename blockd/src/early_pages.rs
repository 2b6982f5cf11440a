//! Which pages of its memory a restored guest wants first.
//!
//! A new memory file has nothing in the host's cache. So a resumed guest would wait for blockd some four hundred
//! times, one after the other, before it answered its first command. It needs much the same pages as it did the
//! last time, and those are read into the host's cache together while its VMM starts.

use std::ops::Range;

use parking_lot::Mutex;
use rand::seq::SliceRandom;

/// Of one file's reads. A shell's first command needs nearly all of this, since its pages are scattered.
const MOST_NOTED: u64 = 28 << 20;
const MOST_PIECES: usize = (40 << 20) / PIECE as usize;
const PIECE: u64 = 32 << 10;
/// The kernel reads no more than this for one piece of advice.
pub const LONGEST_RUN: u64 = 128 << 10;
/// A page that was read ahead looks wanted whether or not it was. So each time one piece in this many is left
/// out, and comes back only if the guest asks for it.
const LEFT_OUT: usize = 8;

/// The first reads of one memory file.
#[derive(Default)]
pub struct EarlyPages(Mutex<Noted>);

#[derive(Default)]
struct Noted {
    /// In ascending order.
    read_ahead: Vec<Range<u64>>,
    /// The others.
    faults: Vec<Range<u64>>,
    fault_bytes: u64,
    is_closed: bool,
}

impl EarlyPages {
    /// The bytes that were read ahead, and those that were waited for, as far as they are noted.
    pub fn totals(&self) -> (u64, u64) {
        let noted = self.0.lock();
        (noted.read_ahead.iter().map(|run| run.end - run.start).sum(), noted.fault_bytes)
    }

    /// Notes no more.
    pub fn close(&self) {
        self.0.lock().is_closed = true;
    }

    pub fn note(&self, read: Range<u64>) {
        let mut noted = self.0.lock();
        let ahead = noted.read_ahead.get(noted.read_ahead.partition_point(|run| run.end < read.end));
        if !noted.is_closed
            && noted.fault_bytes < MOST_NOTED
            && ahead.is_none_or(|run| read.start < run.start)
        {
            noted.fault_bytes += read.end - read.start;
            noted.faults.push(read);
        }
    }

    /// Returns what to read ahead in this file, given an earlier one of the same guest.
    pub fn inherit(&self, earlier: &Self, is_local: impl Fn(Range<u64>) -> bool) -> Vec<Range<u64>> {
        let cut = |ranges: &[Range<u64>]| -> Vec<_> {
            let pieces = |&Range { start, end }: &Range<u64>| {
                (start..end).step_by(PIECE as usize).map(move |at| at..end.min(at + PIECE))
            };
            ranges.iter().flat_map(pieces).collect()
        };
        let (mut pieces, mut older) = {
            let earlier = earlier.0.lock();
            (cut(&earlier.faults), cut(&earlier.read_ahead))
        };
        older.shuffle(&mut rand::rng());
        pieces.extend(older.split_off(older.len() / LEFT_OUT));
        pieces.truncate(MOST_PIECES);
        pieces.retain(|piece| is_local(piece.clone()));
        pieces.sort_unstable_by_key(|piece| piece.start);

        let mut runs = Vec::<Range<u64>>::new();
        for piece in pieces {
            match runs.last_mut() {
                Some(run) if piece.end <= run.end => {}
                Some(run) if piece.start <= run.end && piece.end - run.start <= LONGEST_RUN => {
                    run.end = piece.end
                }
                _ => runs.push(piece),
            }
        }
        self.0.lock().read_ahead.clone_from(&runs);
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(runs: &[Range<u64>], within: Range<u64>) -> u64 {
        runs.iter().filter(|run| within.contains(&run.start)).map(|run| run.end - run.start).sum()
    }

    #[test]
    fn what_a_guest_asks_for_is_read_ahead_at_once_and_what_it_does_not_fades() {
        let (mut pages, absent, far) = (EarlyPages::default(), 1 << 20, 1 << 30);
        (0..1000).for_each(|number| pages.note(number * PIECE..(number + 1) * PIECE));
        for generation in 0..30 {
            let next = EarlyPages::default();
            let runs = next.inherit(&pages, |piece| piece.start >= absent);
            assert!(runs.iter().all(|run| run.start >= absent && run.end - run.start <= LONGEST_RUN));
            let (old, new) = (bytes(&runs, 0..far), bytes(&runs, far..u64::MAX));
            match generation {
                0 => assert_eq!((old, new), (MOST_NOTED - absent, 0)),
                1 => assert_eq!(new, 200 * PIECE),
                29 => assert!(old < 2 << 20 && new > 140 * PIECE, "{old} {new}"),
                _ => {}
            }
            runs.into_iter().for_each(|run| next.note(run));
            (0..200).for_each(|number| next.note(far + number * PIECE..far + (number + 1) * PIECE));
            pages = next;
        }
    }
}
