//! A VMM's process, whether this server started it or an earlier one did.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{Instrument, debug_span};

use crate::console::Console;
use crate::error::{Step, blocking};
use crate::{Error, Exit, Result, Slot, VmHandle};

/// A request may have to wait for a drive, or write out all of a guest's memory.
const REQUEST_PATIENCE: Duration = Duration::from_secs(120);

/// How long a VMM whose socket has failed may take to finish dying.
const DEATH_PATIENCE: Duration = Duration::from_secs(2);

/// Refers to one process for good, unlike its ID.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: `pidfd_open` takes no pointers.
        let fd = nix::Error::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Does nothing to a process that has ended.
    pub fn kill(&self) {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer may be null.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), libc::SIGKILL, no_info, 0) };
    }

    /// Blocks until the process has ended.
    pub fn wait_until(&self, deadline: Instant) -> io::Result<()> {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], left) {
                Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
                Err(nix::Error::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }

    /// Only a process's parent learns its status.
    fn reap(&self) -> Option<ExitStatus> {
        match waitid(Id::PIDFd(self.0.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG).ok()? {
            WaitStatus::Exited(_, code) => Some(ExitStatus::from_raw(code << 8)),
            WaitStatus::Signaled(_, signal, _) => Some(ExitStatus::from_raw(signal as i32)),
            _ => None,
        }
    }
}

impl AsRawFd for PidFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub struct Process {
    pub handle: VmHandle,
    pidfd: Arc<AsyncFd<PidFd>>,
    exit: watch::Receiver<Option<Exit>>,
}

impl Process {
    /// Starts a VMM in a slot. It shares nothing with the server: no environment, terminal or pipe.
    pub async fn spawn(slot: &Slot, mut command: Command) -> Result<Self> {
        slot.confine(&mut command)?;
        let dir = slot.dir.clone();
        blocking(move || {
            let (output, errors) = Console::create(&dir).step("make the VM's console")?;
            let console = Console::open(&dir).step("open the VM's console")?;
            command.stderr(errors).stdout(output);
            let spawned = command.env_clear().stdin(Stdio::null()).spawn();
            let mut child = spawned.step(format_args!("start {}", command.get_program().display()))?;
            let watched = PidFd::open(child.id()).and_then(|pidfd| {
                Self::watch(VmHandle { pid: child.id(), start_time: start_time(child.id())? }, pidfd, console)
            });
            watched.inspect_err(|_| _ = child.kill().and_then(|()| child.wait())).step("watch the VMM")
        })
        .instrument(debug_span!(target: "stage", "spawn"))
        .await
    }

    pub fn adopt(slot: &Slot, handle: VmHandle) -> Result<Self> {
        let pidfd = match PidFd::open(handle.pid) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EINVAL | libc::ENOENT)) => {
                return Err(Error::Gone);
            }
            opened => opened.step("open the VMM's process")?,
        };
        // Checked after the open, so that the descriptor is known to be of the process that was checked.
        if start_time(handle.pid).ok() != Some(handle.start_time) || pidfd.wait_until(Instant::now()).is_ok()
        {
            return Err(Error::Gone);
        }
        Console::open(&slot.dir).and_then(|console| Self::watch(handle, pidfd, console)).step("watch the VMM")
    }

    fn watch(handle: VmHandle, pidfd: PidFd, mut console: Console) -> io::Result<Self> {
        // SAFETY: a `PidFd` stays open, and the same, for as long as it is owned.
        let pidfd = Arc::new(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?);
        let (sender, exit) = watch::channel(None);
        let process = Self { handle, pidfd: pidfd.clone(), exit };
        tokio::spawn(async move {
            let mut has_halted = false;
            let ended = tokio::select! {
                ended = pidfd.readable() => ended,
                () = console.follow_until_halt() => {
                    // Firecracker has no way to power off, so such a guest would seem to run for ever.
                    has_halted = true;
                    pidfd.get_ref().kill();
                    pidfd.readable().await
                }
            };
            if ended.is_ok() {
                let status = pidfd.get_ref().reap().filter(|_| !has_halted);
                let exit = console.finish(status);
                if status.is_some_and(|status| status.success()) && exit.last_words.is_none() {
                    tracing::warn!(pid = handle.pid, "with no word from its guest, {exit}");
                }
                sender.send_replace(Some(exit));
            }
        });
        Ok(process)
    }

    pub fn pidfd(&self) -> Arc<impl AsFd + use<>> {
        self.pidfd.clone()
    }

    pub fn has_ended(&self) -> bool {
        self.pidfd.get_ref().wait_until(Instant::now()).is_ok()
    }

    pub fn kill(&self) {
        self.pidfd.get_ref().kill();
    }

    pub fn memory_use(&self) -> u64 {
        let status = std::fs::read(format!("/proc/{}/status", self.handle.pid)).unwrap_or_default();
        // Checked after the read, since the ID of a process that has ended may be another's.
        if self.has_ended() {
            return 0;
        }
        let kib = |line: &str| {
            let (name, value) = line.strip_suffix(" kB")?.split_once(':')?;
            ["RssAnon", "RssShmem", "VmPTE"].contains(&name).then(|| value.trim().parse::<u64>().ok())?
        };
        String::from_utf8_lossy(&status).lines().filter_map(kib).sum::<u64>() << 10
    }

    pub async fn wait(&self) -> Exit {
        let exit = self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        match exit {
            Some(exit) => exit,
            // The runtime is shutting down, which must not pass for the end of the VM.
            None => std::future::pending().await,
        }
    }

    /// Bounds a request to the VMM. If the VMM dies meanwhile, the error is its last words.
    pub async fn attend<T>(&self, request: &str, exchange: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            biased;
            outcome = timeout(REQUEST_PATIENCE, exchange) => outcome,
            exit = self.wait() => return Err(Error::Exited(exit)),
        };
        match outcome {
            Err(_elapsed) => Err(Error::TimedOut { request: request.into() }),
            Ok(Err(error @ Error::Host { .. })) => {
                Err(timeout(DEATH_PATIENCE, self.wait()).await.map_or(error, Error::Exited))
            }
            Ok(outcome) => outcome,
        }
    }

    /// Ends the process if the steps that were to make a VM of it fail.
    pub async fn set_up<T>(&self, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = steps.await;
        if outcome.is_err() {
            self.kill();
            let _ = timeout(REQUEST_PATIENCE, self.wait()).await;
        }
        outcome
    }
}

fn start_time(pid: u32) -> io::Result<u64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    // It is field 22. Field 2 is the name in brackets, which may hold anything.
    let field = stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(19)?.parse().ok());
    field.ok_or_else(|| io::Error::other("malformed process status"))
}
