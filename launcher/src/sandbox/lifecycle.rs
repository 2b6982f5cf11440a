//! One sandbox's state machine. One task owns it and takes one event at a time, so it needs no lock.
//!
//! ```text
//!            pause, or timeout              connect
//! running ──────────────────────▶ paused ───────────▶ running
//!    │ kill, timeout, VM's end,      │ kill, retention
//!    ▼ storage fault                 ▼
//!  ended                           ended
//! ```
//!
//! The record changes at the one moment that makes a crash harmless. It says "paused" once the capture
//! exists and before the VM is killed, and "running" once the guest is ready and before any client can reach
//! it. So a server that starts ends each VM that no record calls running, and thaws each that one does.

use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::{SnapshotId, describe};
use aenv_vmm::{Init, RootDrive};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};

use super::machine::{Machine, Origin};
use super::record::{self, EndReason, OnTimeout, Record, Spec, State};
use super::{Sandbox, Sandboxes, View};
use crate::error::{Error, Result};

const HEALTH_PATIENCE: Duration = Duration::from_secs(5);
/// A sandbox that could not be paused at its timeout keeps running, and is tried again after this long.
const PAUSE_RETRY_SECONDS: u32 = 10;
const QUEUED_COMMANDS: usize = 64;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    /// Resumes it if need be, and makes it live at least this much longer.
    Connect {
        timeout_seconds: u32,
        reply: Reply<Connected>,
    },
    SetTimeout {
        timeout_seconds: u32,
        reply: Reply<()>,
    },
    Pause {
        require_healthy: bool,
        reply: Reply<()>,
    },
    Fork {
        count: usize,
        timeout_seconds: Option<u32>,
        reply: Reply<Vec<Result<Sandbox>>>,
    },
    Kill {
        reply: Reply<()>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connected {
    WasRunning,
    Resumed,
}

pub struct Lifecycle {
    all: Arc<Sandboxes>,
    record: Record,
    /// There is one exactly when the record says "running".
    machine: Option<Machine>,
    view: watch::Sender<View>,
    /// Set by the step that finds that it cannot go on.
    ended: Option<EndReason>,
}

impl Lifecycle {
    /// Starts a new sandbox. If that fails, nothing is left of it.
    pub async fn start(all: &Arc<Sandboxes>, spec: Spec, origin: Origin) -> Result<Sandbox> {
        let (id, token) = (record::new_id(), record::new_token());
        let mount_root = (origin.disks != origin.memory).then_some(RootDrive { size_bytes: spec.disk_size });
        let machine =
            Machine::restore(&all.node, origin, &Init { mount_root, ..identity(&id, &token, &spec) }).await?;
        let (started_at, state) = (Timestamp::now(), State::Running(machine.placement()));
        let deadline = record::after(started_at, spec.terms.timeout_seconds);
        let record = Record { id, token, spec, started_at, deadline, snapshot: None, state };
        if let Err(error) = all.save(&record) {
            machine.stop().await;
            return Err(error);
        }
        tracing::info!(sandbox = record.id, template = record.spec.template, "started");
        Ok(Self::spawn(all, record, Some(machine), false))
    }

    /// Takes up a sandbox that an earlier server left.
    pub async fn adopt(all: &Arc<Sandboxes>, record: Record) {
        let State::Running(placement) = &record.state else {
            return drop(Self::spawn(all, record, None, false));
        };
        match Machine::adopt(&all.node, placement, record.spec.shape).await {
            Ok(machine) => drop(Self::spawn(all, record, Some(machine), true)),
            Err(error) => {
                tracing::warn!(sandbox = record.id, %error, "its VM cannot be adopted");
                all.bury(&record, EndReason::Lost).await;
            }
        }
    }

    fn spawn(all: &Arc<Sandboxes>, record: Record, machine: Option<Machine>, may_be_frozen: bool) -> Sandbox {
        let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let (view, watcher) = watch::channel(View::new(&record, machine.as_ref()));
        let sandbox = Sandbox { all: all.clone(), commands, view: watcher };
        all.register(&record, sandbox.clone());
        tokio::spawn(Self { all: all.clone(), record, machine, view, ended: None }.run(inbox, may_be_frozen));
        sandbox
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Command>, may_be_frozen: bool) {
        if may_be_frozen {
            self.thaw().await;
        }
        let mut killer = None;
        let reason = loop {
            if let Some(reason) = self.ended.take() {
                break reason;
            }
            tokio::select! {
                biased;
                failure = failure_of(self.machine.as_ref()) => self.ended = Some(reason_for(failure)),
                // Before the deadline: an extension may have waited here while a long step let that pass.
                Some(command) = inbox.recv() => killer = self.obey(command).await,
                () = sleep_until(self.next_deadline()) => self.reach_deadline().await,
            }
        };
        // The reason goes first, for the clients whose streams are about to be cut.
        self.all.unregister(&self.record, &reason);
        if let Some(machine) = self.machine.take() {
            machine.stop().await;
        }
        self.all.bury(&self.record, reason).await;
        killer.map(|reply| reply.send(Ok(())));
    }

    /// Returns the reply to a kill, which is due only when nothing of the sandbox is left.
    async fn obey(&mut self, command: Command) -> Option<Reply<()>> {
        match command {
            Command::Connect { timeout_seconds, reply } => {
                drop(reply.send(self.connect(timeout_seconds).await))
            }
            Command::SetTimeout { timeout_seconds, reply } => {
                drop(reply.send(self.set_timeout(timeout_seconds)))
            }
            Command::Pause { require_healthy, reply } => drop(reply.send(self.pause(require_healthy).await)),
            Command::Fork { count, timeout_seconds, reply } => {
                if let Err(Ok(unclaimed)) = reply.send(self.fork(count, timeout_seconds).await) {
                    unclaimed.into_iter().flatten().for_each(Sandbox::abandon);
                }
            }
            Command::Kill { reply } => {
                self.ended = Some(EndReason::Killed);
                return Some(reply);
            }
        }
        None
    }

    fn next_deadline(&self) -> Option<Timestamp> {
        if self.machine.is_some() { Some(self.record.deadline) } else { self.record.expires_at() }
    }

    async fn reach_deadline(&mut self) {
        match (&self.machine, self.record.spec.terms.on_timeout) {
            (None, _) => self.ended = Some(EndReason::RetentionOver),
            (Some(_), OnTimeout::Kill) => self.ended = Some(EndReason::Timeout),
            (Some(_), OnTimeout::Pause) => {
                if let Err(error) = self.pause(false).await {
                    tracing::warn!(
                        sandbox = self.record.id,
                        error = describe(&error),
                        "not paused at its timeout"
                    );
                    self.record.deadline = record::after(Timestamp::now(), PAUSE_RETRY_SECONDS);
                }
            }
        }
    }

    fn set_timeout(&mut self, timeout_seconds: u32) -> Result<()> {
        self.running()?;
        let mut record = self.record.clone();
        record.spec.terms.timeout_seconds = timeout_seconds;
        record.deadline = record::after(Timestamp::now(), timeout_seconds);
        self.commit(record)
    }

    async fn connect(&mut self, timeout_seconds: u32) -> Result<Connected> {
        let wanted_deadline = || record::after(Timestamp::now(), timeout_seconds);
        if self.machine.is_some() {
            let deadline = self.record.deadline.max(wanted_deadline());
            return self.commit(Record { deadline, ..self.record.clone() }).map(|()| Connected::WasRunning);
        }
        let Record { id, token, spec, .. } = &self.record;
        let snapshot = self.latest_snapshot();
        let origin = Origin { disks: snapshot, memory: snapshot };
        let machine = Machine::restore(&self.all.node, origin, &identity(id, token, spec)).await?;
        let record = Record {
            deadline: wanted_deadline(),
            state: State::Running(machine.placement()),
            ..self.record.clone()
        };
        if let Err(error) = self.all.save(&record) {
            machine.stop().await;
            return Err(error);
        }
        self.machine = Some(machine);
        self.show(record);
        tracing::info!(sandbox = self.record.id, "resumed");
        Ok(Connected::Resumed)
    }

    async fn pause(&mut self, require_healthy: bool) -> Result<()> {
        let guest = self.running()?.guest();
        if require_healthy {
            guest.wait_ready(HEALTH_PATIENCE).await.map_err(Error::Unresponsive)?;
        }
        let previous = self.record.snapshot;
        if let Err(error) = self.capture(State::Paused { since: Timestamp::now() }).await {
            self.thaw().await;
            return Err(error);
        }
        if let Some(machine) = self.machine.take() {
            machine.stop().await;
        }
        self.all.release(previous).await;
        tracing::info!(sandbox = self.record.id, "paused");
        Ok(())
    }

    async fn fork(&mut self, count: usize, timeout_seconds: Option<u32>) -> Result<Vec<Result<Sandbox>>> {
        if self.machine.is_some() {
            let previous = self.record.snapshot;
            let captured = self.capture(self.record.state.clone()).await;
            self.thaw().await;
            captured?;
            self.all.release(previous).await;
        }
        // The children start within this step, so that the snapshot cannot be released under them.
        let snapshot = self.latest_snapshot();
        let (mut spec, origin) = (self.record.spec.clone(), Origin { disks: snapshot, memory: snapshot });
        spec.terms.timeout_seconds = timeout_seconds.unwrap_or(spec.terms.timeout_seconds);
        Ok(futures::future::join_all((0..count).map(|_| self.all.start(spec.clone(), origin))).await)
    }

    /// Captures the running VM, which is left frozen, and records the snapshot together with `state`.
    async fn capture(&mut self, state: State) -> Result<()> {
        let Record { snapshot: previous, spec, .. } = &self.record;
        let id =
            self.running()?.capture(Some(previous.unwrap_or(spec.template_id)), spec.config.clone()).await?;
        let committed = self.commit(Record { snapshot: Some(id), state, ..self.record.clone() });
        if committed.is_err() {
            self.all.release(Some(id)).await;
        }
        committed
    }

    /// A VM that will not run again has ended, whatever its process says.
    async fn thaw(&mut self) {
        if let Some(machine) = &self.machine
            && let Err(error) = machine.thaw().await
        {
            self.ended = Some(reason_for(error));
        }
    }

    fn running(&self) -> Result<&Machine> {
        self.machine.as_ref().ok_or_else(|| Error::Paused(self.record.id.clone()))
    }

    fn latest_snapshot(&self) -> SnapshotId {
        self.record.snapshot.expect("a capture is recorded with the pause or the fork")
    }

    fn commit(&mut self, record: Record) -> Result<()> {
        self.all.save(&record).map(|()| self.show(record))
    }

    fn show(&mut self, record: Record) {
        self.view.send_replace(View::new(&record, self.machine.as_ref()));
        self.record = record;
    }
}

fn identity(id: &str, token: &str, spec: &Spec) -> Init {
    Init {
        access_token: token.into(),
        sandbox_id: id.into(),
        template_id: spec.template_id.to_string(),
        hostname: id.into(),
        image_env: spec.config.env.clone(),
        env: spec.terms.env.clone(),
        default_user: spec.config.user.clone(),
        default_workdir: spec.config.workdir.clone(),
        mount_root: None,
    }
}

fn reason_for(failure: Error) -> EndReason {
    match failure {
        Error::StorageFault(cause) => EndReason::StorageFault(cause),
        other => EndReason::VmEnded(describe(&other)),
    }
}

async fn failure_of(machine: Option<&Machine>) -> Error {
    match machine {
        Some(machine) => machine.failure().await,
        None => std::future::pending().await,
    }
}

/// Deadlines are wall-clock times, which a timer does not follow when the clock is set or the host sleeps.
async fn sleep_until(deadline: Option<Timestamp>) {
    const LONGEST_NAP: Duration = Duration::from_secs(60);
    let Some(deadline) = deadline else { return std::future::pending().await };
    while let Ok(left) = Duration::try_from(deadline.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(LONGEST_NAP)).await;
    }
}
