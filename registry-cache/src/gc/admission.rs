//! The ways in which a [`Registry`] comes to rely on something, each made safe against a collection.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::member::Member;
use super::{CONCURRENT_REQUESTS, Hold, Membership, Object};
use crate::pack::Location;
use crate::store::keys;
use crate::{Error, Layer, Name, Registry, Result, Snapshot, SnapshotId, describe};

impl Registry {
    /// Registers this process in the store, and answers the collectors from now on. Until then, whatever it
    /// reads or writes may be collected. Only the first call counts. It does not wait for the store.
    pub fn enrol(&self, who: Membership) {
        self.enrol_shedding(who, || {});
    }

    /// The same. Before each answer, `shed` lets go of what the caller keeps open only in case it is wanted again.
    pub fn enrol_shedding(&self, who: Membership, shed: impl Fn() + Send + Sync + 'static) {
        let shared = Arc::downgrade(&self.shared);
        let shed = Box::new(move || {
            shed();
            shared.upgrade().inspect(|shared| shared.close_unused());
        });
        let member = Arc::new(Member::new(who, self.store().clone(), self.shared.holds.clone(), shed));
        let attending = Arc::downgrade(&member);
        if self.shared.member.set(member).is_err() {
            return;
        }
        self.shared.runtime.spawn(async move {
            let mut failing = false;
            while let Some(member) = attending.upgrade() {
                let outcome = member.attend().await;
                if let (Err(error), false) = (&outcome, failing) {
                    tracing::info!(
                        error = describe(error),
                        "garbage collection has to wait for this process"
                    );
                }
                failing = outcome.is_err();
                let Some(wait) = outcome.unwrap_or(Some(member.pace().busy_poll)) else { return };
                drop(member);
                tokio::time::sleep(wait).await;
            }
        });
    }

    /// Waits until the registration is in the store.
    pub async fn join(&self) -> Result<()> {
        self.rescue(&[]).await.map(drop)
    }

    /// Takes this process's registration back. It can then use nothing more.
    pub async fn leave(&self) -> Result<()> {
        match self.shared.member.get() {
            Some(member) => member.leave().await,
            None => Ok(()),
        }
    }

    /// Waits until this process learns that it has been fenced.
    pub async fn fenced(&self) {
        match self.shared.member.get() {
            Some(member) => member.fenced().await,
            None => std::future::pending().await,
        }
    }

    /// Holds a snapshot that this process is about to make, or that it held before it restarted.
    pub fn hold_own(&self, snapshot: SnapshotId) -> Hold {
        self.shared.holds.hold(Object::Snapshot(snapshot))
    }

    /// Reads a stored snapshot. Its layers can be opened for as long as the hold lasts, and then hold themselves.
    pub async fn open_snapshot(&self, id: SnapshotId) -> Result<(Snapshot, Hold)> {
        let hold = self.admit(Object::Snapshot(id)).await?.ok_or(Error::UnknownSnapshot(id))?;
        let generation = hold.generation();
        if let Some((snapshot, _)) = self.shared.snapshots.lock().get(&id).filter(|it| it.1 == generation) {
            return Ok((snapshot.clone(), hold));
        }
        let snapshot = self.catalogue().snapshot(id).await?;
        self.shared.snapshots.lock().put(id, (snapshot.clone(), generation));
        Ok((snapshot, hold))
    }

    /// Stores a snapshot that is held, as its layers are. When this succeeds, it is durable.
    pub async fn put_own(&self, snapshot: &Snapshot) -> Result<()> {
        let generation = self.shared.holds.generation();
        self.catalogue().put_snapshot(snapshot).await?;
        self.confirm_membership().await?;
        self.shared.snapshots.lock().put(snapshot.id, (snapshot.clone(), generation));
        Ok(())
    }

    /// The layer that an earlier import made for `key`, if it is still whole.
    pub async fn kept_conversion(&self, key: &str) -> Result<Option<Arc<Layer>>> {
        match self.adopt_conversion(key).await {
            // A kept conversion is a hint, and does not keep its layer alive.
            Err(error) if error.is_damage() => Ok(None),
            adopted => adopted,
        }
    }

    /// Stores an image whose layers are open, and points a name at it. Returns it with the ID that it got.
    pub async fn publish(&self, name: &Name, mut image: Snapshot) -> Result<Snapshot> {
        let _hold = loop {
            match self.admit(Object::Snapshot(image.id)).await? {
                Some(hold) => break hold,
                None => image.id = image.id.successor(),
            }
        };
        let catalogue = self.catalogue();
        catalogue.put_snapshot(&image).await?;
        // The version is taken before the announcement, so whoever fences this process can outdate it.
        while let Some(version) = catalogue.reserve_name(name, image.id).await? {
            let _announced = match self.shared.member.get() {
                Some(member) => Some(member.announce(name).await?),
                None => None,
            };
            if catalogue.set_reserved_name(name, &version, image.id).await? {
                break;
            }
        }
        Ok(image)
    }

    /// Holds something that nothing which is held refers to. `None` if its ID must not be used.
    pub(crate) async fn admit(&self, object: Object) -> Result<Option<Hold>> {
        let hold = self.shared.holds.hold(object);
        Ok(self.rescue(&[object]).await?.then_some(hold))
    }

    /// Whether the packs of a locator that another wrote are there, and will stay while its layer is held.
    /// A writer that was fenced can leave a locator whose packs are gone.
    pub(crate) async fn has_packs(&self, locations: impl Iterator<Item = Location>) -> Result<bool> {
        let packs: BTreeSet<_> = locations.map(|location| location.pack).collect();
        let objects: Vec<_> = packs.iter().map(|&pack| Object::Pack(pack)).collect();
        let _holds: Vec<_> = objects.iter().map(|&pack| self.shared.holds.hold(pack)).collect();
        let exists = |pack| async move { self.store().has(&keys::pack(pack)).await };
        let all_exist = stream::iter(packs).map(exists).buffer_unordered(CONCURRENT_REQUESTS);
        Ok(self.rescue(&objects).await? && all_exist.try_all(std::future::ready).await?)
    }

    /// Fails if this process has been fenced, or if the store is away and looks empty.
    pub async fn confirm_membership(&self) -> Result<()> {
        match self.shared.member.get() {
            Some(member) => member.confirm().await,
            None => Ok(()),
        }
    }

    async fn adopt_conversion(&self, key: &str) -> Result<Option<Arc<Layer>>> {
        let Some(id) = self.catalogue().conversion(key).await? else { return Ok(None) };
        let Some(_hold) = self.admit(Object::Layer(id)).await? else { return Ok(None) };
        let layer = self.open_layer(id).await?;
        let generation = self.shared.holds.generation();
        // The second time is for a locator that a collector replaced just after it was read.
        for _ in 0..2 {
            if layer.is_whole_in(generation) {
                return Ok(Some(layer));
            }
            layer.reload_locator(self.store(), self.cache()).await?;
            let locations = layer.sightings().into_iter().map(|(_, sighting)| sighting.location);
            if self.has_packs(locations).await? && self.store().has(&keys::layer(id)).await? {
                layer.set_whole_in(generation);
            }
        }
        Ok(layer.is_whole_in(generation).then_some(layer))
    }

    async fn rescue(&self, objects: &[Object]) -> Result<bool> {
        match self.shared.member.get() {
            Some(member) => member.rescue(objects).await,
            None => Ok(true),
        }
    }
}
