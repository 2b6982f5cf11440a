//! Which pages of its memory a restored guest wants first.
//!
//! Each capture has a memory file of its own, which the host has never cached. So a resumed guest would wait for
//! blockd some three hundred times, one after the other, before it answered its first command. It needs much the
//! same pages as it did the last time, and those are read into the host's cache together while its VMM starts.

use std::ops::Range;

use parking_lot::Mutex;

/// A shell's first command needs about three quarters of this.
const MOST_BYTES: u64 = 12 << 20;
const PIECE: u64 = 32 << 10;
/// The kernel reads no more than this for one piece of advice.
const LONGEST_RUN: u64 = 128 << 10;
/// A page that was read ahead looks wanted whether or not it was. So each time one piece in this many is left
/// out, and comes back only if the guest asks for it.
const LEFT_OUT: u32 = 16;

/// The first reads of one memory file.
#[derive(Default)]
pub struct EarlyPages(Mutex<Noted>);

#[derive(Default)]
struct Noted {
    reads: Vec<Range<u64>>,
    bytes: u64,
}

impl EarlyPages {
    pub fn note(&self, read: Range<u64>) {
        let mut noted = self.0.lock();
        if noted.bytes < MOST_BYTES {
            noted.bytes += read.end - read.start;
            noted.reads.push(read);
        }
    }

    /// What to read ahead in a later file of the same guest, in ascending order.
    pub fn expected(&self, is_local: impl Fn(Range<u64>) -> bool) -> Vec<Range<u64>> {
        let pieces = |Range { start, end }: Range<u64>| {
            (start..end).step_by(PIECE as usize).map(move |at| at..end.min(at + PIECE))
        };
        let mut pieces: Vec<_> = self.0.lock().reads.iter().cloned().flat_map(pieces).collect();
        pieces.retain(|piece| !rand::random_ratio(1, LEFT_OUT) && is_local(piece.clone()));
        pieces.sort_unstable_by_key(|piece| piece.start);
        let mut runs = Vec::<Range<u64>>::new();
        for piece in pieces {
            match runs.last_mut() {
                Some(run) if piece.start <= run.end && piece.end - run.start <= LONGEST_RUN => {
                    run.end = run.end.max(piece.end);
                }
                _ => runs.push(piece),
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_of_the_first_reads_are_expected_again_and_nothing_else() {
        let (pages, absent) = (EarlyPages::default(), 1 << 20);
        (0..1000).for_each(|number| pages.note(number * PIECE..(number + 1) * PIECE));
        let runs = pages.expected(|piece| piece.start >= absent);
        assert!(runs.iter().all(|run| run.start >= absent && run.end <= MOST_BYTES));
        assert!(runs.iter().all(|run| run.end - run.start <= LONGEST_RUN));
        assert!(runs.is_sorted_by(|before, after| before.end <= after.start));
        let bytes: u64 = runs.iter().map(|run| run.end - run.start).sum();
        assert!((MOST_BYTES / 2..MOST_BYTES - absent).contains(&bytes), "{bytes}");
    }
}
