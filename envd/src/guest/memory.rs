//! Giving memory back to the host.

use std::fs;

use super::{Step, StepError};

/// Frees all page cache that no process maps, and joins free pages into runs.
pub fn reclaim() -> Result<(), StepError> {
    nix::unistd::sync();
    fs::write("/proc/sys/vm/drop_caches", "3").step("drop the page cache")?;
    fs::write("/proc/sys/vm/compact_memory", "1").step("compact memory")
}
