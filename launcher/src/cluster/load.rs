//! How busy this node is.

use std::time::{Duration, Instant};

use aenv_cluster::proto::Load;
use parking_lot::Mutex;

use crate::memory::host::{self, Host};
use crate::node::Node;

const CPU_PERIOD: Duration = Duration::from_secs(1);

pub fn measure(node: &Node) -> Load {
    let (host, starting) = (host::measure().unwrap_or(Host { total: 1, available: 0 }), node.starting());
    Load {
        room: node.memory.room(host).saturating_sub(starting),
        starting,
        cores: std::thread::available_parallelism().map_or(1, usize::from) as u32,
        cpu_used: cpu_used(),
        memory_used: node.memory.share_used(host),
        memory_mib: (host.total >> 20) as u32,
    }
}

/// Over the latest period.
fn cpu_used() -> f32 {
    static LATEST: Mutex<Option<(Instant, [u64; 2], f32)>> = Mutex::new(None);
    let mut latest = LATEST.lock();
    match *latest {
        Some((at, _, share)) if at.elapsed() < CPU_PERIOD => share,
        earlier => {
            let (before, now) = (earlier.map_or([0; 2], |(_, ticks, _)| ticks), ticks());
            let [busy, all] = [0, 1].map(|kind| now[kind].saturating_sub(before[kind]) as f32);
            latest.insert((Instant::now(), now, (busy / all.max(1.0)).min(1.0))).2
        }
    }
}

/// Those that were busy, and all.
fn ticks() -> [u64; 2] {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    // The fourth is idleness and the fifth waiting for disks. Those after the eighth are counted twice.
    let kinds: Vec<u64> = text.split_whitespace().skip(1).take(8).filter_map(|it| it.parse().ok()).collect();
    let all = kinds.iter().sum();
    [all - kinds.iter().skip(3).take(2).sum::<u64>(), all]
}
