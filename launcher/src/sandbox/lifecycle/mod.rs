//! One sandbox's state machine. One task owns it and takes one event at a time, so it needs no lock.
//!
//! ```text
//!             idle                pause, or timeout            captured
//! parked ◀──────────── running ──────────────────────▶ pausing ────────▶ paused
//!    └──── a call ────────▲ ▲───────── connect ───────────┴────────────────┘
//! ```
//!
//! Clients see "parked" as running and "pausing" as paused, and as running too one that is paused to move. A kill, a deadline, the VM's end or a storage
//! fault ends it from any of them.
//!
//! The record changes at the one moment that makes a crash harmless. It says "pausing" once the guest is
//! frozen, "paused" once the capture exists and before the VM is killed, and "running" once the guest is ready
//! and before any client can reach it. So a server that starts ends each VM that no record names.

mod amend;
mod capture;
mod leave;
mod offer;
mod park;
mod restore;

use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::{SnapshotId, describe};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

pub use amend::Amendment;
pub use capture::{Content, Fork, Pause, TakeSnapshot};

use super::Sandboxes;
use super::handle::{Sandbox, View};
use super::journal::Journal;
use super::machine::Machine;
use super::moves::Born;
use super::outcome::{EndReason, Outcome};
use super::record::{self, OnTimeout, Publication, Record, State};
use super::template::{Size, Template};
use super::traffic::Traffic;
use crate::error::{Error, Result};

/// A step that the sandbox takes by itself, and that failed, is tried again after this long.
const RETRY_DELAY: Duration = Duration::from_secs(10);
const QUEUED_COMMANDS: usize = 64;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    Connect(Connect, Reply<Connected>),
    Amend(Amendment, Reply<()>),
    Pause(Pause, Reply<()>),
    /// Answers when it is captured.
    PauseForShutdown(Reply<()>),
    /// Tries at once what a pause has left to do: capturing, and once it is durable, offering.
    Settle(Reply<()>),
    Fork(Fork, Reply<Vec<Result<Born>>>),
    Snapshot(TakeSnapshot, Reply<Template>),
    Rollback(Box<Template>, Content, Reply<()>),
    /// Parks it if it is idle now, whatever its terms say.
    Park(Reply<()>),
    Wake(Reply<()>),
    /// Pauses it so that it can move, and answers whether it has. Unless it is forced, it does not under a call.
    Leave {
        is_forced: bool,
        reply: Reply<bool>,
    },
    /// Undoes that, if no other node has taken it.
    Stay(Reply<()>),
    End(EndReason, Reply<()>),
}

impl Command {
    /// Whether its sender must find running a sandbox that is on the move.
    fn is_clients(&self) -> bool {
        use Command::{Amend, Connect, Fork, Pause, Rollback, Snapshot, Wake};
        matches!(
            self,
            Connect(..) | Amend(..) | Pause(..) | Fork(..) | Snapshot(..) | Rollback(..) | Wake(..)
        )
    }

    fn refuse(self, error: Error) {
        match self {
            Self::Connect(_, reply) => drop(reply.send(Err(error))),
            Self::Fork(_, reply) => drop(reply.send(Err(error))),
            Self::Snapshot(_, reply) => drop(reply.send(Err(error))),
            Self::Leave { reply, .. } => drop(reply.send(Err(error))),
            Self::Amend(_, reply)
            | Self::Pause(_, reply)
            | Self::PauseForShutdown(reply)
            | Self::Settle(reply)
            | Self::Rollback(.., reply)
            | Self::Park(reply)
            | Self::Wake(reply)
            | Self::Stay(reply)
            | Self::End(_, reply) => drop(reply.send(Err(error))),
        }
    }
}

/// Resumes it if need be, and makes it live at least this much longer.
pub struct Connect {
    pub timeout_seconds: u32,
    /// What of its pause to resume from.
    pub content: Content,
    /// Its CPUs and memory can change when it resumes from its disk alone.
    pub size: Size,
    pub on_timeout: Option<OnTimeout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connected {
    WasRunning,
    Resumed,
}

/// What the sandbox does by itself.
enum Chore {
    Settle,
    /// Its capture's upload has ended, or an attempt has.
    Uploaded(Result<(), aenv_blockd_client::Error>),
    CheckIdle,
    Arrive,
}

pub struct Lifecycle {
    all: Arc<Sandboxes>,
    record: Record,
    /// There is one exactly when the record has a placement.
    machine: Option<Machine>,
    view: watch::Sender<View>,
    traffic: Arc<Traffic>,
    journal: Arc<Journal>,
    idleness: Option<park::Idleness>,
    /// When the next chore may begin, if there will be one.
    chore_at: Option<Instant>,
    /// A deadline that could not be acted on waits until then.
    postponed_until: Timestamp,
    /// Set by the step that finds that it cannot go on.
    ended: Option<EndReason>,
}

impl Lifecycle {
    /// Takes up a sandbox that an earlier server left, or that another node has offered.
    pub async fn adopt(all: &Arc<Sandboxes>, record: Record) {
        let Some(placement) = record.state.placement() else {
            return drop(Self::spawn(all, record, None, false));
        };
        match Machine::adopt(&all.node, placement, &record.spec).await {
            Ok(machine) => {
                let may_be_frozen = matches!(record.state, State::Running(_));
                Self::spawn(all, record, Some(machine), may_be_frozen);
            }
            Err(error) => {
                tracing::warn!(sandbox = record.id, %error, "its VM cannot be adopted");
                all.conclude(&record, Outcome::new(&record, EndReason::Lost));
                all.bury(&record).await;
            }
        }
    }

    fn spawn(all: &Arc<Sandboxes>, record: Record, machine: Option<Machine>, may_be_frozen: bool) -> Sandbox {
        let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let (view, watcher) = watch::channel(View::new(&record, machine.as_ref()));
        let traffic = Arc::new(Traffic::new(must_be_woken(&record)));
        let sandbox = Sandbox::new(all.clone(), commands, watcher, traffic.clone());
        all.register(&record, sandbox.clone());
        let (all, chore_at, postponed_until) =
            (all.clone(), Some(offer::first_look(&record)), Timestamp::MIN);
        let this = Self {
            all,
            record,
            machine,
            view,
            traffic,
            journal: sandbox.journal.clone(),
            idleness: None,
            chore_at,
            postponed_until,
            ended: None,
        };
        this.journal.note(this.record.state.name());
        let span = aenv_telemetry::sandbox_span(&this.record.id);
        tokio::spawn(tracing::Instrument::instrument(this.run(inbox, may_be_frozen), span));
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
                failure = failure_of(self.machine.as_ref()) => self.ended = Some(self.machine().reason_for(failure).await),
                // Before the deadline: an extension may have waited here while a long step let that pass.
                Some(command) = inbox.recv() => killer = self.obey(command).await,
                () = sleep_until(self.next_deadline()) => self.reach_deadline().await,
                chore = self.next_chore() => self.do_chore(chore).await,
            }
        };
        self.record.stalled_ms = self.all.stalled_ms(&self.record).await;
        let view = self.view.borrow().clone();
        let was_unresponsive =
            matches!(reason, EndReason::Killed | EndReason::Timeout) && view.is_vmm_unresponsive().await;
        // The reason goes first, for the clients whose streams are about to be cut.
        self.all.conclude(&self.record, Outcome { was_unresponsive, ..Outcome::new(&self.record, reason) });
        if let Some(machine) = self.machine.take() {
            machine.stop().await;
        }
        self.all.bury(&self.record).await;
        killer.map(|reply| reply.send(Ok(())));
    }

    /// Returns the reply to a kill, which is due only when nothing of the sandbox is left.
    async fn obey(&mut self, command: Command) -> Option<Reply<()>> {
        if command.is_clients()
            && self.record.is_moving
            && let Err(error) = async {
                self.all.node.refuse_if_draining()?;
                self.arrive().await
            }
            .await
        {
            command.refuse(error);
            return None;
        }
        match command {
            Command::Connect(connect, reply) => drop(reply.send(self.connect(connect).await)),
            Command::Amend(amendment, reply) => drop(reply.send(self.amend(amendment).await)),
            Command::Pause(pause, reply) => {
                drop(reply.send(self.begin_pause(pause).await));
                // Before any other command, so that a resume never finds a pause half done but by a failure.
                if let State::Pausing { .. } = self.record.state {
                    self.do_chore(Chore::Settle).await;
                }
            }
            Command::PauseForShutdown(reply) => drop(reply.send(self.pause_for_shutdown().await)),
            Command::Settle(reply) => drop(reply.send(self.settle().await)),
            Command::Fork(wish, reply) => {
                if let Err(Ok(unclaimed)) = reply.send(self.fork(wish).await) {
                    unclaimed.into_iter().flatten().for_each(|child| self.all.abandon(child));
                }
            }
            Command::Snapshot(wish, reply) => drop(reply.send(self.take_snapshot(wish).await)),
            Command::Rollback(to, content, reply) => drop(reply.send(self.roll_back(*to, content).await)),
            Command::Park(reply) => drop(reply.send(self.park_if_idle().await)),
            Command::Wake(reply) => drop(reply.send(self.wake().await)),
            Command::Leave { is_forced, reply } => drop(reply.send(self.leave(is_forced).await)),
            Command::Stay(reply) => drop(reply.send(self.arrive().await)),
            Command::End(reason, reply) => match self.claim().await {
                Ok(()) => {
                    self.ended = Some(reason);
                    return Some(reply);
                }
                Err(error) => drop(reply.send(Err(error))),
            },
        }
        None
    }

    fn next_deadline(&self) -> Option<Timestamp> {
        let deadline =
            if self.record.state.is_paused() { self.record.expires_at()? } else { self.record.deadline };
        Some(deadline.max(self.postponed_until))
    }

    async fn reach_deadline(&mut self) {
        let terms = &self.record.spec.terms;
        let outcome = match (self.record.state.is_paused(), terms.on_timeout) {
            (true, _) => self.expire().await,
            (false, OnTimeout::Kill) => return self.ended = Some(EndReason::Timeout),
            (false, OnTimeout::Pause) => self.pause_at_timeout().await,
        };
        if let Err(error) = outcome {
            tracing::warn!(sandbox = self.record.id, error = describe(&error), "its deadline has to wait");
            self.postponed_until = record::after(Timestamp::now(), RETRY_DELAY.as_secs() as u32);
        }
    }

    async fn next_chore(&self) -> Chore {
        let Some(at) = self.chore_at else { return std::future::pending().await };
        tokio::time::sleep_until(at).await;
        match (&self.record.state, self.record.publication) {
            (State::Running(_), _) => Chore::CheckIdle,
            _ if self.record.is_moving && !self.all.node.is_draining() => Chore::Arrive,
            (State::Pausing { .. }, _) | (_, Publication::Offering | Publication::Offered) => Chore::Settle,
            _ => Chore::Uploaded(self.all.node.blockd.follow_upload(self.latest_snapshot()).await),
        }
    }

    async fn do_chore(&mut self, chore: Chore) {
        self.chore_at = None;
        let outcome = match chore {
            Chore::Settle => self.settle().await,
            Chore::Uploaded(outcome) => self.uploaded(outcome).await,
            Chore::Arrive => self.arrive().await,
            Chore::CheckIdle => self.check_idle().await,
        };
        if let (Err(error), None) = (outcome, &self.ended) {
            tracing::warn!(sandbox = self.record.id, error = describe(&error), "a step will be tried again");
            self.chore_at = Some(Instant::now() + RETRY_DELAY);
        }
    }

    /// A VM that will not run again has ended, whatever its process says.
    async fn thaw(&mut self) {
        if let Some(machine) = &self.machine
            && let Err(error) = machine.thaw().await
        {
            self.ended = Some(machine.reason_for(error).await);
        }
    }

    /// As clients see it, so a parked sandbox passes.
    fn require_running(&self) -> Result<()> {
        if self.record.state.is_paused() { Err(Error::Paused(self.record.id.clone())) } else { Ok(()) }
    }

    fn machine(&self) -> &Machine {
        self.machine.as_ref().expect("the state has a placement")
    }

    fn latest_snapshot(&self) -> SnapshotId {
        self.record.snapshot.expect("a capture is recorded with the pause, the parking or the fork")
    }

    /// Ends it, and returns what to tell whoever asked for something.
    fn end(&mut self, reason: EndReason) -> Error {
        self.ended = Some(reason.clone());
        Error::NotFound { id: self.record.id.clone(), ended: Some(reason) }
    }

    fn commit(&mut self, mut record: Record) -> Result<()> {
        self.all.save(&mut record).map(|()| self.show(record))
    }

    fn show(&mut self, record: Record) {
        self.view.send_replace(View::new(&record, self.machine.as_ref()));
        if std::mem::discriminant(&record.state) != std::mem::discriminant(&self.record.state) {
            (self.chore_at, self.idleness) = (Some(Instant::now()), None);
            self.journal.note(record.state.name());
            self.traffic.set_parked(must_be_woken(&record));
        }
        self.record = record;
    }
}

fn must_be_woken(record: &Record) -> bool {
    matches!(record.state, State::Parked) || record.is_moving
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
