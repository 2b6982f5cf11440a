//! The snapshots that users take, from their capture until the store lists them.
//!
//! Such a snapshot is a template at once. Until it is durable only this node knows it, by a record that
//! outlasts restarts, and a task sees it through: upload, entry, name.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::{Refusal, RefusalKind};
use aenv_registry_cache::format::{Format, FormatError};
use aenv_registry_cache::{Catalogue, Checkpoint, Name, Snapshot, SnapshotId, describe};
use futures::future::{self, OptionFuture};
use futures::{FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::MutexGuard;

use super::expiry::Alarm;
use super::template::Template;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::records;

const PENDING: Format = Format { name: "pending checkpoint", magic: *b"AENVPEND", version: 1 };
const RETRY_DELAY: Duration = Duration::from_secs(2);
const CONCURRENT_READS: usize = 32;
/// Entries of a listing that are looked at together, when most need no read.
const LOOK_AHEAD: usize = 256;
const LOCKS: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
struct Pending {
    template: Template,
    /// False once a later checkpoint has been given its name.
    has_name: bool,
    /// The node's, when it was taken.
    #[serde(default)]
    life: u64,
}

impl Pending {
    fn checkpoint(&self) -> &Checkpoint {
        self.template.checkpoint.as_ref().expect("only checkpoints are pending")
    }

    fn name(&self) -> Option<&Name> {
        self.checkpoint().name.as_ref().filter(|_| self.has_name)
    }

    fn shown(&self) -> Shown {
        Shown::captured(self.template.clone(), self.name().cloned())
    }
}

/// A checkpoint as it is now.
pub struct Shown {
    pub template: Template,
    pub name: Option<Name>,
    pub is_durable: bool,
    pub expires_at: Option<Timestamp>,
}

/// Which checkpoints to list.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub sandbox: Option<&'a str>,
    pub metadata: &'a [(String, String)],
    /// Leaves out those that are in the store.
    pub only_pending: bool,
}

impl Selection<'_> {
    pub fn has(&self, checkpoint: &Checkpoint) -> bool {
        self.sandbox.is_none_or(|sandbox| checkpoint.sandbox == sandbox)
            && self.metadata.iter().all(|(key, value)| checkpoint.metadata.get(key) == Some(value))
    }
}

impl Shown {
    pub fn captured(template: Template, name: Option<Name>) -> Self {
        let expires_at = template.checkpoint.as_ref().and_then(|checkpoint| checkpoint.expires_at);
        Self { template, name, is_durable: false, expires_at }
    }

    pub fn place(&self) -> Option<String> {
        Some(self.template.checkpoint.as_ref()?.place(self.template.id))
    }
}

pub struct Checkpoints {
    pub(super) node: Arc<Node>,
    pub(super) alarm: Alarm,
    folder: PathBuf,
    pending: Mutex<HashMap<SnapshotId, Pending>>,
    /// Writes and deletions of one name, or of one checkpoint with no name, take turns.
    locks: [tokio::sync::Mutex<()>; LOCKS],
    hasher: RandomState,
}

impl Checkpoints {
    pub fn open(node: Arc<Node>, folder: PathBuf) -> std::io::Result<Arc<Self>> {
        let mut found: Vec<Pending> = records::read_all(&folder, PENDING, |_| {})?;
        for void in found.extract_if(.., |it| it.life != node.life) {
            tracing::error!(id = %void.template.id, "a snapshot was lost when this node was given up");
            records::remove(&folder.join(void.template.id.to_string()))?;
        }
        let pending = Mutex::new(found.iter().map(|it| (it.template.id, it.clone())).collect());
        let locks = std::array::from_fn(|_| Default::default());
        let all = Arc::new(Self {
            node,
            alarm: Alarm::default(),
            folder,
            pending,
            locks,
            hasher: RandomState::new(),
        });
        found.iter().for_each(|it| drop(tokio::spawn(all.clone().see_through(it.template.id))));
        Ok(all)
    }

    pub fn add(self: &Arc<Self>, template: Template) -> Result<()> {
        let (id, new) = (template.id, Pending { template, has_name: true, life: self.node.life });
        let mut pending = self.pending.lock();
        for older in pending.values_mut().filter(|it| it.name().is_some() && it.name() == new.name()) {
            older.has_name = false;
            self.save(older)?;
        }
        self.save(&new)?;
        pending.insert(id, new);
        tokio::spawn(self.clone().see_through(id));
        Ok(())
    }

    pub fn pending(&self, reference: &str) -> Option<Template> {
        self.find_pending(reference).map(|pending| pending.template)
    }

    pub fn count_pending(&self) -> usize {
        self.pending.lock().len()
    }

    pub fn is_pending(&self, id: SnapshotId) -> bool {
        self.pending.lock().contains_key(&id)
    }

    /// `None` if that is no checkpoint.
    pub async fn find(&self, reference: &str) -> Result<Option<Shown>> {
        if let Some(pending) = self.find_pending(reference) {
            return Ok(Some(pending.shown()));
        }
        match self.node.catalogue.resolve(reference).await {
            Ok(snapshot) if snapshot.checkpoint.is_some() => {
                self.show_stored(snapshot.into()).await.map(Some)
            }
            Ok(_) | Err(aenv_registry_cache::Error::UnknownName(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Up to `limit` of them, by sandbox and then by time, from after a place.
    pub async fn list(&self, wanted: Selection<'_>, after: Option<&str>, limit: usize) -> Result<Vec<Shown>> {
        // Before the store is asked, so that one which moves there meanwhile is in one list or both.
        let pending: Vec<_> = self
            .pending
            .lock()
            .values()
            .filter(|it| wanted.has(it.checkpoint()))
            .map(Pending::shown)
            .collect();
        let catalogue = &self.node.catalogue;
        // All of a sandbox's have its metadata, so its first decides for them.
        let mut latest = None;
        let verdicts = catalogue.checkpoints(wanted.sandbox, after).map_ok(move |(place, id)| {
            let sandbox = place.split('/').next().unwrap_or_default().to_owned();
            latest.take_if(|(other, _)| *other != sandbox);
            let decide = async move {
                let is_wanted = |it: Snapshot| it.checkpoint.is_some_and(|it| wanted.has(&it));
                Ok(wanted.metadata.is_empty() || readable(catalogue, id).await?.is_none_or(is_wanted))
            };
            let (_, verdict) = latest.get_or_insert_with(|| (sandbox, decide.boxed().shared()));
            verdict.clone().map(move |verdict: aenv_registry_cache::Result<bool>| Ok(verdict?.then_some(id)))
        });
        let ids = verdicts.try_buffered(LOOK_AHEAD).try_filter_map(future::ok).map_err(Error::from);
        let stored = ids.map_ok(|id| async move {
            let found = readable(catalogue, id)
                .await?
                .filter(|it| it.checkpoint.as_ref().is_some_and(|it| wanted.has(it)));
            OptionFuture::from(found.map(|it| self.show_stored(it.into()))).await.transpose()
        });
        let stored = stored.try_buffered(CONCURRENT_READS.min(limit)).try_filter_map(future::ok);
        let stored: Vec<_> = stored.take(if wanted.only_pending { 0 } else { limit }).try_collect().await?;

        let mut all: Vec<_> =
            pending.into_iter().filter(|it| it.place().as_deref() > after).chain(stored).collect();
        all.sort_by_cached_key(Shown::place);
        all.dedup_by_key(|it| it.template.id);
        all.truncate(limit);
        Ok(all)
    }

    /// The last that was taken of a sandbox and is still there.
    pub async fn latest_of(&self, sandbox: &str) -> Result<Option<SnapshotId>> {
        let placed = |it: &Pending| (it.checkpoint().place(it.template.id), it.template.id);
        let pending =
            self.pending.lock().values().filter(|it| it.checkpoint().sandbox == sandbox).map(placed).max();
        let stored = self.node.catalogue.checkpoints(Some(sandbox), None);
        Ok(stored.try_fold(pending, |latest, it| future::ok(latest.max(Some(it)))).await?.map(|(_, id)| id))
    }

    /// Deletes a checkpoint, or any other template's name.
    pub async fn delete(&self, reference: &str) -> Result<()> {
        let Some(found) = self.find_pending(reference) else {
            // Or this could take the name from a later checkpoint that is just being given it.
            let found = self.node.catalogue.resolve(reference).await.ok();
            let name = found.and_then(|snapshot| snapshot.checkpoint?.name);
            let _turn = OptionFuture::from(name.map(|name| self.lock_for(name))).await;
            return Ok(self.node.catalogue.delete(reference).await.map(drop)?);
        };
        let (id, catalogue) = (found.template.id, &self.node.catalogue);
        let _turn = self.lock(&found).await;
        let name = self.pending.lock().get(&id).and_then(|it| it.name().cloned());
        // Or what the name meant before would come back in its place.
        if let Some(name) = name {
            catalogue.unset_name(&name).await?;
        }
        catalogue.delete_checkpoint(id, found.checkpoint()).await?;
        self.forget(id).await
    }

    /// Makes one attempt to bring a checkpoint into the store, unless it is there.
    pub async fn await_durable(self: &Arc<Self>, id: SnapshotId) -> Result<()> {
        let all = self.clone();
        // A task of its own, so that a client that goes away cannot stop it between two writes.
        tokio::spawn(async move { all.publish(id).await }).await.expect("it does not panic")
    }

    /// The same for each. One that the store does not take is at least on this node's disk afterwards.
    pub(super) async fn publish_all(&self) {
        let ids: Vec<_> = self.pending.lock().keys().copied().collect();
        for id in ids {
            if self.publish(id).await.is_err() {
                _ = records::sync(&self.folder.join(id.to_string()));
            }
        }
    }

    async fn publish(&self, id: SnapshotId) -> Result<()> {
        let Some(found) = self.pending.lock().get(&id).cloned() else { return Ok(()) };
        self.node.blockd.await_durable(id).await?;
        let _turn = self.lock(&found).await;
        let Some(pending) = self.pending.lock().get(&id).cloned() else { return Ok(()) };
        if pending.name().is_some() {
            self.node.deeds.confirm().await?;
        }
        self.node.catalogue.put_checkpoint(id, pending.checkpoint()).await?;
        if let Some(name) = pending.name() {
            self.node.catalogue.set_name(name, id).await?;
        }
        pending.checkpoint().expires_at.inspect(|&at| self.alarm.set(at));
        self.forget(id).await
    }

    async fn see_through(self: Arc<Self>, id: SnapshotId) {
        let mut has_warned = false;
        while let Err(error) = self.publish(id).await {
            if let Error::Blockd(aenv_blockd_client::Error::Refused(Refusal {
                kind: RefusalKind::NotFound,
                ..
            })) = error
            {
                if self.is_pending(id) {
                    tracing::error!(%id, "a snapshot was lost with the node before it was durable");
                }
                return drop(self.forget(id).await);
            }
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(%id, error = describe(&error), "a snapshot is on this node alone so far");
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn show_stored(&self, template: Template) -> Result<Shown> {
        let mut name = template.checkpoint.as_ref().and_then(|checkpoint| checkpoint.name.clone());
        if let Some(given) = &name {
            let meant = match self.pending(&given.to_string()) {
                Some(later) => Some(later.id),
                None => self.node.catalogue.name(given).await?.map(|named| named.snapshot),
            };
            name = name.filter(|_| meant == Some(template.id));
        }
        let expiry = template.checkpoint.as_ref().map(|it| self.node.catalogue.expiry(template.id, it));
        let expires_at = OptionFuture::from(expiry).await.transpose()?.flatten();
        Ok(Shown { template, name, is_durable: true, expires_at })
    }

    fn find_pending(&self, reference: &str) -> Option<Pending> {
        let pending = self.pending.lock();
        let by_id = reference.parse().ok().and_then(|id| pending.get(&id));
        let named = |name: Name| pending.values().find(|it| it.name() == Some(&name));
        by_id.or_else(|| reference.parse::<Name>().ok()?.candidates().into_iter().find_map(named)).cloned()
    }

    async fn lock(&self, pending: &Pending) -> MutexGuard<'_, ()> {
        match &pending.checkpoint().name {
            Some(name) => self.lock_for(name).await,
            None => self.lock_for(pending.template.id).await,
        }
    }

    async fn lock_for(&self, key: impl Hash) -> MutexGuard<'_, ()> {
        self.locks[self.hasher.hash_one(key) as usize % LOCKS].lock().await
    }

    fn save(&self, pending: &Pending) -> Result<()> {
        PENDING.write_file(&self.folder.join(pending.template.id.to_string()), pending).map_err(Error::Record)
    }

    async fn forget(&self, id: SnapshotId) -> Result<()> {
        {
            let mut pending = self.pending.lock();
            records::remove(&self.folder.join(id.to_string())).map_err(Error::Record)?;
            pending.remove(&id);
        }
        self.node.release(id).await;
        Ok(())
    }
}

/// One damaged record, which `fsck` names, must not stop every listing.
async fn readable(catalogue: &Catalogue, id: SnapshotId) -> aenv_registry_cache::Result<Option<Snapshot>> {
    use aenv_registry_cache::Error::{Format, UnknownSnapshot};
    match catalogue.snapshot(id).await {
        Err(error @ (UnknownSnapshot(_) | Format { source: FormatError::Damaged(_), .. })) => {
            tracing::warn!(%id, error = describe(&error), "a snapshot is left out of a listing");
            Ok(None)
        }
        found => found.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let body = concat!(
            r#"{"template":{"id":"01010101010101010101010101010101","parent":null,"disk_size":1,"#,
            r#""config":{"env":{},"user":null,"workdir":null},"machine":null,"checkpoint":null},"#,
            r#""has_name":true,"life":5}"#
        );
        let bytes = PENDING.seal_json(&serde_json::from_str::<Pending>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVPEND\x01\0\0\0", body.as_bytes()].concat());
    }
}
