//! The node's sandboxes: creating them, finding them, and removing what is left of them.

mod allowance;
pub mod blank;
mod builds;
mod checkpoints;
pub mod deeds;
mod expiry;
mod handle;
mod journal;
mod lifecycle;
mod machine;
mod moves;
mod origin;
mod outcome;
mod record;
mod recovery;
mod shutdown;
mod site;
pub mod spares;
mod template;
mod traffic;
mod watchdog;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Client;
use aenv_registry_cache::{SnapshotId, describe};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::RwLock;
use tokio::sync::oneshot;

pub use aenv_routing::ids::is_id;
pub use allowance::Allowance;
pub use checkpoints::{Selection, Shown};
pub use handle::{Sandbox, View};
pub use journal::{Entry, Sample};
pub use lifecycle::{Amendment, Connect, Connected, Content, Fork, Pause, TakeSnapshot};
pub use moves::{Born, Child};
pub use outcome::{EndReason, Outcome};
pub use record::{Network, OnTimeout, Placement, Publication, Record, State, Terms};
pub use template::{DriveWish, Size, Template, Wish, disk_limit};
pub use traffic::Visit;

use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::node::Node;
use crate::records;
use checkpoints::Checkpoints;
use lifecycle::Lifecycle;
use origin::Origin;
use record::{SANDBOX, Spec};

/// How long a request waits for the store when it can also do without.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
const DEED_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The extension of a record whose sandbox has ended, and whose deed is still in the store.
const ENDED: &str = "ended";

#[derive(Default)]
struct Live {
    by_id: HashMap<String, Sandbox>,
    /// By its hash, so that the time of a lookup tells nothing of any token.
    id_by_token: HashMap<blake3::Hash, String>,
}

pub struct Sandboxes {
    node: Arc<Node>,
    pub checkpoints: Arc<Checkpoints>,
    records: PathBuf,
    live: RwLock<Live>,
    pub outcomes: Ledger<Outcome>,
    /// Held while a sandbox is taken up from the store, so that it gets one task.
    adopting: tokio::sync::Mutex<()>,
}

impl Sandboxes {
    pub async fn create(self: &Arc<Self>, wish: Wish) -> Result<Sandbox> {
        let all = self.clone();
        self.start_apart(async move { all.resolve(wish).await }).await
    }

    /// In a task of its own, so that a client that goes away cannot stop it half done.
    async fn start_apart(
        self: &Arc<Self>,
        plan: impl Future<Output = Result<(Spec, Origin)>> + Send + 'static,
    ) -> Result<Sandbox> {
        self.node.refuse_if_draining()?;
        let (all, (reply, answer)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            let under_way = all.node.under_way.clone();
            let start = async {
                let (spec, origin) = plan.await?;
                drop(under_way);
                all.start(spec, origin).await
            };
            if let Err(Ok(unclaimed)) = reply.send(start.await) {
                unclaimed.abandon();
            }
        });
        answer.await.expect("the task answers unless it panics")
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    pub fn blockd(&self) -> &Client {
        &self.node.blockd
    }

    /// One of this node's own.
    pub fn get(&self, id: &str) -> Result<Sandbox> {
        let found = self.live.read().by_id.get(id).cloned();
        found.ok_or_else(|| self.not_found(id))
    }

    /// One of this node's own, or a paused one that is on offer in the store. In a cluster, the gateway chooses
    /// who takes those up.
    pub async fn find(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        match self.get(id) {
            Err(_) if is_id(id) && !self.outcomes.get(id).is_some_and(|it| it.is_final()) => {}
            found => return found,
        }
        match self.node.deeds.find(id).await? {
            Ok(_) if self.node.cluster.is_some() => Err(Error::NotFound { id: id.into(), ended: None }),
            Ok(mut record) => {
                let _only_one = self.adopting.lock().await;
                if self.get(id).is_err() {
                    self.save(&mut record)?;
                    Lifecycle::adopt(self, record).await;
                }
                self.get(id)
            }
            Err(None) => {
                let lost =
                    self.outcomes.get(id).map(|it| it.reason.clone()).filter(|it| *it == EndReason::Lost);
                Err(Error::NotFound { id: id.into(), ended: lost })
            }
            Err(place) => Err(Error::NotFound { id: id.into(), ended: Some(EndReason::Moved(place)) }),
        }
    }

    /// The same, having asked the store whether another node has had it since. It goes on if the store is away.
    pub async fn find_current(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        self.unless_taken(self.find(id).await?).await
    }

    /// If another node has taken it, this node lets go of it first.
    pub async fn unless_taken(&self, sandbox: Sandbox) -> Result<Sandbox> {
        let record = sandbox.view().record;
        if record.publication.is_on_offer()
            && let Ok(Ok(true)) =
                tokio::time::timeout(STORE_PATIENCE, self.node.deeds.has_changed(&record)).await
            && let Err(gone @ Error::NotFound { .. }) = sandbox.await_captured().await
        {
            sandbox.ended().await;
            return Err(gone);
        }
        Ok(sandbox)
    }

    pub fn has(&self, id: &str) -> bool {
        self.live.read().by_id.contains_key(id)
    }

    pub fn id_with_token(&self, token: &str) -> Option<String> {
        self.live.read().id_by_token.get(&blake3::hash(token.as_bytes())).cloned()
    }

    pub fn list(&self) -> Vec<View> {
        self.live.read().by_id.values().map(Sandbox::view).collect()
    }

    /// Those that the request with this mark has made.
    pub fn marked(&self, mark: Option<&str>) -> Vec<Sandbox> {
        let Some(mark) = mark else { return Vec::new() };
        self.live.read().by_id.values().filter(|sandbox| sandbox.has_mark(mark)).cloned().collect()
    }

    /// How long it has waited for storage so far.
    pub async fn stalled_ms(&self, record: &Record) -> u64 {
        match record.state.placement() {
            Some(placement) => record.stalled_ms + self.node.stalled_ms(placement).await,
            None => record.stalled_ms,
        }
    }

    pub fn not_found(&self, id: &str) -> Error {
        Error::NotFound {
            id: id.chars().take(64).collect(),
            ended: self.outcomes.get(id).map(|it| it.reason.clone()),
        }
    }

    /// Boxed, because a sandbox's task starts others when it forks.
    fn start(self: &Arc<Self>, spec: Spec, origin: Origin) -> BoxFuture<'_, Result<Sandbox>> {
        Lifecycle::start(self, spec, origin).boxed()
    }

    fn register(&self, record: &Record, sandbox: Sandbox) {
        let mut live = self.live.write();
        live.id_by_token.insert(blake3::hash(record.token.as_bytes()), record.id.clone());
        live.by_id.insert(record.id.clone(), sandbox);
    }

    /// From here on it has ended, for the next server too. [`Self::bury`] must follow.
    fn conclude(&self, record: &Record, outcome: Outcome) {
        tracing::info!(sandbox = record.id, reason = ?outcome.reason, "ended");
        crate::metrics::count_end(&outcome.reason);
        self.outcomes.put(&record.id, outcome);
        let mut live = self.live.write();
        live.id_by_token.remove(&blake3::hash(record.token.as_bytes()));
        live.by_id.remove(&record.id);
    }

    fn save(&self, record: &mut Record) -> Result<()> {
        (record.boot, record.life) = (self.node.deeds.boot().into(), self.node.life);
        SANDBOX.write_file(&self.records.join(&record.id), record).map_err(Error::Record)
    }

    fn sync(&self, id: &str) -> impl Future<Output = Result<()>> + use<> {
        let path = self.records.join(id);
        let task = tokio::task::spawn_blocking(move || records::sync(&path));
        async { task.await.map_err(std::io::Error::other).flatten().map_err(Error::Record) }
    }

    /// Shortens the time in which a power cut would bring an earlier state back, and makes nobody wait.
    fn sync_later(&self, id: &str) {
        drop(self.sync(id));
    }

    /// Removes what is left of a sandbox that has ended and has no VM.
    async fn bury(self: &Arc<Self>, record: &Record) {
        let (path, has_deed) = (self.records.join(&record.id), record.publication == Publication::Held);
        let removed = if has_deed {
            std::fs::rename(&path, path.with_extension(ENDED))
        } else {
            records::remove(&path)
        };
        if let Err(error) = removed {
            tracing::error!(sandbox = record.id, %error, "its record cannot be removed");
        }
        self.release(record.snapshot).await;
        if has_deed {
            _ = tokio::time::timeout(
                STORE_PATIENCE,
                tokio::spawn(self.clone().give_up_deed(record.id.clone())),
            )
            .await;
        }
    }

    async fn give_up_deed(self: Arc<Self>, id: String) {
        while let Err(error) = self.node.deeds.give_up(&id).await {
            tracing::debug!(sandbox = id, error = describe(&error), "its deed stays in the store for now");
            tokio::time::sleep(DEED_RETRY_DELAY).await;
        }
        _ = records::remove(&self.records.join(id).with_extension(ENDED));
    }

    async fn release(&self, snapshot: Option<SnapshotId>) {
        if let Some(id) = snapshot {
            self.node.release(id).await;
        }
    }
}
