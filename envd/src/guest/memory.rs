//! Giving memory back to the host.
//!
//! The balloon's driver reports free pages by itself, two seconds after they are freed. What is set up here
//! makes sure that memory which is not needed does become free.

use std::fs::{self, File};
use std::io::Read;

use aenv_envd_control::Layout;

use super::{Step, StepError};

/// DAMON frees page cache that has gone unused. It is meant for times of shortage and samples 200 times a
/// second; here it is always on, and slow enough for a thousand idle guests. Times are in microseconds.
const RECLAIM_SETTINGS: [(&str, &str); 9] = [
    ("sample_interval", "1000000"),
    ("aggr_interval", "5000000"),
    // Each page is spared once more if it was used since the last pass, so it goes after 30 seconds or so.
    ("min_age", "15000000"),
    ("quota_ms", "0"),
    ("quota_sz", "0"),
    ("wmarks_high", "1000"),
    ("wmarks_mid", "1000"),
    ("wmarks_low", "0"),
    // There is no swap.
    ("skip_anon", "Y"),
];

const KERNEL_SETTINGS: [(&str, &str); 3] = [
    // Each CPU keeps free pages that neither the balloon nor a snapshot knows of: now a megabyte at most.
    ("vm/percpu_pagelist_high_fraction", "1000000"),
    // Moving pages about for no request would only make the next snapshot larger.
    ("vm/compaction_proactiveness", "0"),
    // Another kernel would not match the layout that the host was told.
    ("kernel/kexec_load_disabled", "1"),
];

/// The notes of `/proc/kcore` end well within this.
const NOTES_BYTES: u64 = 64 << 10;

pub fn configure() -> Result<(), StepError> {
    for (name, value) in KERNEL_SETTINGS {
        fs::write(format!("/proc/sys/{name}"), value).step(format_args!("set {name}"))?;
    }
    // Left to itself, DAMON would watch only the largest range of memory.
    let end = end_of_memory(&fs::read_to_string("/proc/iomem").step("read /proc/iomem")?).to_string();
    let last = [("monitor_region_end", &*end), ("enabled", "Y")];
    for (name, value) in RECLAIM_SETTINGS.into_iter().chain(last) {
        fs::write(format!("/sys/module/damon_reclaim/parameters/{name}"), value)
            .step(format_args!("set damon_reclaim.{name}"))?;
    }
    Ok(())
}

/// What the host needs to tell which pages are free, if this kernel says it.
pub fn layout() -> Option<Layout> {
    let mut notes = Vec::new();
    File::open("/proc/kcore").ok()?.take(NOTES_BYTES).read_to_end(&mut notes).ok()?;
    let note = notes.split(|&byte| byte == 0).find(|text| text.starts_with(b"OSRELEASE="))?;
    Layout::from_vmcoreinfo(str::from_utf8(note).ok()?)
}

/// Frees all page cache that no process maps, and joins free pages into runs that the balloon takes.
pub fn reclaim() -> Result<(), StepError> {
    nix::unistd::sync();
    fs::write("/proc/sys/vm/drop_caches", "3").step("drop the page cache")?;
    fs::write("/proc/sys/vm/compact_memory", "1").step("compact memory")
}

/// A line reads `00100000-3fffffff : System RAM`.
fn end_of_memory(iomem: &str) -> u64 {
    let last =
        |line: &str| u64::from_str_radix(line.strip_suffix(" : System RAM")?.split_once('-')?.1, 16).ok();
    iomem.lines().filter_map(last).max().map_or(0, |last| last + 1)
}
