//! Furnishes a jail, and makes the command that starts Firecracker in it.
//!
//! Files are bound into the jail by the new process itself, in a mount namespace of its own, just before it
//! becomes the jailer. So the mounts never show on the host and end with the process.
//!
//! The jailer copies Firecracker into every jail and refuses a link, so that no two VMMs share a page.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use firecracker_rs_sdk::jailer::JailerOption;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::error::Step;
use crate::jail::{Jail, SOCKET};
use crate::{Result, Slot};

/// Each slot is a base folder of its own, so one ID does for all.
const JAIL_ID: &str = "vm";

/// What a jail holds, by name.
pub struct Contents {
    pub placeholders: &'static [&'static str],
    pub state: Option<Vec<u8>>,
    /// Files that the VMM's user might not be allowed to read where they are.
    pub copied: Vec<(&'static str, PathBuf)>,
    /// Files and block devices that the VMM uses in place.
    pub shared: Vec<(&'static str, PathBuf)>,
}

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
    pub fn prepare(&self, base: &Path, jail: &Jail, contents: Contents) -> Result<Command> {
        jail.create(contents.placeholders, contents.state.as_deref())?;
        for (name, source) in contents.copied {
            let copied = fs::copy(&source, jail.root.join(name)).and_then(|_| jail.hand_over(name));
            copied.step(format_args!("copy {} into the jail", source.display()))?;
        }
        let mut binds = Vec::new();
        for (name, source) in contents.shared {
            binds.extend(
                share(jail, name, &source).step(format_args!("put {} in the jail", source.display()))?,
            );
        }

        let id = jail.uid as usize;
        let mut command = JailerOption::new(&self.program, &self.firecracker, JAIL_ID, id, id)
            .chroot_base_dir(Some(base))
            .build_cmd()
            .map_err(io::Error::other)
            .step("make the jailer's arguments")?;
        command.args(["--", "--api-sock", SOCKET, "--level", "Warning"]);
        let root = c_path(&jail.root).step("name the jail")?;
        // SAFETY: the closure makes only system calls: it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || mount_privately(&root, &binds)) };
        Ok(command)
    }
}

struct Bind {
    read_only: bool,
    source: CString,
    target: CString,
}

/// A device gets a node of its own, since the host's is only for root. A file gets a mount point.
fn share(jail: &Jail, name: &str, source: &Path) -> io::Result<Option<Bind>> {
    let (found, target) = (fs::metadata(source)?, jail.root.join(name));
    if found.file_type().is_block_device() {
        mknod(&target, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, found.rdev())?;
        jail.hand_over(name)?;
        return Ok(None);
    }
    File::create_new(&target)?;
    Ok(Some(Bind { read_only: name == super::MEMORY, source: c_path(source)?, target: c_path(&target)? }))
}

fn mount_privately(root: &CString, binds: &[Bind]) -> io::Result<()> {
    let apply = |source: &CString, target: &CString, flags| {
        mount(Some(source.as_c_str()), target.as_c_str(), None::<&str>, flags, None::<&str>)
    };
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, c"/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    // The jail needs devices and a program, even if the filesystem that it is on was mounted to forbid them.
    apply(root, root, MsFlags::MS_BIND)?;
    apply(root, root, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID)?;
    for Bind { source, target, read_only } in binds {
        apply(source, target, MsFlags::MS_BIND)?;
        // Otherwise a VMM that was taken over could map it shared, and write to pages that other guests use.
        if *read_only {
            apply(source, target, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)?;
        }
    }
    Ok(())
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
