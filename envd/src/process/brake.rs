//! Slows down a command that goes on forking at its limit.
//!
//! The kernel copies a process before it refuses the fork, under locks that all users of the same libraries share.
//! With thousands queued there, a new command takes minutes to start, whatever its share of the CPU. A limit on
//! the bomb's CPU would stop it while it holds those locks, so it is frozen instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::guest::Cgroup;

/// A program that merely finds its limit is refused once or a few times.
const TOLERATED_REFUSALS: u64 = 64;
/// Long beside the time that thousands of forks in flight take to end, even under emulation.
const FREEZE: Duration = Duration::from_secs(30);

/// The refusals that have been paid for, which while it is frozen are all.
#[derive(Clone, Default)]
pub struct Brake(Arc<AtomicU64>);

impl Brake {
    /// Returns whether it has frozen the command, which thaws by itself.
    pub fn apply_if_due(&self, cgroup: &Cgroup) -> bool {
        let refusals = cgroup.refused_forks().saturating_sub(self.0.load(Ordering::Relaxed));
        if refusals < TOLERATED_REFUSALS || cgroup.set_frozen(true).is_err() {
            return false;
        }
        self.0.store(u64::MAX, Ordering::Relaxed);
        let (paid, cgroup) = (self.0.clone(), cgroup.clone());
        tokio::spawn(async move {
            tokio::time::sleep(FREEZE).await;
            paid.store(cgroup.refused_forks(), Ordering::Relaxed);
            // It fails if the command has been killed meanwhile.
            let _ = cgroup.set_frozen(false);
        });
        true
    }
}
