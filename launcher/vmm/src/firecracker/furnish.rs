//! Puts a VM's files into the jail of a Firecracker that is waiting to be told what to run.
//!
//! No guest has run there yet, so the jail can still be trusted. Files are mounted only in the VMM's own mount
//! namespace, so the mounts never show on the host and end with the process.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::Result;
use crate::error::Step;
use crate::jail::Jail;

/// What a jail holds, by name.
pub struct Contents {
    pub placeholders: &'static [&'static str],
    pub state: Option<Vec<u8>>,
    /// Files that the VMM's user might not be allowed to read where they are.
    pub copied: Vec<(&'static str, PathBuf)>,
    /// Files and block devices that the VMM uses in place.
    pub shared: Vec<(&'static str, PathBuf)>,
}

impl Contents {
    /// `process` is a pidfd of the VMM, which must have entered its jail. Blocks.
    pub fn put_in(self, jail: &Jail, process: BorrowedFd) -> Result<()> {
        jail.create(self.placeholders, self.state.as_deref())?;
        for (name, source) in self.copied {
            let copied = fs::copy(&source, jail.root.join(name)).and_then(|_| jail.hand_over(name));
            copied.step(format_args!("copy {} into the jail", source.display()))?;
        }
        let mut mounts = Vec::new();
        for (name, source) in self.shared {
            let mount =
                share(jail, name, &source).step(format_args!("put {} in the jail", source.display()))?;
            mounts.extend(mount.map(|mount| (name, mount)));
        }
        // On a thread of its own, since one that has entered the namespace is of no use outside.
        let attach_all = || {
            unshare(CloneFlags::CLONE_FS)?;
            setns(process, CloneFlags::CLONE_NEWNS)?;
            mounts.iter().try_for_each(|(name, mount)| attach(mount, name))
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, attach_all)?.join().expect("it does not panic")
        })
        .step("mount the VM's files in its jail")
    }
}

/// A device gets a node of its own, since the host's is only for root. A file gets a mount point and a mount.
fn share(jail: &Jail, name: &str, source: &Path) -> io::Result<Option<OwnedFd>> {
    let (found, target) = (fs::metadata(source)?, jail.root.join(name));
    if found.file_type().is_block_device() {
        mknod(&target, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, found.rdev())?;
        jail.hand_over(name)?;
        return Ok(None);
    }
    File::create_new(&target)?;
    // Otherwise a VMM that was taken over could map it shared, and write to pages that other guests use.
    detached_mount(source, name == super::MEMORY).map(Some)
}

/// A bind mount that is in no namespace yet.
fn detached_mount(source: &Path, read_only: bool) -> io::Result<OwnedFd> {
    let (source, flags) =
        (CString::new(source.as_os_str().as_bytes())?, libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC);
    // SAFETY: the path outlives the call.
    let fd =
        Errno::result(unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, source.as_ptr(), flags) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mount = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
    let attr_set = if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    let size = size_of_val(&attributes);
    // SAFETY: the kernel reads `size` bytes of `attributes`, which outlives the call.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size,
        )
    })?;
    Ok(mount)
}

/// `name` is in the calling thread's working folder, which entering a namespace makes its root.
fn attach(mount: &OwnedFd, name: &str) -> io::Result<()> {
    let (fd, name, flags) = (mount.as_raw_fd(), CString::new(name)?, libc::MOVE_MOUNT_F_EMPTY_PATH);
    // SAFETY: both paths outlive the call.
    let moved = unsafe {
        libc::syscall(libc::SYS_move_mount, fd, c"".as_ptr(), libc::AT_FDCWD, name.as_ptr(), flags)
    };
    Ok(Errno::result(moved).map(drop)?)
}
