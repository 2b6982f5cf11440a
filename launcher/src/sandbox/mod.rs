//! The node's sandboxes: creating them, finding them, and taking them back after a restart.

pub mod blank;
mod lifecycle;
mod machine;
mod record;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_blockd_client::{Client, OnFault};
use aenv_registry_cache::{Snapshot, SnapshotId, describe};
use aenv_vmm::{Guest, Shape};
use futures::FutureExt;
use futures::future::BoxFuture;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{mpsc, oneshot, watch};

pub use lifecycle::Connected;
pub use record::{EndReason, OnTimeout, Record, State, Terms};

use crate::error::{Error, Result};
use crate::node::Node;
use lifecycle::{Command, Lifecycle, Reply};
use machine::{Description, Machine, Origin};
use record::{Placement, SANDBOX, Spec};

/// How many ended sandboxes can still say why they ended.
const REMEMBERED_ENDS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// A sandbox as it was after its latest step.
#[derive(Clone)]
pub struct View {
    pub record: Arc<Record>,
    /// There is one while it is running.
    pub guest: Option<Guest>,
}

impl View {
    fn new(record: &Record, machine: Option<&Machine>) -> Self {
        let guest = machine.filter(|_| matches!(record.state, State::Running(_))).map(Machine::guest);
        Self { record: Arc::new(record.clone()), guest }
    }
}

/// A way to look at one sandbox and to ask things of it. What is asked is done even if the asker goes away.
#[derive(Clone)]
pub struct Sandbox {
    all: Arc<Sandboxes>,
    commands: mpsc::Sender<Command>,
    view: watch::Receiver<View>,
}

impl Sandbox {
    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub async fn connect(&self, timeout_seconds: u32) -> Result<Connected> {
        self.ask(|reply| Command::Connect { timeout_seconds, reply }).await
    }

    pub async fn set_timeout(&self, timeout_seconds: u32) -> Result<()> {
        self.ask(|reply| Command::SetTimeout { timeout_seconds, reply }).await
    }

    pub async fn pause(&self, require_healthy: bool) -> Result<()> {
        self.ask(|reply| Command::Pause { require_healthy, reply }).await
    }

    pub async fn fork(&self, count: usize, timeout_seconds: Option<u32>) -> Result<Vec<Result<Self>>> {
        self.ask(|reply| Command::Fork { count, timeout_seconds, reply }).await
    }

    pub async fn kill(&self) -> Result<()> {
        self.ask(|reply| Command::Kill { reply }).await
    }

    /// Kills a new sandbox whose ID nobody stayed to hear.
    fn abandon(self) {
        tokio::spawn(async move { self.kill().await });
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If it has ended, the reply is dropped with the command.
        let _ = self.commands.send(command(reply)).await;
        answer.await.unwrap_or_else(|_| Err(self.all.not_found(&self.view().record.id)))
    }
}

/// What is asked for in a create, before its template has been looked up.
pub struct Wish {
    pub template: String,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub terms: Terms,
}

#[derive(Default)]
struct Live {
    by_id: HashMap<String, Sandbox>,
    id_by_token: HashMap<String, String>,
}

pub struct Sandboxes {
    node: Arc<Node>,
    records: PathBuf,
    live: RwLock<Live>,
    ended: Mutex<LruCache<String, EndReason>>,
}

impl Sandboxes {
    /// Adopts the sandboxes that have a record in the folder, and ends the VMs and devices that have none.
    pub async fn open(node: Arc<Node>, records: PathBuf) -> anyhow::Result<Arc<Self>> {
        let found = read_records(&records)?;
        let all = Arc::new(Self {
            node,
            records,
            live: RwLock::default(),
            ended: LruCache::new(REMEMBERED_ENDS).into(),
        });
        let attachments = all.node.blockd.status().await?.attachments;
        let mut strays: HashSet<_> =
            attachments.into_iter().filter(|it| it.on_fault == OnFault::Hold).map(|it| it.owner).collect();
        for record in &found {
            if let State::Running(Placement { owner, vmm, .. }) = &record.state {
                let (theirs, ours) = (vmm.kind, all.node.vmm.identity().kind);
                // One VMM's driver cannot speak to the other's VMs, and must not end them for that.
                anyhow::ensure!(
                    theirs == ours || !strays.contains(owner),
                    "sandboxes are running on {theirs}, and this server would use {ours}; choose that with --vmm, \
                     or end them with `aenv-server reset`"
                );
            }
        }
        for record in found {
            match &record.state {
                State::Running(placement) if !strays.contains(&placement.owner) => {
                    all.bury(&record, EndReason::Lost).await
                }
                _ => Lifecycle::adopt(&all, record).await,
            }
        }
        for view in all.list() {
            if let State::Running(placement) = &view.record.state {
                strays.remove(&placement.owner);
            }
        }
        // Together, since a VMM that is waiting on a device cannot end before the device does.
        let detach = futures::future::try_join_all(strays.iter().map(|owner| all.node.blockd.detach(owner)));
        let (released, detached) = tokio::join!(all.node.slots.release_unadopted(), detach);
        released?;
        detached?;
        Ok(all)
    }

    pub async fn create(self: &Arc<Self>, wish: Wish) -> Result<Sandbox> {
        // A task of its own, so that a client that goes away cannot stop it half done.
        let (all, (reply, answer)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            let start = async {
                let (spec, origin) = all.resolve(wish).await?;
                all.start(spec, origin).await
            };
            if let Err(Ok(unclaimed)) = reply.send(start.await) {
                unclaimed.abandon();
            }
        });
        answer.await.expect("the task answers unless it panics")
    }

    pub fn blockd(&self) -> &Client {
        &self.node.blockd
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        let found = self.live.read().by_id.get(id).cloned();
        found.ok_or_else(|| self.not_found(id))
    }

    pub fn id_with_token(&self, token: &str) -> Option<String> {
        self.live.read().id_by_token.get(token).cloned()
    }

    pub fn list(&self) -> Vec<View> {
        self.live.read().by_id.values().map(Sandbox::view).collect()
    }

    pub fn not_found(&self, id: &str) -> Error {
        Error::NotFound { id: id.chars().take(64).collect(), ended: self.ended.lock().peek(id).cloned() }
    }

    async fn resolve(&self, wish: Wish) -> Result<(Spec, Origin)> {
        let Wish { template, cpus, memory_mib, terms } = wish;
        let Snapshot { id, disks, config, memory, .. } = self.node.catalogue.resolve(&template).await?;
        let disk_size = disks.first().ok_or_else(|| Error::Invalid(format!("{template} has no disk")))?.size;
        let fixed = memory
            .map(|memory| Description::restorable(&self.node, &memory.machine))
            .transpose()?
            .map(|it| it.shape);
        let usual = fixed.unwrap_or_default();
        let shape =
            Shape { cpus: cpus.unwrap_or(usual.cpus), memory_mib: memory_mib.unwrap_or(usual.memory_mib) };
        let memory = match fixed {
            None => blank::find_or_make(&self.node, shape).await?,
            Some(fixed) if fixed == shape => id,
            Some(Shape { cpus, memory_mib }) => {
                return Err(Error::Invalid(format!(
                    "{template} has memory, so it runs with {cpus} CPUs and {memory_mib} MiB only"
                )));
            }
        };
        // Only the cache's status depends on it, and if blockd is away the start will say so.
        let _ = self.node.blockd.label(id, &template).await;
        let spec = Spec { template, template_id: id, shape, disk_size, config, terms };
        Ok((spec, Origin { disks: id, memory }))
    }

    /// Boxed, because a sandbox's task starts others when it forks.
    fn start(self: &Arc<Self>, spec: Spec, origin: Origin) -> BoxFuture<'_, Result<Sandbox>> {
        Lifecycle::start(self, spec, origin).boxed()
    }

    fn register(&self, record: &Record, sandbox: Sandbox) {
        let mut live = self.live.write();
        live.id_by_token.insert(record.token.clone(), record.id.clone());
        live.by_id.insert(record.id.clone(), sandbox);
    }

    fn unregister(&self, record: &Record, reason: &EndReason) {
        self.ended.lock().put(record.id.clone(), reason.clone());
        let mut live = self.live.write();
        live.id_by_token.remove(&record.token);
        live.by_id.remove(&record.id);
    }

    fn save(&self, record: &Record) -> Result<()> {
        SANDBOX.write_file(&self.records.join(&record.id), record).map_err(Error::Record)
    }

    /// Removes what is left of a sandbox that has no VM.
    async fn bury(&self, record: &Record, reason: EndReason) {
        self.unregister(record, &reason);
        tracing::info!(sandbox = record.id, ?reason, "ended");
        if let Err(error) = fs::remove_file(self.records.join(&record.id)) {
            tracing::error!(sandbox = record.id, %error, "its record cannot be removed");
        }
        self.release(record.snapshot).await;
    }

    async fn release(&self, snapshot: Option<SnapshotId>) {
        if let Some(id) = snapshot
            && let Err(error) = self.node.blockd.release(id).await
        {
            tracing::warn!(%id, error = describe(&error), "a snapshot that nothing needs stays");
        }
    }
}

/// A damaged record, as a power cut can leave, is set aside. One that is too new stops the server.
fn read_records(folder: &Path) -> io::Result<Vec<Record>> {
    fs::create_dir_all(folder)?;
    let mut records = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some() {
            continue;
        }
        match SANDBOX.read_file(&path) {
            Ok(record) => records.push(record),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::error!(path = %path.display(), %error, "a sandbox is lost");
                fs::rename(&path, path.with_extension("damaged"))?;
            }
            Err(error) => {
                return Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())));
            }
        }
    }
    Ok(records)
}
