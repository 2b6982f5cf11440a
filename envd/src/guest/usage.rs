//! What the guest's own processes are doing, as the kernel tells it. Nothing here touches the disk.

use std::fs;
use std::io;
use std::time::Duration;

use aenv_envd_control::Usage;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);
const KERNEL_THREAD: u64 = 0x0020_0000;

#[derive(Default)]
pub struct ProcessCensus {
    pub count: u32,
    /// Theirs, and that of all the ended ones that were waited for.
    pub cpu_time: Duration,
}

/// Counts all processes but envd and the kernel's threads.
pub fn processes() -> io::Result<ProcessCensus> {
    let mut census = ProcessCensus::default();
    for entry in fs::read_dir("/proc")? {
        let Some(pid) = entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()) else {
            continue;
        };
        // It may have ended since it was listed.
        let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let Some(stat) = Stat::parse(&String::from_utf8_lossy(&stat)) else { continue };
        if !stat.is_kernel {
            let is_envd = pid == 1;
            census.count += u32::from(!is_envd);
            let ticks = stat.children_ticks + if is_envd { 0 } else { stat.own_ticks };
            census.cpu_time += TICK * u32::try_from(ticks).unwrap_or(u32::MAX);
        }
    }
    Ok(census)
}

/// CPU, memory and the root filesystem, as `top`, `free` and `df` count them.
pub fn resources() -> io::Result<Usage> {
    let stat = fs::read_to_string("/proc/stat")?;
    // user, nice, system, idle, iowait, irq, softirq
    let ticks: Vec<u64> =
        stat.split_ascii_whitespace().skip(1).take(7).map_while(|it| it.parse().ok()).collect();
    let idle_ticks = ticks.iter().skip(3).take(2).sum();
    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |name| counter(&memory, name) << 10;
    let disk = nix::sys::statvfs::statvfs("/")?;
    let disk_used = disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size();
    Ok(Usage {
        busy_ticks: ticks.iter().sum::<u64>() - idle_ticks,
        idle_ticks,
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cache: bytes("Cached:"),
        disk_total: disk_used + disk.blocks_available() * disk.fragment_size(),
        disk_used,
        oom_kills: counter(&fs::read_to_string("/proc/vmstat")?, "oom_kill"),
    })
}

/// The number after `name` in one of the kernel's tables of names and numbers, or 0.
pub fn counter(table: &str, name: &str) -> u64 {
    let value =
        |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok();
    table.lines().find_map(value).unwrap_or(0)
}

/// Reads and writes of all drives, finished or not.
pub fn disk_requests() -> io::Result<u64> {
    let table = fs::read_to_string("/proc/diskstats")?;
    let rows = table.lines().map(|line| line.split_ascii_whitespace().skip(2).collect::<Vec<_>>());
    let drives = rows.filter(|row| row.first().is_some_and(|name| name.starts_with("vd")));
    let requests = |row: Vec<&str>| [1, 5, 9].map(|field| row.get(field)?.parse::<u64>().ok());
    Ok(drives.flat_map(requests).flatten().sum())
}

#[derive(Debug, PartialEq, Eq)]
struct Stat {
    is_kernel: bool,
    own_ticks: u64,
    children_ticks: u64,
}

impl Stat {
    /// Fields are numbered as in proc_pid_stat(5). The second is the name, which may hold anything.
    fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            is_kernel: field(9)? & KERNEL_THREAD != 0,
            own_ticks: field(14)? + field(15)?,
            children_ticks: field(16)? + field(17)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_a_process_off_as_the_kernels() {
        let text = "7 (a) S 0 0 0 0 0 2097152) S 1 7 7 0 -1 4194560 9 9 9 9 1 2 30 40 20 0 1";
        assert_eq!(Stat::parse(text), Some(Stat { is_kernel: false, own_ticks: 3, children_ticks: 70 }));
        assert_eq!(Stat::parse(""), None);
    }
}
