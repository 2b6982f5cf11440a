//! Keeps commands from taking what envd and the next command need, and tells what befell each.
//!
//! Every command runs in `commands/N` of the guest's cgroup tree. envd stays at the root, where no limit applies,
//! and where each of its threads weighs as much with the scheduler as all commands together. It needs no other
//! shield: the kernel never kills process 1 for memory, its code is in the initramfs and so is never paged out,
//! and root is exempt from the limit on all open files.
//!
//! The rest of the tree is left to systemd and Docker.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{Pid, UnlinkatFlags, unlinkat};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::usage::counter;
use super::{Step, StepError};

const PARENT: &str = "commands";
const CONTROLLERS: &str = "+cpu +memory +pids";

/// What all commands together must leave to envd.
const ENVD_BYTES: u64 = 8 << 20;
/// What one command must leave to the others, which is enough for a shell and a few tools.
const NEWCOMER_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Limits {
    /// Processes and threads.
    tasks: u64,
    memory_bytes: u64,
}

impl Limits {
    /// Those of all commands together, and those of each.
    fn share(machine: Self) -> (Self, Self) {
        let memory_bytes = machine.memory_bytes - ENVD_BYTES.min(machine.memory_bytes / 16);
        let all = Self { tasks: machine.tasks - machine.tasks / 8, memory_bytes };
        // A third is also what systemd gives a user.
        let memory_bytes = memory_bytes - NEWCOMER_BYTES.min(memory_bytes / 8);
        (all, Self { tasks: machine.tasks / 3, memory_bytes })
    }
}

pub struct Cgroups {
    root: Cgroup,
    all: Limits,
    each: Limits,
    made: AtomicU64,
}

impl Cgroups {
    pub fn prepare() -> Result<Self, StepError> {
        let (all, each) = Limits::share(machine_limits().step("read the kernel's limits")?);
        let root = Cgroup { tree: private_mount().step("open the cgroups")?.into(), path: ".".into() };
        let cgroups = Self { root, all, each, made: AtomicU64::new(0) };
        cgroups.make_parent().step("make the commands' cgroup")?;
        Ok(cgroups)
    }

    /// Makes one for a command. Returns it with the file to which a process writes `0` to join it.
    pub fn create(&self) -> io::Result<(Cgroup, File)> {
        let cgroup = self.root.child(&format!("{PARENT}/{}", self.made.fetch_add(1, Ordering::Relaxed)));
        let make = || cgroup.make(self.each).and_then(|()| cgroup.open("cgroup.procs", OFlag::O_WRONLY));
        // Root in the guest may have removed the parent, or its controllers.
        let entrance = make().or_else(|_| self.make_parent().and_then(|()| make()));
        entrance.inspect_err(|_| cgroup.remove()).map(|entrance| (cgroup, entrance))
    }

    /// Waits until the count of all commands' refused forks is no longer `seen`, and returns it.
    pub async fn await_refusal(&self, seen: u64) -> io::Result<u64> {
        loop {
            let events = self.root.child(PARENT).open("pids.events", OFlag::O_RDONLY)?;
            // The kernel signals each change after this read.
            let count = counter(&io::read_to_string(&events)?, "max");
            if count != seen {
                return Ok(count);
            }
            // SAFETY: a `File` stays open, and the same, for as long as it is owned.
            let events = unsafe { AsyncFd::register_with_interest(events, Interest::PRIORITY) }?;
            events.ready(Interest::PRIORITY).await?.retain_ready();
        }
    }

    fn make_parent(&self) -> io::Result<()> {
        let parent = self.root.child(PARENT);
        self.root.write("cgroup.subtree_control", CONTROLLERS)?;
        parent.make(self.all)?;
        parent.write("cgroup.subtree_control", CONTROLLERS)
    }
}

/// What cannot be read of one, because it has been removed, counts as nothing.
#[derive(Clone)]
pub struct Cgroup {
    tree: Arc<OwnedFd>,
    path: String,
}

impl Cgroup {
    /// How many of its processes the kernel has killed for memory. Each is counted before it dies.
    pub fn oom_kills(&self) -> u64 {
        counter(&self.read("memory.events"), "oom_kill")
    }

    /// Those refused for its own limit, rather than for that of all commands.
    pub fn refused_forks(&self) -> u64 {
        counter(&self.read("pids.events"), "max")
    }

    /// Each process stops where it holds no lock of the kernel's, and can still be killed.
    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        self.write("cgroup.freeze", if is_frozen { "1" } else { "0" })
    }

    pub fn is_populated(&self) -> bool {
        counter(&self.read("cgroup.events"), "populated") > 0
    }

    pub fn processes(&self) -> Vec<Pid> {
        let pids = self.read("cgroup.procs");
        pids.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).map(Pid::from_raw).collect()
    }

    /// No fork can outrun this.
    pub fn kill(&self) -> io::Result<()> {
        self.write("cgroup.kill", "1")
    }

    /// One in which its command has made cgroups of its own stays.
    pub fn remove(&self) {
        let _ = unlinkat(&self.tree, &*self.path, UnlinkatFlags::RemoveDir);
    }

    fn child(&self, name: &str) -> Self {
        Self { tree: self.tree.clone(), path: format!("{}/{name}", self.path) }
    }

    fn make(&self, limits: Limits) -> io::Result<()> {
        match mkdirat(&self.tree, &*self.path, Mode::from_bits_truncate(0o755)) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        self.write("pids.max", &limits.tasks.to_string())?;
        self.write("memory.max", &limits.memory_bytes.to_string())
    }

    fn open(&self, name: &str, access: OFlag) -> io::Result<File> {
        let path = format!("{}/{name}", self.path);
        Ok(openat(&self.tree, &*path, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    fn read(&self, name: &str) -> String {
        self.open(name, OFlag::O_RDONLY).and_then(io::read_to_string).unwrap_or_default()
    }

    fn write(&self, name: &str, value: &str) -> io::Result<()> {
        self.open(name, OFlag::O_WRONLY)?.write_all(value.as_bytes())
    }
}

fn machine_limits() -> io::Result<Limits> {
    let setting = |name: &str| {
        fs::read_to_string(format!("/proc/sys/kernel/{name}"))?
            .trim()
            .parse::<u64>()
            .map_err(io::Error::other)
    };
    Ok(Limits {
        tasks: setting("threads-max")?.min(setting("pid_max")?),
        memory_bytes: counter(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:") << 10,
    })
}

/// A mount of the tree that is attached nowhere, so that the guest may unmount or cover its own.
fn private_mount() -> io::Result<OwnedFd> {
    let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
    // SAFETY: open_tree only reads the path, which outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, c"/sys/fs/cgroup".as_ptr(), flags) };
    let fd = Errno::result(fd)? as RawFd;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_guest_keeps_less_back() {
        let mib = |tasks, mib: u64| Limits { tasks, memory_bytes: mib << 20 };
        assert_eq!(Limits::share(mib(7200, 900)), (mib(6300, 892), mib(2400, 876)));
        let (all, each) = Limits::share(mib(600, 32));
        assert_eq!((all, each.tasks, each.memory_bytes >> 20), (mib(525, 30), 200, 26));
    }
}
