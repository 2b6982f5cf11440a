//! The command that starts Firecracker in an empty jail.
//!
//! The jailer copies Firecracker into every jail and refuses a link, so that no two VMMs share a page.

use std::ffi::{CStr, CString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use firecracker_rs_sdk::jailer::JailerOption;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::error::Step;
use crate::jail::{Jail, SOCKET};
use crate::{Result, Slot};

/// Each slot is a base folder of its own, so one ID does for all.
const JAIL_ID: &str = "vm";

#[derive(Clone)]
pub struct Jailer {
    program: PathBuf,
    firecracker: PathBuf,
}

impl Jailer {
    pub fn new(program: PathBuf, firecracker: &Path) -> Result<Self> {
        // The jailer names the jail after the real file.
        let firecracker = firecracker.canonicalize().step(format_args!("find {}", firecracker.display()))?;
        Ok(Self { program, firecracker })
    }

    pub fn jail(&self, slot: &Slot) -> Jail {
        Jail::of(
            slot,
            &format!("{}/{JAIL_ID}/root", self.firecracker.file_name().unwrap_or_default().display()),
        )
    }

    /// `base` is the slot's folder. Blocks.
    pub fn prepare(&self, base: &Path, jail: &Jail) -> Result<Command> {
        jail.create(&[], None)?;
        let id = jail.uid as usize;
        let mut command = JailerOption::new(&self.program, &self.firecracker, JAIL_ID, id, id)
            .chroot_base_dir(Some(base))
            .build_cmd()
            .map_err(io::Error::other)
            .step("make the jailer's arguments")?;
        command.args(["--", "--api-sock", SOCKET, "--level", "Warning"]);
        let root =
            CString::new(jail.root.as_os_str().as_bytes()).map_err(io::Error::from).step("name the jail")?;
        // SAFETY: the closure makes only system calls: it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || allow_devices_and_programs(&root)) };
        Ok(command)
    }
}

/// The jail needs both, even if the filesystem that it is on was mounted to forbid them.
fn allow_devices_and_programs(root: &CStr) -> io::Result<()> {
    let apply = |flags| mount(Some(root), root, None::<&str>, flags, None::<&str>);
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, c"/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    apply(MsFlags::MS_BIND)?;
    Ok(apply(MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID)?)
}
