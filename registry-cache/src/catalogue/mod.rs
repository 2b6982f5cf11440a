//! Snapshots and what points to them: names, blanks and kept conversions.
//!
//! Each is one small object, found by its key alone, so no lookup lists the store or slows as it grows.

mod name;
mod names;
mod pointer;
mod snapshot;

use futures::{Stream, StreamExt, TryStreamExt, future};

pub use name::{Name, NameError};
pub use names::Named;
pub use snapshot::{Blob, Disk, Memory, RunConfig, Snapshot};

use crate::format::FormatError;
use crate::store::{Listed, keys};
use crate::{Error, LayerId, Result, SnapshotId, Store};
use snapshot::SNAPSHOT;

#[derive(Clone, Debug)]
pub struct Catalogue {
    store: Store,
}

impl Catalogue {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    /// Finds what a user means: a snapshot's ID, else a name, which with no tag is `default`, else `latest`.
    pub async fn resolve(&self, reference: &str) -> Result<Snapshot> {
        if let Ok(id) = reference.parse()
            && let Some(snapshot) = self.find_snapshot(id).await?
        {
            return Ok(snapshot);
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

    /// Removes the record alone: other snapshots may share its layers.
    pub async fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        self.store.delete(&keys::snapshot(id)).await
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

    pub async fn set_blank(&self, key: &str, snapshot: SnapshotId) -> Result<()> {
        self.set_pointer(&keys::blank(key), key, snapshot).await
    }

    async fn find_snapshot(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        let decode = |bytes: bytes::Bytes| match SNAPSHOT.open_json::<Snapshot>(&bytes)? {
            snapshot if snapshot.id == id => Ok(snapshot),
            _ => Err(FormatError::damaged("the record of another snapshot")),
        };
        self.store.get(&keys::snapshot(id), decode).await
    }

    /// The objects that keep snapshots alive by themselves: names and blanks.
    pub(crate) fn root_objects(&self) -> impl Stream<Item = Result<Listed>> + Unpin + use<> {
        let names =
            self.store.list(keys::NAMES).try_filter(|it| future::ready(keys::parse_name(&it.key).is_some()));
        let blanks = self
            .store
            .list(keys::BLANKS)
            .try_filter(|it| future::ready(keys::is_spread(keys::BLANKS, &it.key)));
        names.chain(blanks)
    }

    /// The snapshots that one of them keeps.
    pub(crate) async fn root_targets(&self, key: &str) -> Result<Vec<SnapshotId>> {
        Ok(self.target_at::<Option<SnapshotId>>(key).await?.flatten().into_iter().collect())
    }
}
