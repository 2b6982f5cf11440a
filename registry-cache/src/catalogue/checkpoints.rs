//! Checkpoints: the snapshots that users took of their sandboxes, which stay until they are deleted.
//!
//! Each has an *entry*, `checkpoints/SANDBOX/TIME-ID`, which keeps it alive and lists it. Its name, if it has
//! one, is an ordinary name, and a later checkpoint may take that over.

use std::collections::BTreeMap;

use futures::{Stream, TryStreamExt, future};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Catalogue, Name};
use crate::store::keys;
use crate::{Error, Result, SnapshotId};

/// What a snapshot's record says of how a user took it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Lower-case letters and digits.
    pub sandbox: String,
    pub taken_at: Timestamp,
    pub name: Option<Name>,
    pub metadata: BTreeMap<String, String>,
    /// The sandbox's own variables. They are kept apart from the run configuration, which exports carry.
    pub env: BTreeMap<String, String>,
    /// What the store grew by for it, once that is known.
    pub added_bytes: Option<u64>,
    /// Whether its disks hold all that the guest wrote before it was asked for, even though it has memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_flushed: bool,
    /// When it is deleted, unless that has been put off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
}

impl Checkpoint {
    /// Its place in a listing, which is by sandbox and then by time.
    pub fn place(&self, id: SnapshotId) -> String {
        format!("{}/{:017}-{id}", self.sandbox, self.taken_at.as_microsecond())
    }
}

impl Catalogue {
    /// Makes a durable snapshot, which a member is holding, stay. Its name is set apart.
    pub async fn put_checkpoint(&self, id: SnapshotId, checkpoint: &Checkpoint) -> Result<()> {
        let key = keys::checkpoint(&checkpoint.place(id));
        self.set_pointer(&key, &key, id).await?;
        // Second, since a reminder that finds no entry is dropped.
        match checkpoint.expires_at {
            Some(at) => self.put_reminder(id, at).await,
            None => Ok(()),
        }
    }

    pub async fn has_checkpoint(&self, id: SnapshotId, checkpoint: &Checkpoint) -> Result<bool> {
        self.store.has(&keys::checkpoint(&checkpoint.place(id))).await
    }

    /// The places and IDs of all checkpoints, or of one sandbox's, that come after a place.
    pub fn checkpoints(
        &self,
        sandbox: Option<&str>,
        after: Option<&str>,
    ) -> impl Stream<Item = Result<(String, SnapshotId)>> + Unpin + use<> {
        let folder = keys::checkpoint(sandbox.unwrap_or_default());
        let listed = self.store.list_after(&folder, after.map(keys::checkpoint).as_deref());
        listed
            .try_filter_map(|it| future::ok(keys::parse_checkpoint(&it.key).map(|(at, id)| (at.into(), id))))
    }

    /// Removes a checkpoint's entry, and its name unless another has that now.
    pub async fn delete_checkpoint(&self, id: SnapshotId, checkpoint: &Checkpoint) -> Result<()> {
        if let Some(name) = &checkpoint.name
            && self.name(name).await?.is_some_and(|named| named.snapshot == id)
        {
            self.unset_name(name).await?;
        }
        self.store.delete(&keys::checkpoint(&checkpoint.place(id))).await
    }

    /// Deletes a name, or a checkpoint by its name or its ID. Returns the full name or the ID.
    /// What is damaged can be deleted too.
    pub async fn delete(&self, reference: &str) -> Result<String> {
        if let Ok(id) = reference.parse() {
            match self.find_snapshot(id).await.or_else(unless_damaged)?.map(|snapshot| snapshot.checkpoint) {
                Some(Some(checkpoint)) if self.has_checkpoint(id, &checkpoint).await? => {
                    return self.delete_checkpoint(id, &checkpoint).await.map(|()| id.to_string());
                }
                Some(None) => return Err(Error::NoCheckpoint(id)),
                _ => {}
            }
        }
        // This is how `fsck` names what has no name.
        let is_key = keys::parse_checkpoint(reference).is_some()
            || keys::parse_deed(reference).is_some()
            || [keys::BLANKS, keys::STEPS, keys::CONTEXTS, keys::BUILDS]
                .iter()
                .any(|it| keys::is_spread(it, reference));
        if is_key && reference.parse::<Name>().is_ok() && self.store.has(reference).await? {
            return self.store.delete(reference).await.map(|()| reference.into());
        }
        for name in reference.parse::<Name>()?.candidates() {
            let id = match self.name(&name).await {
                Ok(None) => continue,
                found => found.or_else(unless_damaged)?.map(|named| named.snapshot),
            };
            if let Some(id) = id
                && let Some(snapshot) = self.find_snapshot(id).await.or_else(unless_damaged)?
                && let Some(checkpoint) = snapshot.checkpoint
                // A further tag goes alone.
                && checkpoint.name.as_ref() == Some(&name)
            {
                self.store.delete(&keys::checkpoint(&checkpoint.place(id))).await?;
            }
            return self.unset_name(&name).await.map(|()| name.to_string());
        }
        Err(Error::UnknownName(reference.into()))
    }
}

pub(super) fn unless_damaged<T>(error: Error) -> Result<Option<T>> {
    if error.is_damage() { Ok(None) } else { Err(error) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_and_the_fields_are_pinned() {
        let json = concat!(
            r#"{"sandbox":"s1","taken_at":"1970-01-01T00:00:01Z","name":"n:default","metadata":{"a":"b"},"#,
            r#""env":{},"added_bytes":2,"is_flushed":true,"expires_at":"1970-01-02T00:00:00Z"}"#
        );
        let (checkpoint, id) = (serde_json::from_str::<Checkpoint>(json).unwrap(), SnapshotId([1; 16]));
        assert_eq!(serde_json::to_string(&checkpoint).unwrap(), json);
        let key = keys::checkpoint(&checkpoint.place(id));
        assert_eq!(key, format!("checkpoints/s1/00000000001000000-{id}"));
        assert_eq!(keys::parse_checkpoint(&key), Some((&*checkpoint.place(id), id)));
    }
}
