//! Holding the filesystems still, so that their drives alone make a clean snapshot.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

use super::{Step, StepError};

nix::ioctl_readwrite!(freeze_filesystem, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw_filesystem, b'X', 120, libc::c_int);

#[derive(Default)]
pub struct Freezer {
    /// A folder on each writable drive but the root.
    pub drives: Vec<File>,
    /// Those that envd has frozen. A freeze that the guest made itself is the guest's to undo.
    frozen: Vec<File>,
}

impl Freezer {
    /// A folder on each writable one.
    pub fn filesystems(&self) -> Result<Vec<File>, StepError> {
        let folders = self.drives.iter().map(File::try_clone).chain([File::open("/")]);
        folders.collect::<Result<_, _>>().step("open the filesystems")
    }

    /// Stops all writers, writes out every dirty page and empties the journals.
    pub fn freeze(&mut self) -> Result<(), StepError> {
        for folder in self.filesystems()? {
            // The bulk is written while commands still run. An error here is one that the freeze meets too.
            let _ = nix::unistd::syncfs(&folder);
            // SAFETY: FIFREEZE ignores its argument.
            match unsafe { freeze_filesystem(folder.as_raw_fd(), &mut 0) } {
                Ok(_) => self.frozen.push(folder),
                Err(Errno::EBUSY) => {}
                Err(errno) => return Err(errno).step("freeze a filesystem"),
            }
        }
        Ok(())
    }

    pub fn thaw(&mut self) -> Result<(), StepError> {
        while let Some(folder) = self.frozen.last() {
            // SAFETY: FITHAW ignores its argument.
            match unsafe { thaw_filesystem(folder.as_raw_fd(), &mut 0) } {
                Ok(_) | Err(Errno::EINVAL) => drop(self.frozen.pop()),
                Err(errno) => return Err(errno).step("thaw a filesystem"),
            }
        }
        Ok(())
    }
}
