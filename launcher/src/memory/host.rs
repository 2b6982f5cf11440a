//! How much memory the host has, or the container that aenv runs in if that has less.

use std::fs;

const LEAST_RESERVE: u64 = 256 << 20;
/// The root of what can be seen, which in a container is the container: its folder, the files for its limit and
/// its use, and the statistics that can be reclaimed. For cgroup v2, then v1.
const CGROUPS: [(&str, [&str; 2], [&str; 2]); 2] = [
    ("/sys/fs/cgroup", ["memory.max", "memory.current"], ["inactive_file", "active_file"]),
    (
        "/sys/fs/cgroup/memory",
        ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        ["total_inactive_file", "total_active_file"],
    ),
];

#[derive(Clone, Copy)]
pub struct Host {
    pub total: u64,
    pub available: u64,
}

impl Host {
    /// Kept free, for running guests to grow into while room is being made.
    pub fn reserve(self) -> u64 {
        (self.total / 20).max(LEAST_RESERVE)
    }
}

pub fn measure() -> Option<Host> {
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let host =
        Host { total: field(&memory, "MemTotal:")? << 10, available: field(&memory, "MemAvailable:")? << 10 };
    let container = CGROUPS.iter().find_map(|(folder, [limit, used], reclaimable)| {
        let read = |name: &str| fs::read_to_string(format!("{folder}/{name}")).ok();
        let total = read(limit)?.trim().parse().ok().filter(|&limit| limit < host.total)?;
        let (used, statistics) = (read(used)?.trim().parse().ok()?, read("memory.stat")?);
        let reclaimable: u64 = reclaimable.iter().filter_map(|name| field(&statistics, name)).sum();
        Some(Host { total, available: (total + reclaimable).saturating_sub(used).min(host.available) })
    });
    Some(container.unwrap_or(host))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name).and_then(|_| words.next()?.parse().ok())
    })
}
