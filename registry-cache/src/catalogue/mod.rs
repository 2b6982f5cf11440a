//! Snapshots and what points to them: names, checkpoints, sandboxes, blanks, builds and kept conversions.
//!
//! Each is one small object, found by its key alone, so no lookup lists the store or slows as it grows.

mod api_keys;
mod builds;
mod checkpoints;
mod contexts;
mod deeds;
mod expiry;
mod name;
mod names;
mod pointer;
mod snapshot;
mod steps;
mod templates;

use futures::{Stream, StreamExt, TryStreamExt, future};

pub use builds::{Build, BuildId, BuildState, BuildVersion, LogEntry, LogLevel};
pub use checkpoints::Checkpoint;
pub use contexts::{Context, ContextWriter};
pub use deeds::{Deed, DeedVersion, Holder};
pub use name::{Name, NameError};
pub use names::Named;
pub use snapshot::{Blob, Built, Disk, Drive, Memory, RunConfig, Snapshot};
pub use templates::{Assignment, Tag, TemplateRecord};

use crate::format::FormatError;
use crate::store::{Listed, Versioned, keys};
use crate::{Error, LayerId, Result, SnapshotId, Store};
use pointer::Pointer;
use snapshot::SNAPSHOT;

#[derive(Clone, Debug)]
pub struct Catalogue {
    store: Store,
}

impl Catalogue {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Finds what a user means: a snapshot's ID, else a name, which with no tag is `default`, else `latest`.
    pub async fn resolve(&self, reference: &str) -> Result<Snapshot> {
        if let Ok(id) = reference.parse()
            && let Some(snapshot) = self.find_snapshot(id).await?
        {
            // The record of a deleted checkpoint stays until it is collected.
            return match &snapshot.checkpoint {
                Some(it) if !self.has_checkpoint(id, it).await? => Err(Error::UnknownName(reference.into())),
                _ => Ok(snapshot),
            };
        }
        for name in reference.parse::<Name>()?.candidates() {
            if let Some(named) = self.name(&name).await? {
                return self.snapshot(named.snapshot).await;
            }
        }
        Err(Error::UnknownName(reference.into()))
    }

    pub async fn snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        self.find_snapshot(id).await?.ok_or(Error::UnknownSnapshot(id))
    }

    /// Its layers must be durable already.
    pub async fn put_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        self.store.put(&keys::snapshot(snapshot.id), SNAPSHOT.seal_json(snapshot)).await
    }

    /// The layer that an earlier import made. `key` must cover everything that decides the layer's bytes.
    pub async fn conversion(&self, key: &str) -> Result<Option<LayerId>> {
        Ok(self.pointer(&keys::conversion(key), key).await?.map(|pointer| pointer.target))
    }

    pub async fn put_conversion(&self, key: &str, layer: LayerId) -> Result<()> {
        self.set_pointer(&keys::conversion(key), key, layer).await
    }

    /// The blank snapshot for the kind of machine that `key` describes.
    pub async fn blank(&self, key: &str) -> Result<Option<Snapshot>> {
        match self.pointer(&keys::blank(key), key).await? {
            Some(pointer) => self.find_snapshot(pointer.target).await,
            None => Ok(None),
        }
    }

    /// Makes a snapshot the blank for `key`, unless another node was quicker. Returns the one that counts,
    /// since only that one is kept from collection.
    pub async fn offer_blank(&self, key: &str, snapshot: SnapshotId) -> Result<SnapshotId> {
        let object = keys::blank(key);
        loop {
            let found = self.store.get_versioned(&object, |bytes| Pointer::decode(key, bytes)).await?;
            if let Some(Versioned { value: Ok(Pointer { target, .. }), .. }) = found
                && self.store.has(&keys::snapshot(target)).await?
            {
                return Ok(target);
            }
            let (version, pointer) = (found.map(|it| it.version), Pointer::new(key, snapshot));
            if self.store.swap(&object, version.as_ref(), pointer.encode()).await? {
                return Ok(snapshot);
            }
        }
    }

    async fn find_snapshot(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        let decode = |bytes: bytes::Bytes| match SNAPSHOT.open_json::<Snapshot>(&bytes)? {
            snapshot if snapshot.id == id => Ok(snapshot),
            _ => Err(FormatError::damaged("the record of another snapshot")),
        };
        self.store.get(&keys::snapshot(id), decode).await
    }

    /// The objects that keep snapshots alive by themselves. Names come first.
    pub(crate) fn root_objects(&self) -> impl Stream<Item = Result<Listed>> + Unpin + use<> {
        let ours = |kind, is_ours: fn(&str) -> bool| {
            self.store.list(kind).try_filter(move |it| future::ready(is_ours(&it.key)))
        };
        ours(keys::NAMES, |key| keys::parse_name(key).is_some())
            .chain(ours(keys::CHECKPOINTS, |key| keys::parse_checkpoint(key).is_some()))
            .chain(ours(keys::SANDBOXES, |key| keys::parse_deed(key).is_some()))
            .chain(ours(keys::BLANKS, |key| keys::is_spread(keys::BLANKS, key)))
            .chain(ours(keys::STEPS, |key| keys::is_spread(keys::STEPS, key)))
    }

    /// The snapshot that one of them keeps, unless it has gone since it was listed.
    pub(crate) async fn root_target(&self, key: &str) -> Result<Option<SnapshotId>> {
        match keys::parse_deed(key) {
            Some(sandbox) => Ok(self.deed(sandbox).await?.map(|(deed, _)| deed.snapshot)),
            None => Ok(self.target_at::<Option<SnapshotId>>(key).await?.flatten()),
        }
    }
}
