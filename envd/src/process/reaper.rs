//! The only caller of `waitpid`.
//!
//! As init, envd must reap every orphan, and a wait for any child would steal statuses from a wait for a
//! particular one. So there is one waiter, which hands out the statuses that someone has asked for.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use nix::fcntl::{OFlag, openat};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{RwLock, oneshot};

/// Between so many, other work gets a turn: a fork bomb's orphans never stop coming.
const REAPS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Reaper {
    /// Shared while a child is started, and exclusive while reaping. So no child is reaped before it is in
    /// `waiting`, nor from under `Command::spawn`, which itself waits for a child that fails to execute.
    gate: RwLock<()>,
    waiting: Mutex<HashMap<i32, oneshot::Sender<ExitStatus>>>,
    inner: Mutex<Option<Arc<Inner>>>,
}

/// The PID namespace in which children start while it has an init.
struct Inner {
    init: i32,
    namespace: File,
    /// envd's own `/proc`, which that of the namespace has covered.
    proc: File,
}

pub struct Child {
    /// For envd's signals.
    pub pid: i32,
    /// As it and other commands know it.
    pub own_pid: i32,
    pub exit: oneshot::Receiver<ExitStatus>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut exits = signal(SignalKind::child())?;
        let reaper = Arc::<Self>::default();
        let task = reaper.clone();
        tokio::spawn(async move {
            loop {
                while task.reap().await {
                    tokio::task::yield_now().await;
                }
                exits.recv().await;
            }
        });
        Ok(reaper)
    }

    /// Starts a child. Blocks until it has been executed.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let _gate = self.gate.blocking_read();
        let Some(inner) = self.inner.lock().clone() else {
            let pid = command.spawn()?.id().cast_signed();
            return Ok(Child { pid, own_pid: pid, exit: self.expect(pid) });
        };
        let pid = spawn_after(command, || setns(&inner.namespace, CloneFlags::CLONE_NEWPID))?;
        let mut status = String::new();
        open_in(&inner.proc, pid, "status")?.read_to_string(&mut status)?;
        let own_pid = |line: &str| line.strip_prefix("NSpid:")?.split_whitespace().nth(1)?.parse().ok();
        Ok(Child { pid, own_pid: status.lines().find_map(own_pid).unwrap_or(pid), exit: self.expect(pid) })
    }

    /// Starts process 1 of a new PID namespace, which all later children join. Blocks.
    pub fn spawn_inner_init(&self, command: Command) -> io::Result<oneshot::Receiver<ExitStatus>> {
        let (_gate, proc) = (self.gate.blocking_read(), File::open("/proc")?);
        let init = spawn_after(command, || unshare(CloneFlags::CLONE_NEWPID))?;
        *self.inner.lock() = Some(Inner { init, namespace: open_in(&proc, init, "ns/pid")?, proc }.into());
        Ok(self.expect(init))
    }

    pub fn has_inner_init(&self) -> bool {
        self.inner.lock().is_some()
    }

    fn expect(&self, pid: i32) -> oneshot::Receiver<ExitStatus> {
        let (sender, receiver) = oneshot::channel();
        self.waiting.lock().insert(pid, sender);
        receiver
    }

    /// Returns whether there may be more.
    async fn reap(&self) -> bool {
        let _gate = self.gate.write().await;
        for _ in 0..REAPS_AT_ONCE {
            let mut status = 0;
            // SAFETY: `status` outlives the call. nix's wrapper would lose a death by a real-time signal.
            let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
            if pid <= 0 {
                return false;
            }
            self.inner.lock().take_if(|inner| inner.init == pid);
            if let Some(waiter) = self.waiting.lock().remove(&pid) {
                let _ = waiter.send(ExitStatus::from_raw(status));
            }
        }
        true
    }
}

/// On a thread of its own, since `prepare` changes the thread for good.
fn spawn_after(mut command: Command, prepare: impl FnOnce() -> nix::Result<()> + Send) -> io::Result<i32> {
    let spawn = move || {
        prepare()?;
        Ok(command.spawn()?.id().cast_signed())
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, spawn)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn open_in(proc: &File, pid: i32, name: &str) -> io::Result<File> {
    Ok(openat(proc, &*format!("{pid}/{name}"), OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}
