//! The only caller of `waitpid`.
//!
//! As init, envd must reap every orphan, and a wait for any child would steal statuses from a wait for a
//! particular one. So there is one waiter, which hands out the statuses that someone has asked for.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{RwLock, oneshot};

#[derive(Default)]
pub struct Reaper {
    /// Shared while a child is started, and exclusive while reaping. So no child is reaped before it is in
    /// `waiting`, nor from under `Command::spawn`, which itself waits for a child that fails to execute.
    gate: RwLock<()>,
    waiting: Mutex<HashMap<i32, oneshot::Sender<ExitStatus>>>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut exits = signal(SignalKind::child())?;
        let reaper = Arc::<Self>::default();
        let task = reaper.clone();
        tokio::spawn(async move {
            loop {
                task.reap().await;
                exits.recv().await;
            }
        });
        Ok(reaper)
    }

    /// Starts a child, and returns its ID and its future status. Blocks until it has been executed.
    pub fn spawn(&self, mut command: Command) -> io::Result<(i32, oneshot::Receiver<ExitStatus>)> {
        let _gate = self.gate.blocking_read();
        let pid = command.spawn()?.id().cast_signed();
        let (sender, receiver) = oneshot::channel();
        self.waiting.lock().insert(pid, sender);
        Ok((pid, receiver))
    }

    async fn reap(&self) {
        let _gate = self.gate.write().await;
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call. nix's wrapper would lose a death by a real-time signal.
            let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
            if pid <= 0 {
                return;
            }
            if let Some(waiter) = self.waiting.lock().remove(&pid) {
                let _ = waiter.send(ExitStatus::from_raw(status));
            }
        }
    }
}
