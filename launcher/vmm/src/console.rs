//! The output of a VMM and of its guest's serial port, of which only the end is kept.
//!
//! It goes to named pipes, since a guest could fill any file. The VMM holds each open for reading too and
//! never waits for it, so while there is no server it is neither signalled nor stopped, and only loses output.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::stat::Mode;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::exit::{Exit, LastWords};

const PIPE: &str = "console";
/// For the VMM's standard error, to which a guest can write nothing of its own. It is read only at the end.
const OWN_PIPE: &str = "errors";
const PIPE_BYTES: u64 = 64 << 10;

/// Enough for a kernel panic with its backtrace.
const TAIL_BYTES: usize = 4096;

/// A serial port delivers single bytes. Resting between reads bounds what a flood of them costs the server.
const REST: Duration = Duration::from_millis(50);

pub struct Console {
    pipe: AsyncFd<File>,
    own_pipe: File,
    tail: Vec<u8>,
    last_words: Option<LastWords>,
}

impl Console {
    /// Makes the pipes in a slot's folder, and returns the VMM's standard output and standard error.
    pub fn create(dir: &Path) -> io::Result<(File, File)> {
        let make = |name| {
            nix::unistd::mkfifo(&dir.join(name), Mode::S_IRUSR | Mode::S_IWUSR)?;
            open_pipe(&dir.join(name))
        };
        Ok((make(PIPE)?, make(OWN_PIPE)?))
    }

    pub fn open(dir: &Path) -> io::Result<Self> {
        // SAFETY: a `File` stays open, and the same, for as long as it is owned.
        let pipe =
            unsafe { AsyncFd::register_with_interest(open_pipe(&dir.join(PIPE))?, Interest::READABLE) }?;
        Ok(Self { pipe, own_pipe: open_pipe(&dir.join(OWN_PIPE))?, tail: Vec::new(), last_words: None })
    }

    /// Keeps the pipe from filling, until the guest's kernel says that it has stopped for good.
    pub async fn follow_until_halt(&mut self) {
        while self.last_words != Some(LastWords::Halted) {
            // This fails only if the runtime is shutting down.
            let Ok(mut ready) = self.pipe.readable().await else { return std::future::pending().await };
            ready.clear_ready();
            self.drain();
            tokio::time::sleep(REST).await;
        }
    }

    pub fn finish(mut self, status: Option<ExitStatus>) -> Exit {
        self.drain();
        let mut own = Vec::new();
        let _ = self.own_pipe.take(PIPE_BYTES).read_to_end(&mut own);
        let own = String::from_utf8_lossy(&own[own.len().saturating_sub(TAIL_BYTES)..]);
        let log_tail = printable(&(String::from_utf8_lossy(&self.tail) + &*own));
        // QEMU ends with success when it is told to.
        Exit {
            status,
            log_tail,
            last_words: self.last_words,
            was_told_to: own.contains("terminating on signal"),
        }
    }

    fn drain(&mut self) {
        // This ends with `WouldBlock`, having kept what it read.
        let _ = self.pipe.get_ref().take(PIPE_BYTES).read_to_end(&mut self.tail);
        // Before the tail is cut, since a long backtrace follows the line that names a panic.
        let said = String::from_utf8_lossy(&self.tail);
        let whole_lines = said.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        self.last_words =
            whole_lines.filter_map(LastWords::in_line).fold(self.last_words.take(), LastWords::after);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.tail.shrink_to(TAIL_BYTES);
    }
}

fn open_pipe(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Makes a guest's text safe for logs and terminals.
pub fn printable(text: &str) -> String {
    text.trim().chars().filter(|&character| character == '\n' || !character.is_control()).collect()
}
