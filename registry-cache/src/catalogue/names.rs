//! Names: reading, listing, setting and deleting them.
//!
//! A name whose target is `null` is *reserved*, and reads as absent. It gives an import a version to write
//! against, which whoever fences that import can outdate; a write that needs only absence cannot be stopped.

use futures::{Stream, TryStreamExt, future};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::pointer::Pointer;
use super::{Catalogue, Name};
use crate::store::{Version, Versioned, keys};
use crate::{Result, SnapshotId};

const CONCURRENT_READS: usize = 32;

type NamePointer = Pointer<Option<SnapshotId>>;

/// A name and what it points to.
#[derive(Clone, Debug, Serialize)]
pub struct Named {
    pub name: Name,
    pub snapshot: SnapshotId,
    pub set_at: Timestamp,
}

impl Catalogue {
    pub async fn name(&self, name: &Name) -> Result<Option<Named>> {
        let pointer: Option<NamePointer> = self.pointer(&keys::name(name), &name.to_string()).await?;
        Ok(pointer.and_then(|it| Some(Named { name: name.clone(), snapshot: it.target?, set_at: it.set_at })))
    }

    /// Points a name at a stored snapshot, in one step. A member must be holding that snapshot.
    pub async fn set_name(&self, name: &Name, snapshot: SnapshotId) -> Result<()> {
        self.set_pointer(&keys::name(name), &name.to_string(), snapshot).await
    }

    /// Exactly this name, with no regard to what it points at.
    pub async fn unset_name(&self, name: &Name) -> Result<()> {
        self.store.delete(&keys::name(name)).await
    }

    /// The names that start with `prefix`, as they are read, in the order of their keys.
    pub fn names<'a>(&'a self, prefix: &'a str) -> impl Stream<Item = Result<Named>> + 'a {
        self.names_after(prefix, None)
    }

    /// The same, from where an earlier listing ended. It costs what it returns, however many others there are.
    pub fn names_after<'a>(
        &'a self,
        prefix: &'a str,
        after: Option<&Name>,
    ) -> impl Stream<Item = Result<Named>> + use<'a> {
        let start = keys::name_prefix(prefix);
        let folder = start.rsplit_once('/').map_or(keys::NAMES, |(folder, _)| folder);
        let after = after.map(keys::name).into_iter().chain([start.clone()]).max();
        self.store
            .list_after(folder, after.as_deref())
            .try_take_while(move |it| future::ok(it.key.starts_with(&start) || it.key < start))
            .try_filter_map(move |it| {
                future::ok(keys::parse_name(&it.key).filter(|name| name.to_string().starts_with(prefix)))
            })
            .map_ok(move |name| async move { self.name(&name).await })
            .try_buffered(CONCURRENT_READS)
            .try_filter_map(future::ok)
    }

    /// The version against which to set a name; `None` if it points at `snapshot` already.
    pub(crate) async fn reserve_name(&self, name: &Name, snapshot: SnapshotId) -> Result<Option<Version>> {
        loop {
            match self.versioned_name(name).await? {
                Some(Versioned { value: Ok(found), .. }) if found.target == Some(snapshot) => {
                    return Ok(None);
                }
                Some(Versioned { value: Err(error), .. }) if !error.is_damage() => return Err(error),
                Some(found) => return Ok(Some(found.version)),
                None => {
                    let reserved = NamePointer::new(&name.to_string(), None);
                    self.store.swap(&keys::name(name), None, reserved.encode()).await?;
                }
            }
        }
    }

    /// Returns false, and writes nothing, if the name has changed since it was reserved.
    pub(crate) async fn set_reserved_name(
        &self,
        name: &Name,
        at: &Version,
        snapshot: SnapshotId,
    ) -> Result<bool> {
        let pointer = Pointer::new(&name.to_string(), snapshot);
        self.store.swap(&keys::name(name), Some(at), pointer.encode()).await
    }

    /// Gives a name a new version and the same meaning.
    pub(crate) async fn outdate_name(&self, name: &Name) -> Result<()> {
        if let Some(Versioned { value: Ok(mut pointer), version }) = self.versioned_name(name).await? {
            pointer.set_at += SignedDuration::from_nanos(1);
            // If this conflicts, the name has changed, which does as well.
            self.store.swap(&keys::name(name), Some(&version), pointer.encode()).await?;
        }
        Ok(())
    }

    async fn versioned_name(&self, name: &Name) -> Result<Option<Versioned<NamePointer>>> {
        self.store.get_versioned(&keys::name(name), |bytes| Pointer::decode(&name.to_string(), bytes)).await
    }
}
