//! What this process itself uses.

use std::fs;

use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};

use crate::Page;

/// What cannot be read is left out.
pub fn describe(page: &mut Page) {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name: &str| -> Option<u64> {
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    if let Some(kib) = field("VmRSS:") {
        page.gauge("process_resident_memory_bytes", "The memory that this process holds", kib << 10);
    }
    if let Some(threads) = field("Threads:") {
        page.gauge("process_threads", "Its threads", threads);
    }
    if let Ok(time) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID) {
        let seconds = std::time::Duration::from(time).as_secs_f64();
        page.real_counter("process_cpu_seconds_total", "The CPU time that it has used", seconds);
    }
    if let Ok(files) = fs::read_dir("/proc/self/fd") {
        page.gauge("process_open_fds", "Its open files", files.count() as u64);
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        page.gauge("process_max_fds", "How many files it may open", limit);
    }
}
