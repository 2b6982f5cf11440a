//! Lets the rounds that look at every device pass over a daemon in which nothing has happened.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// A change that nobody noted is found after this long.
const LONGEST_REST: Duration = Duration::from_secs(10);

static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

/// Something that goes on changing until this is dropped.
pub struct Change(());

impl Change {
    pub fn begin() -> Self {
        BEGUN.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
    }
}

/// To be called after the change.
pub fn note() {
    drop(Change::begin());
}

#[derive(Default)]
pub struct Sweep {
    /// How many changes had ended when it was last due, and when that was.
    last: Option<(u64, Instant)>,
}

impl Sweep {
    pub fn is_due(&mut self) -> bool {
        let is_due =
            self.last.is_none_or(|(ended, at)| BEGUN.load(SeqCst) != ended || at.elapsed() > LONGEST_REST);
        if is_due {
            self.last = Some((ENDED.load(SeqCst), Instant::now()));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_is_due_all_through_a_change_and_after_it() {
        let mut sweep = Sweep::default();
        assert!(sweep.is_due());
        let change = Change::begin();
        assert!(sweep.is_due() && sweep.is_due());
        drop(change);
        assert!(sweep.is_due());
    }
}
