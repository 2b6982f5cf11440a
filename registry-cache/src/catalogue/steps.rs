//! Cached build steps: `steps/xx/HASH` points to the snapshot that a step left, and keeps it alive until a
//! collector finds that no build has used it for some time.

use super::pointer::Pointer;
use super::{Catalogue, Name, Snapshot};
use crate::store::{Versioned, keys};
use crate::{Result, SnapshotId};

impl Catalogue {
    /// What an earlier build made, which is then noted as used. `key` must cover all that decides the result.
    pub async fn use_step(&self, key: &str) -> Result<Option<Snapshot>> {
        let object = keys::step(key);
        loop {
            let found = self.store.get_versioned(&object, |bytes| Pointer::decode(key, bytes)).await?;
            let (target, version) = match found {
                Some(Versioned { value: Ok(Pointer { target, .. }), version }) => (target, version),
                Some(Versioned { value: Err(error), .. }) if !error.is_damage() => return Err(error),
                _ => return Ok(None),
            };
            // Conditional, or this could bring back a root that a collector has just removed.
            let is_renewed =
                self.store.swap(&object, Some(&version), Pointer::new(key, target).encode()).await?;
            if is_renewed || self.root_target(&object).await? == Some(target) {
                return self.find_snapshot(target).await.or_else(super::checkpoints::unless_damaged);
            }
        }
    }

    /// A member must be holding the snapshot, which must be durable.
    pub async fn put_step(&self, key: &str, snapshot: SnapshotId) -> Result<()> {
        self.set_pointer(&keys::step(key), key, snapshot).await
    }

    /// As [`Self::name_again`], for a snapshot that a step keeps.
    pub async fn name_step(&self, key: &str, snapshot: SnapshotId, name: &Name) -> Result<bool> {
        self.name_from_root(&keys::step(key), snapshot, name).await
    }
}
