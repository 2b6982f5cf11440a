//! Snapshots and what points to them: names, blanks and kept conversions.
//!
//! Each is one small object, found by its key alone, so no lookup lists the store or slows as it grows.

mod name;
mod snapshot;

use futures::{Stream, TryStreamExt, future};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use name::{Name, NameError};
pub use snapshot::{Blob, Disk, Memory, RunConfig, Snapshot};

use crate::format::{Format, FormatError};
use crate::store::keys;
use crate::{Error, LayerId, Result, SnapshotId, Store};
use snapshot::SNAPSHOT;

const POINTER: Format = Format { name: "pointer", magic: *b"AENVPNTR", version: 1 };
const CONCURRENT_READS: usize = 32;

/// Holds its own key, so that the right bytes under the wrong key are noticed.
#[derive(Debug, Serialize, Deserialize)]
struct Pointer<T> {
    key: String,
    target: T,
    set_at: Timestamp,
}

/// A name and what it points to.
#[derive(Clone, Debug, Serialize)]
pub struct Named {
    pub name: Name,
    pub snapshot: SnapshotId,
    pub set_at: Timestamp,
}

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

    pub async fn name(&self, name: &Name) -> Result<Option<Named>> {
        let pointer = self.pointer(&keys::name(name), &name.to_string()).await?;
        Ok(pointer.map(|pointer| Named {
            name: name.clone(),
            snapshot: pointer.target,
            set_at: pointer.set_at,
        }))
    }

    /// Points a name at a stored snapshot, in one step.
    pub async fn set_name(&self, name: &Name, snapshot: SnapshotId) -> Result<()> {
        self.set_pointer(&keys::name(name), &name.to_string(), snapshot).await
    }

    /// The names that start with `prefix`, as they are read, in no promised order.
    pub fn names<'a>(&'a self, prefix: &'a str) -> impl Stream<Item = Result<Named>> + 'a {
        let matching =
            move |key: String| keys::parse_name(&key).filter(|name| name.to_string().starts_with(prefix));
        self.store
            .list(&keys::name_folder(prefix))
            .try_filter_map(move |key| future::ok(matching(key)))
            .map_ok(move |name| async move { self.name(&name).await })
            .try_buffered(CONCURRENT_READS)
            .try_filter_map(future::ok)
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

    async fn pointer<T: DeserializeOwned>(&self, object: &str, key: &str) -> Result<Option<Pointer<T>>> {
        let decode = |bytes: bytes::Bytes| match POINTER.open_json::<Pointer<T>>(&bytes)? {
            pointer if pointer.key == key => Ok(pointer),
            _ => Err(FormatError::damaged("the record of another name")),
        };
        self.store.get(object, decode).await
    }

    async fn set_pointer(&self, object: &str, key: &str, target: impl Serialize) -> Result<()> {
        let pointer = Pointer { key: key.into(), target, set_at: Timestamp::now() };
        self.store.put(object, POINTER.seal_json(&pointer)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointers_bytes_are_pinned() {
        let pointer =
            Pointer { key: "a:b".into(), target: SnapshotId([1; 16]), set_at: Timestamp::UNIX_EPOCH };
        let bytes = POINTER.seal_json(&pointer);
        let body =
            r#"{"key":"a:b","target":"01010101010101010101010101010101","set_at":"1970-01-01T00:00:00Z"}"#;
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVPNTR\x01\0\0\0", body.as_bytes()].concat());
    }
}
