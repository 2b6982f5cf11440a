//! The launcher as the builder's host.
//!
//! A build's VM is a bare [`Machine`] with no record, so no client can find it, and the next server ends it and
//! releases its captures.

use std::sync::Arc;

use aenv_builder::{Builder, Host, HostError, Login, Workshop};
use aenv_network::Policy;
use aenv_registry_cache::Error::UnknownName;
use aenv_registry_cache::{RunConfig, Snapshot, SnapshotId, describe};
use aenv_routing::ids::{new_sandbox_id, new_token};
use aenv_vmm::{Guest, Init, RootDrive, Shape};
use async_trait::async_trait;
use serde::Deserialize;

use super::machine::{Entry, Label, Machine};
use super::origin::Origin;
use super::{Allowance, Content, Sandboxes, Template};
use crate::error::Error;
use crate::imports::{self, Import, Imports, Progress};

/// As the empty drive of the usual size is called.
const EMPTY: &str = "aenv/empty:65536";

struct BuildHost {
    sandboxes: Arc<Sandboxes>,
    imports: Arc<Imports>,
}

struct BuildMachine {
    machine: Machine,
    token: String,
    parent: SnapshotId,
}

impl Sandboxes {
    pub fn builder(self: &Arc<Self>, imports: Arc<Imports>) -> Arc<Builder> {
        let host = Arc::new(BuildHost { sandboxes: self.clone(), imports });
        Builder::new(host, self.node.catalogue.clone(), self.node.deeds.node())
    }
}

impl From<Error> for HostError {
    fn from(error: Error) -> Self {
        match error {
            Error::Catalogue(error) => Self::Store(error),
            Error::NoMemory { .. } | Error::Vmm(aenv_vmm::Error::NoFreeSlot(_)) => {
                Self::Full(describe(&error))
            }
            Error::Incompatible { made_by, here } => {
                Self::Incompatible(format!("its memory was saved by {made_by}, and this node runs {here}"))
            }
            _ => Self::Failed(describe(&error)),
        }
    }
}

#[async_trait]
impl Host for BuildHost {
    async fn find(&self, reference: &str) -> Result<Option<Snapshot>, HostError> {
        let Sandboxes { checkpoints, node, .. } = &*self.sandboxes;
        let id = match self.sandboxes.template(reference).await {
            Err(Error::Catalogue(UnknownName(_))) => return Ok(None),
            found => found?.id,
        };
        checkpoints.await_durable(id).await?;
        Ok(Some(node.catalogue.snapshot(id).await?))
    }

    async fn delete(&self, reference: &str) -> Result<bool, HostError> {
        match self.sandboxes.checkpoints.delete(reference).await {
            Err(Error::Catalogue(UnknownName(_))) => Ok(false),
            deleted => Ok(deleted.map(|()| true)?),
        }
    }

    async fn import(
        &self,
        reference: &str,
        login: Option<Login>,
        report: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<SnapshotId, HostError> {
        #[derive(Deserialize)]
        struct Bytes {
            done_bytes: u64,
            total_bytes: u64,
        }

        let login = login.map(|Login { username, password }| imports::Login { username, password });
        let mut following =
            self.imports.start(Import { reference: Some(reference.into()), login, ..Import::default() })?;
        while let Some(Progress { line, outcome: None }) = following.next().await {
            if let Ok(Bytes { done_bytes, total_bytes }) = serde_json::from_str(&line) {
                report(done_bytes, total_bytes);
            }
        }
        Ok(following.outcome().await?)
    }

    async fn empty(&self) -> Result<SnapshotId, HostError> {
        match self.find(EMPTY).await? {
            Some(found) => Ok(found.id),
            None => Ok(self
                .imports
                .start(Import { name: Some(EMPTY.into()), ..Import::default() })?
                .outcome()
                .await?),
        }
    }

    fn shape_of(&self, snapshot: &Snapshot) -> Shape {
        Template::from(snapshot.clone()).usual_shape()
    }

    async fn start(
        &self,
        from: &aenv_builder::Origin,
        shape: Option<Shape>,
    ) -> Result<Box<dyn Workshop>, HostError> {
        let (node, aenv_builder::Origin { snapshot, disk_size, config }) = (&self.sandboxes.node, from);
        let content = if shape.is_some() { Content::DiskOnly } else { Content::Full };
        let origin = Origin::of(node, *snapshot, content, shape.unwrap_or_default()).await?;
        let id = new_sandbox_id(node.deeds.node());
        let init = Init {
            access_token: new_token(&id),
            hostname: id.clone(),
            sandbox_id: id,
            template_id: snapshot.to_string(),
            image_env: config.env.clone(),
            default_user: config.user.clone(),
            default_workdir: config.workdir.clone(),
            mount_root: shape.map(|_| RootDrive { size_bytes: *disk_size }),
            root_limit_bytes: config.disk_limit,
            ..Init::default()
        };
        let (machine, _) = Machine::restore(
            node,
            &origin,
            &init,
            &Policy::default(),
            Allowance::default(),
            Entry::IfThereIsRoom,
            None,
        )
        .await?;
        Ok(Box::new(BuildMachine { machine, token: init.access_token, parent: *snapshot }))
    }

    async fn await_durable(&self, captured: SnapshotId) -> Result<(), HostError> {
        Ok(self.sandboxes.node.blockd.await_durable(captured).await.map_err(Error::from)?)
    }

    async fn release(&self, captured: SnapshotId) {
        self.sandboxes.node.release(captured).await;
    }
}

#[async_trait]
impl Workshop for BuildMachine {
    fn guest(&self) -> Guest {
        self.machine.guest()
    }

    fn token(&self) -> &str {
        &self.token
    }

    async fn failure(&self) -> HostError {
        self.machine.failure().await.into()
    }

    async fn capture(&self, with_memory: bool, config: RunConfig) -> Result<SnapshotId, HostError> {
        let content = if with_memory { Content::Full } else { Content::DiskOnly };
        if with_memory && !self.machine.flush().await? {
            return Err(HostError::Failed("the guest did not write out its disk in time".into()));
        }
        self.machine.freeze(content).await?;
        Ok(self
            .machine
            .capture(content, Label { parent: Some(self.parent), config, checkpoint: None })
            .await?)
    }

    async fn stop(self: Box<Self>) {
        self.machine.stop().await;
    }
}
