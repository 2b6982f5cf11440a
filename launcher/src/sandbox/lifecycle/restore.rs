//! The steps that give a sandbox a VM: starting, resuming, waking and rolling back.

use std::sync::Arc;

use aenv_registry_cache::SnapshotId;
use aenv_routing::ids::{new_sandbox_id, new_token};
use aenv_vmm::{Drive, Init, RootDrive};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{Connect, Connected, Content, Lifecycle};
use crate::error::{Error, Result};
use crate::sandbox::Sandboxes;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::machine::{Entry, Machine};
use crate::sandbox::origin::{Description, Origin};
use crate::sandbox::record::{self, Publication, Record, Spec, State};
use crate::sandbox::template::Template;

impl Lifecycle {
    /// Starts a new sandbox. If that fails, nothing is left of it.
    pub async fn start(all: &Arc<Sandboxes>, spec: Spec, origin: Origin) -> Result<Sandbox> {
        let id = new_sandbox_id(all.node.deeds.node());
        let token = new_token(&id);
        let init = Init { must_fit: true, ..identity(&id, &token, &spec, &origin) };
        let (egress, allowance) = (&spec.terms.network.egress, spec.terms.allowance);
        // Held until it is listed, so that a shutdown finds it.
        let (machine, _pass) =
            Machine::restore(&all.node, &origin, &init, egress, allowance, Entry::IfThereIsRoom, None)
                .await?;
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
        Connect { timeout_seconds, content, size, on_timeout }: Connect,
    ) -> Result<Connected> {
        let wanted_deadline = || record::after(Timestamp::now(), timeout_seconds);
        let keeps_memory = match self.record.state {
            State::Running(_) | State::Parked => true,
            State::Pausing { content: kept, .. } => (content, kept) == (Content::Full, Content::Full),
            State::Paused { .. } => (content, self.record.content) == (Content::Full, Content::Full),
        };
        if keeps_memory && size.shape(self.record.spec.shape) != self.record.spec.shape {
            return Err(Error::Invalid(
                "cpuCount and memoryMB can change only when a paused sandbox resumes with `memory: false`"
                    .into(),
            ));
        }
        if !self.record.state.is_paused() {
            let deadline = self.record.deadline.max(wanted_deadline());
            return self.commit(Record { deadline, ..self.record.clone() }).map(|()| Connected::WasRunning);
        }
        let resumed = |mut record: Record| {
            let terms = &mut record.spec.terms;
            terms.on_timeout = on_timeout.unwrap_or(terms.on_timeout);
            Record { deadline: wanted_deadline(), ..record }
        };
        if let (State::Pausing { placement, .. }, true) = (&self.record.state, keeps_memory) {
            // Its capture has failed so far, and the VM is still here.
            let state = State::Running(placement.clone());
            self.commit(resumed(Record { state, ..self.record.clone() }))?;
            self.thaw().await;
            return self.ended.clone().map_or(Ok(Connected::Resumed), |reason| Err(self.end(reason)));
        }
        self.finish_pause().await?;
        self.all.node.refuse_if_draining()?;
        let (machine, spec) = loop {
            let content = if content == Content::Full { self.record.content } else { content };
            let mut spec = self.record.spec.clone();
            if content == Content::DiskOnly {
                spec.shape = size.shape(spec.shape);
            }
            let origin = Origin::of(&self.all.node, self.latest_snapshot(), content, spec.shape).await?;
            if let Some(machine) = self.restore(&origin, &spec, Entry::IfThereIsRoom).await? {
                break (machine, spec);
            }
        };
        self.run_on(machine, resumed(Record { spec, ..self.record.clone() })).await?;
        tracing::info!(sandbox = self.record.id, "resumed");
        Ok(Connected::Resumed)
    }

    /// Does nothing unless it is parked.
    pub(super) async fn wake(&mut self) -> Result<()> {
        if let State::Parked = self.record.state {
            let origin = self.origin(self.latest_snapshot(), Content::Full).await?;
            let machine = self.restore(&origin, &self.record.spec.clone(), Entry::Always).await?;
            let machine = machine.expect("only a paused sandbox moves");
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
        if to.config.drives != spec.config.drives {
            return Err(Error::Invalid(format!("{} has other drives than {id}", to.id)));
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
            if let Some(machine) = self.restore(&origin, &self.record.spec.clone(), entry).await? {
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
        Origin::of(&self.all.node, snapshot, content, self.record.spec.shape).await
    }

    /// Restores a VM while it claims the sandbox, and lets the guest run only once that is won.
    /// `None` means that another node has had the sandbox meanwhile, and the record is now a later one.
    pub(super) async fn restore(
        &mut self,
        origin: &Origin,
        spec: &Spec,
        entry: Entry,
    ) -> Result<Option<Machine>> {
        let (Record { id, token, .. }, node) = (&self.record, &self.all.node);
        let (init, (won, permission)) = (identity(id, token, spec, origin), oneshot::channel());
        // A deed notes that the sandbox was taken up. Without one its record must, or a power cut could rewind it.
        let must_note = self.record.state.placement().is_none() && !self.record.publication.is_on_offer();
        let claim = async {
            if must_note {
                self.all.save(&mut Record { may_have_run: true, ..self.record.clone() })?;
                self.all.sync(id).await?;
            }
            let change = node.deeds.claim(&self.record).await?;
            if change.is_none() {
                _ = won.send(());
            }
            Ok(change)
        };
        let (egress, allowance) = (&spec.terms.network.egress, spec.terms.allowance);
        let (change, machine) = tokio::join!(
            claim,
            Machine::restore(node, origin, &init, egress, allowance, entry, Some(permission))
        );
        if must_note && machine.is_err() {
            _ = self.commit(self.record.clone());
        }
        if self.follow_claim(change).await? { machine.map(|(machine, _)| Some(machine)) } else { Ok(None) }
    }

    /// Makes `machine` the sandbox's VM, in place of any that it had.
    pub(super) async fn run_on(&mut self, machine: Machine, mut record: Record) -> Result<()> {
        record.stalled_ms = self.all.stalled_ms(&self.record).await;
        (record.state, record.is_moving) = (State::Running(machine.placement()), false);
        if record.publication != Publication::None {
            record.publication = Publication::Held;
        }
        if let Err(error) = self.all.save(&mut record) {
            machine.stop().await;
            return Err(error);
        }
        let replaced = self.machine.replace(machine);
        self.show(record);
        self.idleness = None;
        if let Some(machine) = replaced {
            machine.stop().await;
        }
        Ok(())
    }
}

fn identity(id: &str, token: &str, spec: &Spec, origin: &Origin) -> Init {
    let drives = spec.config.drives.iter().map(|drive| Drive {
        size_bytes: drive.size,
        limit_bytes: drive.limit,
        mount_path: drive.mount_path.clone(),
        sub_path: drive.sub_path.clone(),
        read_only: drive.read_only,
    });
    Init {
        access_token: token.into(),
        sandbox_id: id.into(),
        template_id: spec.shown_template_id(),
        hostname: id.into(),
        image_env: spec.config.env.clone(),
        env: spec.terms.env.clone(),
        default_user: spec.config.user.clone(),
        default_workdir: spec.config.workdir.clone(),
        mount_root: (origin.disks != origin.memory).then_some(RootDrive { size_bytes: spec.disk_size }),
        root_limit_bytes: spec.config.disk_limit,
        must_fit: false,
        drives: drives.collect(),
    }
}
