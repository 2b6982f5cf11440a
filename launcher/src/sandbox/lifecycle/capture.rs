//! The steps that capture a VM: pausing, forking and taking a snapshot.

use std::time::Duration;

use aenv_registry_cache::{Checkpoint, Name, SnapshotId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Lifecycle;
use crate::error::{Error, Result};
use crate::sandbox::machine::Label;
use crate::sandbox::moves::{Born, Child};
use crate::sandbox::record::{Record, State};
use crate::sandbox::template::Template;

const HEALTH_PATIENCE: Duration = Duration::from_secs(5);
/// A mark is needed only until its answer has been recorded.
const KEPT_MARKS: usize = 16;

/// What a capture holds, or what of one is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Full,
    DiskOnly,
}

pub struct Pause {
    pub content: Content,
    pub require_healthy: bool,
}

pub struct TakeSnapshot {
    pub content: Content,
    pub name: Option<Name>,
    /// Whether a guest whose memory is kept first writes out what it has cached.
    pub flush: bool,
    pub expires_at: Option<Timestamp>,
    pub mark: Option<String>,
}

pub struct Fork {
    pub count: usize,
    pub timeout_seconds: Option<u32>,
    pub mark: Option<String>,
}

impl Lifecycle {
    /// Freezes the guest and records that. [`Self::finish_pause`] must follow.
    pub(super) async fn begin_pause(&mut self, Pause { content, require_healthy }: Pause) -> Result<()> {
        self.require_running()?;
        if let (State::Parked, Content::Full) = (&self.record.state, content) {
            return self
                .commit(Record { state: State::Paused { since: Timestamp::now() }, ..self.record.clone() });
        }
        self.wake().await?;
        if require_healthy {
            self.machine().guest().wait_ready(HEALTH_PATIENCE).await.map_err(Error::Unresponsive)?;
        }
        let frozen = self.machine().freeze(content).await.and_then(|()| {
            let state =
                State::Pausing { placement: self.machine().placement(), since: Timestamp::now(), content };
            self.commit(Record { state, ..self.record.clone() })
        });
        if frozen.is_err() {
            self.thaw().await;
        }
        frozen
    }

    /// After a failure the guest stays frozen, so the sandbox is as paused as it is said to be.
    pub(super) async fn finish_pause(&mut self) -> Result<()> {
        if let State::Pausing { since, content, .. } = self.record.state {
            self.put_away(content, State::Paused { since }).await?;
            tracing::info!(sandbox = self.record.id, "paused");
        }
        Ok(())
    }

    pub(super) async fn pause_for_shutdown(&mut self) -> Result<()> {
        if !self.record.state.is_paused() {
            self.commit(Record { was_paused_by_node: true, ..self.record.clone() })?;
            self.begin_pause(Pause { content: Content::Full, require_healthy: false }).await?;
        }
        self.finish_pause().await
    }

    pub(super) async fn pause_at_timeout(&mut self) -> Result<()> {
        let pause = |content| Pause { content, require_healthy: false };
        match self.begin_pause(pause(self.record.spec.terms.timeout_keeps)).await {
            // A guest that cannot write its disk out must not outlive its deadline for that, nor lose its writes.
            Err(Error::Unresponsive(_)) => self.begin_pause(pause(Content::Full)).await,
            outcome => outcome,
        }
    }

    /// Captures the frozen VM, records `state`, and ends the VM.
    pub(super) async fn put_away(&mut self, content: Content, state: State) -> Result<()> {
        let previous = self.record.snapshot;
        self.capture_own(content, state).await?;
        if let Some(machine) = self.machine.take() {
            machine.stop().await;
        }
        self.all.sync_later(&self.record.id);
        self.all.release(previous).await;
        Ok(())
    }

    pub(super) async fn fork(
        &mut self,
        Fork { count, timeout_seconds, mark }: Fork,
    ) -> Result<Vec<Result<Born>>> {
        if mark.as_ref().is_some_and(|mark| self.record.marked_forks.contains(mark)) {
            return Ok(Vec::new());
        }
        self.settle().await?;
        if self.machine.is_some() {
            self.all.node.blockd.await_room().await?;
            let previous = self.record.snapshot;
            let captured = async {
                self.machine().freeze(Content::Full).await?;
                self.capture_own(Content::Full, self.record.state.clone()).await
            };
            let captured = captured.await;
            self.thaw().await;
            captured?;
            self.all.release(previous).await;
        }
        // The children start within this step, so that the snapshot cannot be released under them.
        let mut spec = self.record.spec.clone();
        spec.terms.timeout_seconds = timeout_seconds.unwrap_or(spec.terms.timeout_seconds);
        spec.forked_from.push(self.record.id.clone());
        spec.mark = mark;
        let child = Child { spec, snapshot: self.latest_snapshot(), content: self.record.content };
        let places = self.all.places_for(&child, count).await;
        // A retry finds the children that are here by their mark, but not the others.
        if let Some(mark) = child.spec.mark.clone().filter(|_| places.iter().any(Option::is_some)) {
            let mut record = self.record.clone();
            record.marked_forks.insert(0, mark);
            record.marked_forks.truncate(KEPT_MARKS);
            self.commit(record)?;
        }
        self.all.start_children(child, places).await
    }

    pub(super) async fn take_snapshot(
        &mut self,
        TakeSnapshot { content, name, flush, expires_at, mark }: TakeSnapshot,
    ) -> Result<Template> {
        if let Some((_, id)) = self.record.marked_snapshots.iter().find(|(it, _)| Some(it) == mark.as_ref())
            && let Some(taken) = self.all.checkpoints.find(&id.to_string()).await?
        {
            return Ok(taken.template);
        }
        self.require_running()?;
        self.all.node.blockd.await_room().await?;
        self.wake().await?;
        let Record { id: sandbox, spec, .. } = self.record.clone();
        let (metadata, env) = (spec.terms.metadata, spec.terms.env);
        let is_flushed = content == Content::DiskOnly || (flush && self.machine().flush().await?);
        let taken_at = Timestamp::now();
        let checkpoint = Some(Checkpoint {
            sandbox,
            taken_at,
            name,
            metadata,
            env,
            added_bytes: None,
            is_flushed,
            expires_at,
        });
        let label = Label { checkpoint: checkpoint.clone(), ..self.label() };
        let captured = async {
            self.machine().freeze(content).await?;
            self.machine().capture(content, label).await
        };
        let captured = captured.await;
        self.thaw().await;

        let (id, parent) = (captured?, Some(spec.parent));
        let machine = (content == Content::Full).then(|| self.machine().description());
        let template =
            Template { id, parent, disk_size: spec.disk_size, config: spec.config, machine, checkpoint };
        let mut record = self.record.clone();
        record.spec.parent = id;
        record.marked_snapshots.splice(..0, mark.map(|mark| (mark, id)));
        record.marked_snapshots.truncate(KEPT_MARKS);
        if let Err(error) = self.commit(record).and_then(|()| self.all.checkpoints.add(template.clone())) {
            self.all.release(Some(id)).await;
            return Err(error);
        }
        Ok(template)
    }

    /// Captures the frozen VM as the sandbox's own snapshot, and records that together with `state`.
    async fn capture_own(&mut self, content: Content, state: State) -> Result<SnapshotId> {
        let id = self.machine().capture(content, self.label()).await?;
        let mut record = Record { snapshot: Some(id), content, state, ..self.record.clone() };
        record.captured_in = self.all.node.deeds.boot().into();
        if record.state.placement().is_none() {
            record.stalled_ms = self.all.stalled_ms(&self.record).await;
        }
        let committed = self.commit(record);
        if committed.is_err() {
            self.all.release(Some(id)).await;
        }
        committed.map(|()| id)
    }

    fn label(&self) -> Label {
        Label {
            parent: Some(self.record.spec.parent),
            config: self.record.spec.config.clone(),
            checkpoint: None,
        }
    }
}
