//! Marking: following names and members' roots down to packs.
//!
//! Marks only accumulate, so a second marking reads just what has changed since the first.

use std::collections::HashSet;

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use parking_lot::Mutex;

use super::census::Census;
use super::{CONCURRENT_REQUESTS, CollectError, Object};
use crate::layer::stored::{AnyLocator, AnyRecord};
use crate::store::keys;
use crate::{Catalogue, Error, LayerId, PackId, Result, SnapshotId, Store, pack};

pub struct Marker {
    store: Store,
    catalogue: Catalogue,
    pub census: Mutex<Census>,
    /// The keys of roots that a dry run takes for gone.
    pub ignored: HashSet<String>,
    /// The fingerprints of the names that have been followed, ascending.
    followed: Vec<u64>,
}

/// What to make of a record that is not there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Absence {
    /// A name leads to it, so the store is damaged, and what the record needed cannot be known.
    Stops,
    /// Members hold things before they write them.
    IsNormal,
}

impl Marker {
    pub fn new(store: &Store, census: Census) -> Self {
        let catalogue = Catalogue::new(store.clone());
        Self {
            store: store.clone(),
            catalogue,
            census: census.into(),
            ignored: HashSet::new(),
            followed: Vec::new(),
        }
    }

    /// Marks from each name, checkpoint, sandbox, blank and build step that it has not followed in its present form.
    pub async fn mark_named(&mut self) -> Result<(), CollectError> {
        let mut followed = Vec::new();
        let new = self.catalogue.root_objects().map_err(CollectError::from).try_filter(|root| {
            followed.push(root.fingerprint);
            future::ready(
                self.followed.binary_search(&root.fingerprint).is_err() && !self.ignored.contains(&root.key),
            )
        });
        let this = &*self;
        let follow = |key: String| async move {
            let follow = async {
                if let Some(snapshot) = this.catalogue.root_target(&key).await? {
                    this.mark_snapshot(snapshot, Absence::Stops).await?;
                }
                Ok(())
            };
            follow.await.map_err(|error| CollectError::following(keys::describe_root(&key), error))
        };
        new.try_for_each_concurrent(CONCURRENT_REQUESTS, |root| follow(root.key)).await?;
        followed.sort_unstable();
        self.followed = followed;
        Ok(())
    }

    pub async fn mark_held(&self, roots: impl IntoIterator<Item = Object>) -> Result<(), CollectError> {
        self.mark_each(stream::iter(roots).map(Ok)).await
    }

    /// Marks from what was written since the census. It is not condemned, so it must stay whole.
    pub async fn mark_latecomers(&self) -> Result<(), CollectError> {
        let snapshots = self.store.list_ids(keys::SNAPSHOTS).try_filter_map(|(id, _)| {
            future::ok(self.census.lock().snapshots.get(id).is_none().then_some(Object::Snapshot(id)))
        });
        self.mark_each(snapshots).await?;
        let layers = self.store.list_ids(keys::LOCATORS).try_filter_map(|(id, listed)| {
            let mut census = self.census.lock();
            let has_changed = census.layers.get(id).is_none_or(|it| it.fingerprint != listed.fingerprint);
            if has_changed {
                // So that it is read again.
                census.set_live(Object::Layer(id), false);
            }
            future::ok(has_changed.then_some(Object::Layer(id)))
        });
        self.mark_each(layers).await
    }

    /// No locator covers a pack's index, which in a pack of tiny chunks would look like much dead space.
    pub async fn discount_indexes(&self) -> Result<()> {
        let sparse: Vec<_> = self.census.lock().sparse_packs().map(|(id, it)| (id, it.size.into())).collect();
        let discount = |(id, size): (PackId, u64)| async move {
            let start = match self.store.get_once(&keys::pack(id), Some(pack::tail(size))).await {
                Err(Error::Missing { .. }) => 0,
                tail => pack::index_range(size, &tail?).map_or(0, |index| index.start),
            };
            self.census.lock().packs.get_mut(id).into_iter().for_each(|pack| pack.cover(start..size));
            Ok(())
        };
        stream::iter(sparse).map(discount).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await
    }

    async fn mark_each(&self, roots: impl Stream<Item = Result<Object>>) -> Result<(), CollectError> {
        let mark = |root| async move {
            let marked = match root {
                Object::Snapshot(id) => self.mark_snapshot(id, Absence::IsNormal).await,
                Object::Layer(id) => self.mark_layer(id, Absence::IsNormal).await,
                Object::Pack(id) => {
                    let mut census = self.census.lock();
                    census.packs.get_mut(id).into_iter().for_each(|it| (it.live, it.held) = (true, true));
                    Ok(())
                }
            };
            marked.map_err(|error| CollectError::following("a sandbox or an import".into(), error))
        };
        roots.map_err(CollectError::from).try_for_each_concurrent(CONCURRENT_REQUESTS, mark).await
    }

    async fn mark_snapshot(&self, id: SnapshotId, absence: Absence) -> Result<()> {
        if !self.census.lock().set_live(Object::Snapshot(id), true) {
            return Ok(());
        }
        match self.catalogue.snapshot(id).await {
            Err(Error::UnknownSnapshot(_)) if absence == Absence::IsNormal => {
                // It may have been written by the time that something else leads here.
                self.census.lock().set_live(Object::Snapshot(id), false);
            }
            found => {
                for layer in found?.layers() {
                    self.mark_layer(layer, absence).await?;
                }
            }
        }
        Ok(())
    }

    async fn mark_layer(&self, id: LayerId, absence: Absence) -> Result<()> {
        if !self.census.lock().set_live(Object::Layer(id), true) {
            return Ok(());
        }
        match AnyLocator::read(&self.store, id).await? {
            Some(AnyLocator::Chunked(locations)) => self.census.lock().refer(&locations),
            // A stock layer has no packs, and no locator until it has been verified.
            None if absence == Absence::Stops
                && !matches!(AnyRecord::read(&self.store, id).await?, Some(AnyRecord::Stock(..))) =>
            {
                return Err(Error::Missing { key: keys::locator(id) });
            }
            _ => {}
        }
        Ok(())
    }
}
