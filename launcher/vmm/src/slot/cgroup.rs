//! A slot's cgroup, which says what runs in the slot, gives it an equal share of the CPUs, and limits it.
//!
//! It is `aenv-POOL/SLOT` in the unified hierarchy, or in those of the `cpu` and `memory` controllers on a host with
//! cgroup v1. Being outside the server's own cgroup, VMs survive a service manager that restarts the server.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::error::or_absent;
use crate::process::PidFd;

static IS_UNIFIED: LazyLock<bool> = LazyLock::new(|| Path::new("/sys/fs/cgroup/cgroup.controllers").exists());

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 2] = ["cpu", "memory"];
/// The kernel's usual one.
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// A killed VMM lingers only while it waits for a drive or its memory file.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Cgroup {
    path: PathBuf,
    /// Its twin for memory, if that has a hierarchy of its own.
    memory: Option<PathBuf>,
}

/// Lets a process that is about to be executed move itself into a cgroup.
pub struct Door(Vec<File>);

impl Door {
    pub fn enter(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|mut file| file.write_all(b"0"))
    }
}

/// The controllers that this host does not offer to VMs, whose limits are then not enforced.
pub fn missing_controllers() -> Vec<&'static str> {
    let offered = fs::read_to_string(format!("{ROOT}/cgroup.controllers")).unwrap_or_default();
    let is_offered = |name: &str| match name {
        _ if *IS_UNIFIED => offered.split_whitespace().any(|it| it == name),
        "cpu" => Path::new(ROOT).join("cpu/cpu.cfs_quota_us").exists(),
        _ => Path::new(ROOT).join("memory/memory.limit_in_bytes").exists(),
    };
    CONTROLLERS.into_iter().filter(|name| !is_offered(name)).collect()
}

pub fn version() -> u32 {
    if *IS_UNIFIED { 2 } else { 1 }
}

impl Cgroup {
    pub fn of_pool(number: u32) -> Self {
        let under = |hierarchy: &str| Path::new(ROOT).join(hierarchy).join(format!("aenv-{number}"));
        static HAS_TWIN: LazyLock<bool> =
            LazyLock::new(|| !*IS_UNIFIED && !missing_controllers().contains(&"memory"));
        Self { path: under(if *IS_UNIFIED { "" } else { "cpu" }), memory: HAS_TWIN.then(|| under("memory")) }
    }

    pub fn child(&self, name: impl ToString) -> Self {
        let name = name.to_string();
        Self { path: self.path.join(&name), memory: self.memory.as_ref().map(|twin| twin.join(name)) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The twin comes second and goes first, so the main hierarchy lists all that exists.
    fn folders(&self) -> impl DoubleEndedIterator<Item = &PathBuf> {
        [&self.path].into_iter().chain(&self.memory)
    }

    pub fn create(&self) -> io::Result<()> {
        self.folders().try_for_each(fs::create_dir)
    }

    pub fn create_for_children(&self) -> io::Result<()> {
        self.folders().try_for_each(fs::create_dir_all)?;
        for name in CONTROLLERS.into_iter().filter(|_| *IS_UNIFIED) {
            let enable = |folder: &Path| fs::write(folder.join("cgroup.subtree_control"), format!("+{name}"));
            // A service manager has usually done the first.
            if let Err(error) =
                enable(&self.path).or_else(|_| enable(ROOT.as_ref()).and_then(|()| enable(&self.path)))
            {
                tracing::warn!(%error, "the cgroup controller `{name}` cannot be used, so that limit of VMs is off");
            }
        }
        Ok(())
    }

    /// A controller that the host lacks is passed over.
    pub fn limit(&self, millicpus: u32, memory_bytes: u64) -> io::Result<()> {
        let quota = u64::from(millicpus) * CPU_PERIOD_MICROSECONDS / 1000;
        let (cpu, memory) = match *IS_UNIFIED {
            true => ("cpu.max", "memory.max"),
            false => ("cpu.cfs_quota_us", "memory.limit_in_bytes"),
        };
        let set = |path: PathBuf, value: u64| {
            let file = File::options().write(true).open(path);
            or_absent(file.and_then(|mut file| file.write_all(value.to_string().as_bytes())))
        };
        match set(self.path.join(cpu), quota) {
            // v1 refuses more than an ancestor has, as in a container, and then that is the limit.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && !*IS_UNIFIED => {}
            outcome => outcome?,
        }
        set(self.memory.as_ref().unwrap_or(&self.path).join(memory), memory_bytes)
    }

    pub fn door(&self) -> io::Result<Door> {
        // Moving a single thread, as only v1 can, spares the wait for a lock that covers the whole machine.
        let file = if *IS_UNIFIED { "cgroup.procs" } else { "tasks" };
        self.folders()
            .map(|folder| File::options().write(true).open(folder.join(file)))
            .collect::<Result<_, _>>()
            .map(Door)
    }

    pub fn members(&self) -> io::Result<Vec<u32>> {
        match fs::read_to_string(self.path.join("cgroup.procs")) {
            Ok(text) => Ok(text.lines().filter_map(|line| line.parse().ok()).collect()),
            Err(error) => or_absent(Err(error)).map(|()| Vec::new()),
        }
    }

    /// Removes this cgroup and those below it. Fails if anything runs in them.
    pub fn remove(&self) -> io::Result<()> {
        self.children().try_for_each(|child| child.remove())?;
        self.folders().rev().try_for_each(|folder| or_absent(fs::remove_dir(folder)))
    }

    /// Kills all that runs in this cgroup and those below it, waits for it to end, and removes them.
    pub fn destroy(&self) -> io::Result<()> {
        let deadline = Instant::now() + EXIT_PATIENCE;
        loop {
            for process in self.kill()? {
                process.wait_until(deadline)?;
            }
            match self.remove() {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                result => return result,
            }
        }
    }

    fn kill(&self) -> io::Result<Vec<PidFd>> {
        let opened: Vec<_> =
            self.members()?.into_iter().filter_map(|pid| Some((pid, PidFd::open(pid).ok()?))).collect();
        // An ID that is still listed cannot have passed to a stranger before its descriptor was opened.
        let members = self.members()?;
        let mut killed: Vec<_> =
            opened.into_iter().filter(|(pid, _)| members.contains(pid)).map(|(_, fd)| fd).collect();
        killed.iter().for_each(PidFd::kill);
        for child in self.children() {
            killed.extend(child.kill()?);
        }
        Ok(killed)
    }

    fn children(&self) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| self.child(entry.file_name().display()))
    }
}
