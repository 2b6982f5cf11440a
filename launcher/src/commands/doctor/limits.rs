//! Whether the kernel's limits allow as many sandboxes as the host's memory does.

use nix::sys::resource::{Resource, getrlimit};

use super::{Finding, read};
use crate::memory::{START_COST, host};

/// The daemons raise their soft limit to the hard one. This allows for a few connections to each sandbox.
const FILES_EACH: u64 = 32;
/// A setting, and how much of it to allow for a sandbox.
const SETTINGS: [(&str, u64); 7] = [
    ("fs.file-max", 2 * FILES_EACH),
    // A VMM's threads.
    ("kernel.pid_max", 16),
    ("kernel.threads-max", 16),
    ("user.max_net_namespaces", 2),
    // One table holds the neighbours of all namespaces, and each link has one at either end.
    ("net.ipv4.neigh.default.gc_thresh3", 4),
    ("net.netfilter.nf_conntrack_max", 64),
    // Clients that all start at once.
    ("net.core.somaxconn", 1),
];
const FILE: &str = "/etc/sysctl.d/60-aenv.conf";

pub fn check() -> Finding {
    let sandboxes = host::measure().map_or(0, |host| host.total / START_COST);
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(_, hard)| hard);
    judge(sandboxes, files, |name| read(&format!("/proc/sys/{}", name.replace('.', "/"))).parse().ok())
}

/// A setting that cannot be read is not there, or is another namespace's.
fn judge(sandboxes: u64, files: u64, setting: impl Fn(&str) -> Option<u64>) -> Finding {
    let (mut low, mut remedy) = (Vec::new(), Vec::new());
    let enough = |each: u64| (sandboxes * each).next_power_of_two();
    if files < sandboxes * FILES_EACH {
        low.push(format!("open files ({files})"));
        remedy.push(format!("ulimit -n {0}  # under systemd, LimitNOFILE={0}", enough(FILES_EACH)));
    }
    for (name, each) in SETTINGS {
        if let Some(value) = setting(name).filter(|&value| value < sandboxes * each) {
            low.push(format!("{name} ({value})"));
            remedy.push(format!("sysctl -w {name}={} | tee -a {FILE}", enough(each)));
        }
    }
    let measure = format!("the {sandboxes} sandboxes that this host's memory could hold");
    if low.is_empty() {
        return Finding::ok(format!("open files, tasks and network tables suffice for {measure}"));
    }
    Finding { remedy, ..Finding::limited(format!("too low for {measure}: {}", low.join(", "))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_enough_depends_on_the_hosts_memory() {
        let usual = |name: &str| name.ends_with("gc_thresh3").then_some(1024);
        assert!(judge(100, 4096, usual).remedy.is_empty());
        let Finding { detail, remedy, .. } = judge(4000, 4096, usual);
        assert!(detail.ends_with("open files (4096), net.ipv4.neigh.default.gc_thresh3 (1024)"), "{detail}");
        assert!(remedy[0].starts_with("ulimit -n 131072 "));
        assert!(remedy[1].starts_with("sysctl -w net.ipv4.neigh.default.gc_thresh3=16384 "));
    }
}
