//! The folder that is a VMM's root directory.
//!
//! The VMM owns it, and a guest may have taken the VMM over. So once that has started, the server follows no
//! link in here and bounds what it reads.

use std::fs::{self, File};
use std::io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use tokio::net::UnixStream;

use crate::error::{Step, blocking, or_absent};
use crate::machine::PLACEHOLDER_BYTES;
use crate::{Result, Slot};

/// Where the VMM takes requests.
pub const SOCKET: &str = "vmm.socket";
/// Where it saves its state, and loads it from.
pub const STATE: &str = "state";

/// A state has some tens of kilobytes, and a few more for each CPU.
const MAX_STATE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Jail {
    pub root: PathBuf,
    pub uid: u32,
}

impl Jail {
    /// `root` is relative to the slot's folder.
    pub fn of(slot: &Slot, root: &str) -> Self {
        Self { root: slot.dir.join(root), uid: slot.uid }
    }

    /// Makes the jail, with placeholder drives of these names and the state to be loaded, if any. Blocks.
    pub fn create(&self, placeholders: &[&str], state: Option<&[u8]>) -> Result<()> {
        let create = || {
            fs::create_dir_all(&self.root)?;
            for name in placeholders {
                File::create_new(self.root.join(name))?.set_len(PLACEHOLDER_BYTES)?;
                self.hand_over(name)?;
            }
            if let Some(state) = state {
                fs::write(self.root.join(STATE), state)?;
                self.hand_over(STATE)?;
            }
            self.hand_over(".")
        };
        create().step(format_args!("make the jail {}", self.root.display()))
    }

    /// Gives a file to the VMM's user. Only for use before the VMM has started.
    pub fn hand_over(&self, name: &str) -> io::Result<()> {
        chown(self.root.join(name), Some(self.uid), Some(self.uid))
    }

    /// Connects to the VMM, and waits for it if it is still starting or its queue is full.
    pub async fn connect(&self) -> Result<UnixStream> {
        loop {
            let connected = match self.pin(SOCKET, |kind| kind.is_socket()) {
                // This path is also short enough for a socket address, however long the jail's is.
                Ok(socket) => UnixStream::connect(path_of(&socket)).await,
                Err(error) => Err(error),
            };
            match connected {
                Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                connected => return connected.step("connect to the VMM"),
            }
        }
    }

    pub fn remove_state(&self) -> Result<()> {
        or_absent(fs::remove_file(self.root.join(STATE))).step("remove the VM's last state")
    }

    /// Reads the state that the VMM has just saved.
    pub async fn read_state(&self) -> Result<Vec<u8>> {
        let jail = self.clone();
        let read = move || {
            let mut state = Vec::new();
            let pinned = jail.pin(STATE, |kind| kind.is_file())?;
            File::open(path_of(&pinned))?.take(MAX_STATE_BYTES).read_to_end(&mut state)?;
            if state.is_empty() || state.len() as u64 == MAX_STATE_BYTES {
                return Err(io::Error::other("it is empty or too long"));
            }
            Ok(state)
        };
        blocking(move || read().step("read the VM's state")).await
    }

    /// Takes hold of a file without opening it, if it is of the expected kind.
    fn pin(&self, name: &str, is_expected: fn(fs::FileType) -> bool) -> io::Result<File> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(self.root.join(name))?;
        if is_expected(file.metadata()?.file_type()) {
            Ok(file)
        } else {
            Err(io::Error::other(format!("the VMM has put something else in place of {name}")))
        }
    }
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
