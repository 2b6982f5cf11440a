//! Holding the root filesystem still, so that its drive alone makes a clean snapshot.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

use super::{Step, StepError};

nix::ioctl_readwrite!(freeze_filesystem, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw_filesystem, b'X', 120, libc::c_int);

/// Holds the root open while envd has it frozen. A freeze that the guest made itself is the guest's to undo.
#[derive(Default)]
pub struct Freezer(Option<File>);

impl Freezer {
    /// Stops all writers, writes out every dirty page and empties the journal.
    pub fn freeze(&mut self) -> Result<(), StepError> {
        let root = File::open("/").step("open the root")?;
        // The bulk is written while commands still run. An error here is one that the freeze meets too.
        let _ = nix::unistd::syncfs(&root);
        // SAFETY: FIFREEZE ignores its argument.
        match unsafe { freeze_filesystem(root.as_raw_fd(), &mut 0) } {
            Ok(_) => self.0 = Some(root),
            Err(Errno::EBUSY) => {}
            Err(errno) => return Err(errno).step("freeze the root filesystem"),
        }
        Ok(())
    }

    pub fn thaw(&mut self) -> Result<(), StepError> {
        let Some(root) = &self.0 else { return Ok(()) };
        // SAFETY: FITHAW ignores its argument.
        match unsafe { thaw_filesystem(root.as_raw_fd(), &mut 0) } {
            Ok(_) | Err(Errno::EINVAL) => self.0 = None,
            Err(errno) => return Err(errno).step("thaw the root filesystem"),
        }
        Ok(())
    }
}
