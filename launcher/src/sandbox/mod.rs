//! The node's sandboxes: creating them, finding them, and removing what is left of them.

pub mod blank;
mod builds;
mod checkpoints;
pub mod deeds;
mod handle;
mod journal;
mod lifecycle;
mod machine;
mod record;
mod records;
mod recovery;
mod template;
mod traffic;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Client;
use aenv_registry_cache::{SnapshotId, describe};
use futures::FutureExt;
use futures::future::BoxFuture;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;

pub use checkpoints::Shown;
pub use handle::{Sandbox, View};
pub use journal::{Entry, Sample};
pub use lifecycle::{Amendment, Connect, Connected, Content, Pause, TakeSnapshot};
pub use record::{EndReason, Network, OnTimeout, Publication, Record, State, Terms, is_id};
pub use template::{DriveWish, Size, Template, Wish, disk_limit};
pub use traffic::Visit;

use crate::error::{Error, Result};
use crate::node::Node;
use checkpoints::Checkpoints;
use lifecycle::Lifecycle;
use machine::Origin;
use record::{SANDBOX, Spec};

/// How many ended sandboxes can still say why they ended.
const REMEMBERED_ENDS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// How long a request waits for the store when it can also do without.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
const DEED_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The extension of a record whose sandbox has ended, and whose deed is still in the store.
const ENDED: &str = "ended";

#[derive(Default)]
struct Live {
    by_id: HashMap<String, Sandbox>,
    id_by_token: HashMap<String, String>,
}

pub struct Sandboxes {
    node: Arc<Node>,
    pub checkpoints: Arc<Checkpoints>,
    records: PathBuf,
    live: RwLock<Live>,
    ended: Mutex<LruCache<String, EndReason>>,
    /// Held while a sandbox is taken up from the store, so that it gets one task.
    adopting: tokio::sync::Mutex<()>,
}

impl Sandboxes {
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

    /// One of this node's own.
    pub fn get(&self, id: &str) -> Result<Sandbox> {
        let found = self.live.read().by_id.get(id).cloned();
        found.ok_or_else(|| self.not_found(id))
    }

    /// One of this node's own, or a paused one that is on offer in the store.
    pub async fn find(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        match self.get(id) {
            Err(Error::NotFound { ended: None | Some(EndReason::Moved(_)), .. }) if is_id(id) => {}
            found => return found,
        }
        match self.node.deeds.find(id).await? {
            Ok(mut record) => {
                let _only_one = self.adopting.lock().await;
                if self.get(id).is_err() {
                    self.save(&mut record)?;
                    Lifecycle::adopt(self, record).await;
                }
                self.get(id)
            }
            Err(None) => Err(Error::NotFound { id: id.into(), ended: None }),
            Err(place) => Err(Error::NotFound { id: id.into(), ended: Some(EndReason::Moved(place)) }),
        }
    }

    /// The same, having asked the store whether another node has had it since. It goes on if the store is away.
    pub async fn find_current(self: &Arc<Self>, id: &str) -> Result<Sandbox> {
        let sandbox = self.find(id).await?;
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

    pub fn id_with_token(&self, token: &str) -> Option<String> {
        self.live.read().id_by_token.get(token).cloned()
    }

    pub fn list(&self) -> Vec<View> {
        self.live.read().by_id.values().map(Sandbox::view).collect()
    }

    /// Ends a sandbox by its process, without waiting for whatever step it is in.
    pub fn kill_vm(&self, view: &View, reason: EndReason) {
        if let Some(vm) = &view.vm {
            self.ended.lock().put(view.record.id.clone(), reason);
            vm.kill();
        }
    }

    /// Why its VM ended, if that was [`Self::kill_vm`].
    fn true_reason(&self, id: &str, seen: EndReason) -> EndReason {
        match (self.ended.lock().peek(id), &seen) {
            (Some(given @ EndReason::NodeOutOfMemory), EndReason::VmEnded(_)) => given.clone(),
            _ => seen,
        }
    }

    pub fn not_found(&self, id: &str) -> Error {
        Error::NotFound { id: id.chars().take(64).collect(), ended: self.ended.lock().peek(id).cloned() }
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

    fn save(&self, record: &mut Record) -> Result<()> {
        record.boot = self.node.deeds.boot().into();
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

    /// Removes what is left of a sandbox that has no VM.
    async fn bury(self: &Arc<Self>, record: &Record, reason: EndReason) {
        tracing::info!(sandbox = record.id, ?reason, "ended");
        let (path, has_deed) = (self.records.join(&record.id), record.publication == Publication::Held);
        let removed = if has_deed {
            std::fs::rename(&path, path.with_extension(ENDED))
        } else {
            records::remove(&path)
        };
        if let Err(error) = removed {
            tracing::error!(sandbox = record.id, %error, "its record cannot be removed");
        }
        self.unregister(record, &reason);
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
