//! A slot's cgroup, which says what runs in the slot and gives it an equal share of the CPUs.
//!
//! It is `aenv-POOL/SLOT` in the unified hierarchy, or in that of the `cpu` controller on a host with cgroup
//! v1. Being outside the server's own cgroup, VMs survive a service manager that restarts the server.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::error::or_absent;
use crate::process::PidFd;

static IS_UNIFIED: LazyLock<bool> = LazyLock::new(|| Path::new("/sys/fs/cgroup/cgroup.controllers").exists());

/// A killed VMM lingers only while it waits for a drive or its memory file.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Cgroup(PathBuf);

/// Lets a process that is about to be executed move itself into a cgroup.
pub struct Door(File);

impl Door {
    pub fn enter(&self) -> io::Result<()> {
        (&self.0).write_all(b"0")
    }
}

impl Cgroup {
    pub fn of_pool(number: u32) -> Self {
        let root = if *IS_UNIFIED { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/cpu" };
        Self(format!("{root}/aenv-{number}").into())
    }

    pub fn child(&self, index: u32) -> Self {
        Self(self.0.join(index.to_string()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> io::Result<()> {
        fs::create_dir(&self.0)
    }

    pub fn create_for_children(&self) -> io::Result<()> {
        match self.create() {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if *IS_UNIFIED && let Err(error) = fs::write(self.0.join("cgroup.subtree_control"), "+cpu") {
            tracing::debug!(%error, "the host does not offer the cpu controller, so VMs compete by thread");
        }
        Ok(())
    }

    pub fn door(&self) -> io::Result<Door> {
        // Moving a single thread, as only v1 can, spares the wait for a lock that covers the whole machine.
        let file = if *IS_UNIFIED { "cgroup.procs" } else { "tasks" };
        File::options().write(true).open(self.0.join(file)).map(Door)
    }

    pub fn members(&self) -> io::Result<Vec<u32>> {
        match fs::read_to_string(self.0.join("cgroup.procs")) {
            Ok(text) => Ok(text.lines().filter_map(|line| line.parse().ok()).collect()),
            Err(error) => or_absent(Err(error)).map(|()| Vec::new()),
        }
    }

    /// Removes this cgroup and those below it. Fails if anything runs in them.
    pub fn remove(&self) -> io::Result<()> {
        self.children().try_for_each(|child| child.remove())?;
        or_absent(fs::remove_dir(&self.0))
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
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| Self(entry.path()))
    }
}
