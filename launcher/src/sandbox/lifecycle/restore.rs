//! The steps that give a sandbox a VM: starting, resuming, waking and rolling back.

use std::sync::Arc;

use aenv_registry_cache::SnapshotId;
use aenv_vmm::{Init, RootDrive};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{Connect, Connected, Content, Lifecycle};
use crate::error::{Error, Result};
use crate::sandbox::handle::Sandbox;
use crate::sandbox::machine::{Description, Entry, Machine, Origin};
use crate::sandbox::record::{self, Publication, Record, Spec, State};
use crate::sandbox::template::Template;
use crate::sandbox::{Sandboxes, blank};

impl Lifecycle {
    /// Starts a new sandbox. If that fails, nothing is left of it.
    pub async fn start(all: &Arc<Sandboxes>, spec: Spec, origin: Origin) -> Result<Sandbox> {
        let (id, token) = (record::new_id(), record::new_token());
        let init = identity(&id, &token, &spec, origin);
        let machine = Machine::restore(&all.node, origin, &init, Entry::IfThereIsRoom, None).await?;
        let mut record = Record::new(id, token, spec, machine.placement());
        if let Err(error) = all.save(&mut record) {
            machine.stop().await;
            return Err(error);
        }
        tracing::info!(sandbox = record.id, template = record.spec.template, "started");
        Ok(Self::spawn(all, record, Some(machine), false))
    }

    pub(super) async fn connect(
        &mut self,
        Connect { timeout_seconds, content }: Connect,
    ) -> Result<Connected> {
        let wanted_deadline = || record::after(Timestamp::now(), timeout_seconds);
        if !self.record.state.is_paused() {
            let deadline = self.record.deadline.max(wanted_deadline());
            return self.commit(Record { deadline, ..self.record.clone() }).map(|()| Connected::WasRunning);
        }
        if let (State::Pausing { placement, .. }, Content::Full) = (&self.record.state, content) {
            // Its capture has failed so far, and the VM is still here.
            let state = State::Running(placement.clone());
            self.commit(Record { state, deadline: wanted_deadline(), ..self.record.clone() })?;
            self.thaw().await;
            return self.ended.clone().map_or(Ok(Connected::Resumed), |reason| Err(self.end(reason)));
        }
        self.finish_pause().await?;
        let machine = loop {
            let content = if content == Content::Full { self.record.content } else { content };
            let origin = self.origin(self.latest_snapshot(), content).await?;
            if let Some(machine) = self.restore(origin, Entry::IfThereIsRoom).await? {
                break machine;
            }
        };
        self.run_on(machine, Record { deadline: wanted_deadline(), ..self.record.clone() }).await?;
        tracing::info!(sandbox = self.record.id, "resumed");
        Ok(Connected::Resumed)
    }

    /// Does nothing unless it is parked.
    pub(super) async fn wake(&mut self) -> Result<()> {
        if let State::Parked = self.record.state {
            let origin = self.origin(self.latest_snapshot(), Content::Full).await?;
            let machine = self.restore(origin, Entry::Always).await?.expect("only a paused sandbox moves");
            self.run_on(machine, self.record.clone()).await?;
            tracing::info!(sandbox = self.record.id, "woken");
        }
        Ok(())
    }

    /// What the sandbox was is given up only once the new VM runs, so a failure loses nothing.
    pub(super) async fn roll_back(&mut self, to: Template, content: Content) -> Result<()> {
        let Record { id, spec, .. } = &self.record;
        let taken_of = to.checkpoint.as_ref().map(|checkpoint| &checkpoint.sandbox);
        if to.id != spec.template_id && !taken_of.is_some_and(|it| it == id || spec.forked_from.contains(it))
        {
            return Err(Error::Invalid(format!(
                "{} is not a snapshot of {id} or of a sandbox that it was forked from, nor its template",
                to.id
            )));
        }
        let machine = to.machine.filter(|_| content == Content::Full);
        let shape =
            machine.map(|it| Description::restorable(&self.all.node, &it)).transpose()?.map(|it| it.shape);
        if shape.is_some_and(|shape| shape != spec.shape) {
            return Err(Error::Invalid(format!("{} has memory of another size; use only its disk", to.id)));
        }
        let origin =
            self.origin(to.id, if shape.is_some() { Content::Full } else { Content::DiskOnly }).await?;
        let entry = if self.record.state.is_paused() { Entry::IfThereIsRoom } else { Entry::Always };
        let previous = self.record.snapshot;
        let replaced = self.replace_vm(origin, entry).await;
        if replaced.is_err() && matches!(self.record.state, State::Running(_)) {
            self.thaw().await;
        }
        replaced?;
        self.all.release(previous).await;
        tracing::info!(sandbox = self.record.id, snapshot = %to.id, "rolled back");
        Ok(())
    }

    async fn replace_vm(&mut self, origin: Origin, entry: Entry) -> Result<()> {
        // So that the sandbox never acts twice at once.
        if let Some(old) = &self.machine {
            old.freeze(Content::Full).await?;
        }
        let machine = loop {
            if let Some(machine) = self.restore(origin, entry).await? {
                break machine;
            }
        };
        let mut record = self.record.clone();
        if record.state.is_paused() {
            record.deadline = record::after(Timestamp::now(), record.spec.terms.timeout_seconds);
        }
        (record.spec.parent, record.snapshot) = (origin.disks, None);
        self.run_on(machine, record).await
    }

    pub(super) async fn origin(&self, snapshot: SnapshotId, content: Content) -> Result<Origin> {
        let memory = match content {
            Content::Full => snapshot,
            Content::DiskOnly => blank::find_or_make(&self.all.node, self.record.spec.shape).await?,
        };
        Ok(Origin { disks: snapshot, memory })
    }

    /// Restores a VM while it claims the sandbox, and lets the guest run only once that is won.
    /// `None` means that another node has had the sandbox meanwhile, and the record is now a later one.
    async fn restore(&mut self, origin: Origin, entry: Entry) -> Result<Option<Machine>> {
        let (Record { id, token, spec, .. }, node) = (&self.record, &self.all.node);
        let (init, (won, permission)) = (identity(id, token, spec, origin), oneshot::channel());
        let claim = async {
            let change = node.deeds.claim(&self.record).await;
            if let Ok(None) = change {
                _ = won.send(());
            } else {
                drop(won);
            }
            change
        };
        let (change, machine) =
            tokio::join!(claim, Machine::restore(node, origin, &init, entry, Some(permission)));
        if self.follow_claim(change).await? { machine.map(Some) } else { Ok(None) }
    }

    /// Makes `machine` the sandbox's VM, in place of any that it had.
    async fn run_on(&mut self, machine: Machine, mut record: Record) -> Result<()> {
        record.state = State::Running(machine.placement());
        if record.publication != Publication::None {
            record.publication = Publication::Held;
        }
        if let Err(error) = self.all.save(&mut record) {
            machine.stop().await;
            return Err(error);
        }
        self.all.sync_later(&record.id);
        let replaced = self.machine.replace(machine);
        self.show(record);
        self.idleness = None;
        if let Some(machine) = replaced {
            machine.stop().await;
        }
        Ok(())
    }
}

fn identity(id: &str, token: &str, spec: &Spec, origin: Origin) -> Init {
    Init {
        access_token: token.into(),
        sandbox_id: id.into(),
        template_id: spec.template_id.to_string(),
        hostname: id.into(),
        image_env: spec.config.env.clone(),
        env: spec.terms.env.clone(),
        default_user: spec.config.user.clone(),
        default_workdir: spec.config.workdir.clone(),
        mount_root: (origin.disks != origin.memory).then_some(RootDrive { size_bytes: spec.disk_size }),
    }
}
