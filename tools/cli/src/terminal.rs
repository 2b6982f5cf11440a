//! The local terminal: its modes, its size, its input and the signals that end a session.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsRawFd;

use anyhow::{Result, bail};
use nix::sys::termios::{LocalFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

const INPUT_PIECE_SIZE: usize = 256 << 10;

nix::ioctl_read_bad!(read_window_size, nix::libc::TIOCGWINSZ, nix::libc::winsize);

#[derive(Clone, Copy, Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

impl Size {
    /// 80 by 24 if there is no terminal, or it does not know.
    pub fn current() -> Self {
        let of = |descriptor| {
            let mut size = nix::libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
            // SAFETY: TIOCGWINSZ writes one `winsize`, and `size` is one that outlives the call.
            unsafe { read_window_size(descriptor, &mut size) }.ok()?;
            (size.ws_col > 0 && size.ws_row > 0).then_some(Self { cols: size.ws_col, rows: size.ws_row })
        };
        of(io::stdout().as_raw_fd())
            .or_else(|| of(io::stdin().as_raw_fd()))
            .unwrap_or(Self { cols: 80, rows: 24 })
    }
}

/// A changed mode of the terminal on standard input, if there is one. Dropping it restores the old mode,
/// so whoever holds it must also wait for [`stop_signal`].
pub struct Mode(Option<Termios>);

impl Mode {
    pub fn raw() -> Result<Self> {
        Self::change(cfmakeraw)
    }

    fn change(edit: impl FnOnce(&mut Termios)) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self(None));
        }
        let original = tcgetattr(io::stdin())?;
        let mut changed = original.clone();
        edit(&mut changed);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &changed)?;
        Ok(Self(Some(original)))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        if let Some(original) = &self.0 {
            // This fails only if the terminal is gone.
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, original);
        }
    }
}

/// Waits for a signal that would have ended this process.
pub async fn stop_signal() -> io::Result<SignalKind> {
    let wait =
        async |kind| signal(kind)?.recv().await.map(|()| kind).ok_or(io::Error::other("no more signals"));
    tokio::select! {
        kind = wait(SignalKind::interrupt()) => kind,
        kind = wait(SignalKind::terminate()) => kind,
        kind = wait(SignalKind::hangup()) => kind,
        kind = wait(SignalKind::quit()) => kind,
    }
}

/// Standard input, until its end. A plain thread reads it, because the runtime would wait at exit for a
/// read of its own, and so for the user to press Enter.
pub fn input() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; INPUT_PIECE_SIZE];
        loop {
            let piece = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.map(|count| buffer[..count].to_vec()),
            };
            if sender.blocking_send(piece).is_err() {
                return;
            }
        }
    });
    receiver
}

#[derive(PartialEq, Eq)]
pub enum Echo {
    On,
    Off,
}

/// Reads one line, with a prompt if a person is there to see it.
pub async fn ask(prompt: &str, echo: Echo) -> Result<String> {
    let _mode = Mode::change(|mode| {
        mode.local_flags.set(LocalFlags::ECHO, echo == Echo::On);
        mode.local_flags.insert(LocalFlags::ECHONL);
    })?;
    if io::stdin().is_terminal() {
        eprint!("{prompt}");
    }
    let (sender, line) = oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next().transpose()));
    tokio::select! {
        line = line => Ok(line??.unwrap_or_default()),
        _ = stop_signal() => bail!("interrupted"),
    }
}
