//! A way to look at one sandbox and to ask things of it. What is asked is done even if the asker goes away.

use std::sync::Arc;
use std::time::Duration;

use aenv_vmm::Guest;
use futures::future::OptionFuture;
use tokio::sync::{mpsc, oneshot, watch};

use super::Sandboxes;
use super::journal::Journal;
use super::lifecycle::{Amendment, Command, Connect, Connected, Content, Fork, Pause, Reply, TakeSnapshot};
use super::machine::Machine;
use super::moves::Born;
use super::outcome::EndReason;
use super::record::{Publication, Record, State};
use super::template::Template;
use super::traffic::{Traffic, Visit};
use super::watchdog::Watched;
use crate::error::{Error, Result};

/// From a pause's upload to its offer there are only a few small requests, and perhaps a retry.
const OFFER_PATIENCE: Duration = Duration::from_secs(30);

/// A sandbox as it was after its latest step.
#[derive(Clone)]
pub struct View {
    pub record: Arc<Record>,
    /// There is one while it really runs.
    pub guest: Option<Guest>,
    vm: Option<Arc<Watched>>,
}

impl View {
    pub(super) fn new(record: &Record, machine: Option<&Machine>) -> Self {
        let guest = machine.filter(|_| matches!(record.state, State::Running(_))).map(Machine::guest);
        let vm = machine.filter(|_| record.state.placement().is_some()).map(Machine::watched);
        Self { record: Arc::new(record.clone()), guest, vm }
    }

    /// What it holds of the host's memory.
    pub fn memory_use(&self) -> u64 {
        self.vm.as_ref().map_or(0, |it| it.vm.memory_use())
    }

    pub async fn is_vmm_unresponsive(&self) -> bool {
        OptionFuture::from(self.vm.as_ref().map(|vm| vm.is_unresponsive())).await == Some(true)
    }

    /// Ends it by its process, without waiting for whatever step it is in.
    pub fn kill_vm(&self, reason: EndReason) {
        self.vm.iter().for_each(|vm| vm.condemn(reason.clone()));
    }
}

#[derive(Clone)]
pub struct Sandbox {
    all: Arc<Sandboxes>,
    commands: mpsc::Sender<Command>,
    view: watch::Receiver<View>,
    traffic: Arc<Traffic>,
    pub journal: Arc<Journal>,
}

impl Sandbox {
    pub(super) fn new(
        all: Arc<Sandboxes>,
        commands: mpsc::Sender<Command>,
        view: watch::Receiver<View>,
        traffic: Arc<Traffic>,
    ) -> Self {
        let journal = Arc::new(Journal::default());
        tokio::spawn(journal.clone().follow(view.clone(), traffic.clone()));
        Self { all, commands, view, traffic, journal }
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub(super) fn has_mark(&self, mark: &str) -> bool {
        self.view.borrow().record.spec.mark.as_deref() == Some(mark)
    }

    pub async fn connect(&self, connect: Connect) -> Result<Connected> {
        self.ask(|reply| Command::Connect(connect, reply)).await
    }

    pub async fn amend(&self, amendment: Amendment) -> Result<()> {
        self.ask(|reply| Command::Amend(amendment, reply)).await
    }

    /// Returns once the guest is frozen.
    pub async fn pause(&self, pause: Pause) -> Result<()> {
        self.ask(|reply| Command::Pause(pause, reply)).await
    }

    pub(super) async fn pause_for_shutdown(&self) -> Result<()> {
        self.ask(Command::PauseForShutdown).await
    }

    /// Returns once its pause is captured and its VM has ended.
    pub async fn await_captured(&self) -> Result<()> {
        self.ask(Command::Settle).await
    }

    /// Returns once any node can resume it.
    pub async fn await_durable(&self) -> Result<()> {
        self.await_captured().await?;
        let Record { id, snapshot, state, .. } = &*self.view().record;
        let resumed = || Error::Resumed(id.clone());
        self.all
            .node
            .blockd
            .await_durable(snapshot.filter(|_| state.is_paused()).ok_or_else(resumed)?)
            .await?;
        let mut view = self.view.clone();
        let is_over =
            |view: &View| view.record.publication == Publication::Offered || !view.record.state.is_paused();
        match tokio::time::timeout(OFFER_PATIENCE, view.wait_for(is_over)).await {
            Ok(Ok(view)) if view.record.state.is_paused() => Ok(()),
            Ok(Ok(_)) => Err(resumed()),
            Ok(Err(_)) => Err(self.all.not_found(id)),
            Err(_) => Err(Error::StorageFault("the store has not taken the sandbox's deed".into())),
        }
    }

    pub async fn fork(&self, wish: Fork) -> Result<Vec<Result<Born>>> {
        self.ask(|reply| Command::Fork(wish, reply)).await
    }

    pub async fn take_snapshot(&self, wish: TakeSnapshot) -> Result<Template> {
        self.ask(|reply| Command::Snapshot(wish, reply)).await
    }

    pub async fn roll_back(&self, to: Template, content: Content) -> Result<()> {
        self.ask(|reply| Command::Rollback(to.into(), content, reply)).await
    }

    /// Whether no call is passing to it.
    pub fn is_quiet(&self) -> bool {
        self.traffic.is_quiet_for(Duration::ZERO)
    }

    pub async fn leave(&self, is_forced: bool) -> Result<bool> {
        self.ask(|reply| Command::Leave { is_forced, reply }).await
    }

    pub async fn stay(&self) -> Result<()> {
        self.ask(Command::Stay).await
    }

    pub async fn park_if_idle(&self) -> Result<()> {
        self.ask(Command::Park).await
    }

    /// Keeps it from being parked for as long as the result lives. `None` if it is parked.
    pub fn try_visit(&self) -> Option<Visit> {
        self.traffic.enter()
    }

    /// The same, waking it if need be.
    pub async fn visit(&self) -> Result<Visit> {
        loop {
            match self.try_visit() {
                Some(visit) => return Ok(visit),
                None => self.ask(Command::Wake).await?,
            }
        }
    }

    pub async fn end(&self, reason: EndReason) -> Result<()> {
        self.ask(|reply| Command::End(reason, reply)).await
    }

    /// Waits until nothing is left of it on this node.
    pub(super) async fn ended(&self) {
        self.commands.closed().await;
    }

    /// Kills a new sandbox whose ID nobody stayed to hear.
    pub(super) fn abandon(self) {
        tokio::spawn(async move { self.end(EndReason::Killed).await });
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If it has ended, the reply is dropped with the command.
        let _ = self.commands.send(command(reply)).await;
        answer.await.unwrap_or_else(|_| Err(self.all.not_found(&self.view().record.id)))
    }
}
