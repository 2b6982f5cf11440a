//! What a guest tells of itself, for its metrics and its log. It is all the guest's own word.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub usage: Usage,
    /// The oldest that have not been reported.
    pub events: Vec<Event>,
    pub has_more_events: bool,
}

/// Sizes are bytes. Ticks are those of all CPUs since the boot.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub busy_ticks: u64,
    pub idle_ticks: u64,
    pub memory_total: u64,
    pub memory_used: u64,
    pub memory_cache: u64,
    pub disk_total: u64,
    pub disk_used: u64,
    /// Processes that the kernel has killed for memory since the boot. Since version 5.
    pub oom_kills: u64,
}

/// The start or the end of a command.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub at: SystemTime,
    pub pid: i32,
    pub message: String,
}
