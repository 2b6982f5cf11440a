//! envd's end of a command's pipe or terminal.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::messages::Size;

nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, libc::winsize);

pub struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register(fd) }?))
    }

    /// Returns 0 at the end, which a terminal reports as an error.
    pub async fn read(&self, buffer: &mut [u8]) -> usize {
        self.0.async_io(Interest::READABLE, |fd| Ok(unistd::read(fd, buffer)?)).await.unwrap_or(0)
    }

    /// Returns 0 if nothing is there. Asks the kernel, whatever the runtime has heard so far.
    pub fn read_now(&self, buffer: &mut [u8]) -> usize {
        unistd::read(self.0.get_ref(), buffer).unwrap_or(0)
    }

    pub async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.0.writable().await?;
            // A full terminal that nobody holds any more is for ever ready, yet takes nothing.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(unistd::write(fd, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }

    pub fn resize(&self, size: Size) -> io::Result<()> {
        let size = libc::winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: TIOCSWINSZ reads a `winsize`, which outlives the call.
        unsafe { set_window_size(self.0.as_raw_fd(), &raw const size) }?;
        Ok(())
    }
}
