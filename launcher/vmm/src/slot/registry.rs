//! Gives each pool on the machine a number of its own, from which its user IDs and cgroups follow.
//!
//! A number is a symbolic link to the pool's folder. The links are lost at a reboot, as the VMs are.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::cgroup::Cgroup;
use crate::error::or_absent;

const REGISTRY: &str = "/run/aenv/pools";

/// Keeps every user ID below 2³¹, where some programs take it for negative.
const MAX_POOLS: u32 = 4000;

/// The number that `dir` already has, or else a new one. It is not taken back while the file is open.
pub fn number_of(dir: &Path) -> io::Result<(u32, File)> {
    fs::create_dir_all(REGISTRY)?;
    let lock = File::open(REGISTRY)?;
    lock.lock()?;
    let number = find_or_claim(dir).and_then(|number| {
        let cgroup = Cgroup::of_pool(number);
        fs::create_dir_all(cgroup.path())?;
        let in_use = File::open(cgroup.path())?;
        in_use.lock_shared().map(|()| (number, in_use))
    });
    // Not left to the close, since a child that is being spawned may share the descriptor.
    lock.unlock()?;
    number
}

fn find_or_claim(dir: &Path) -> io::Result<u32> {
    for entry in fs::read_dir(REGISTRY)? {
        let Some(number) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let Ok(owner) = fs::read_link(link(number)) else { continue };
        if owner == dir {
            return Ok(number);
        }
        // A pool that was deleted without a reset keeps its number until its last VM has ended.
        if matches!(owner.try_exists(), Ok(false))
            && !is_open(number)
            && Cgroup::of_pool(number).remove().is_ok()
        {
            give_up(number)?;
        }
    }
    // A cgroup with no link belongs to a pool that has another /run, as in a container.
    let is_free = |&number: &u32| !link(number).is_symlink() && !Cgroup::of_pool(number).path().exists();
    let number =
        (0..MAX_POOLS).find(is_free).ok_or_else(|| io::Error::other(format!("{REGISTRY} is full")))?;
    symlink(dir, link(number))?;
    Ok(number)
}

/// The folder of a pool in another mount namespace may look deleted from here.
fn is_open(number: u32) -> bool {
    File::open(Cgroup::of_pool(number).path()).is_ok_and(|cgroup| cgroup.try_lock().is_err())
}

pub fn give_up(number: u32) -> io::Result<()> {
    or_absent(fs::remove_file(link(number)))
}

fn link(number: u32) -> PathBuf {
    Path::new(REGISTRY).join(number.to_string())
}
