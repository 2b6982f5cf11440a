//! Keeps files that nobody uses out of the host's page cache.

use std::fs::File;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// Counts the rounds, of whatever length its owner likes, since something was last used.
#[derive(Debug, Default)]
pub struct Warmth(AtomicU8);

impl Warmth {
    pub fn touch(&self) {
        // Readers on many cores then share the line instead of taking it from each other.
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
        }
    }

    /// Ends a round. Returns 1 if it was used in that round, 2 if in the one before, and so on.
    pub fn age(&self) -> u8 {
        self.0.fetch_update(Relaxed, Relaxed, |rounds| rounds.checked_add(1)).map_or(u8::MAX, |old| old + 1)
    }

    /// Ends a round, and drops the cached pages of a file that has gone unused for two.
    pub fn cool(&self, file: &File) {
        // The first call only starts the writing of dirty pages, and that may take a while.
        if matches!(self.age(), 3 | 4 | 6 | 12) {
            let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }
}
