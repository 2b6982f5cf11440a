//! The cache in terms of names and snapshots: pinning, evicting, and who uses it.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::try_join_all;

use super::pins::Reservation;
use super::{Cache, ControlError, Key, Pin, records};
use crate::fetch::{Fill, Pace, Wanted};
use crate::{BLOCK, Error, LayerId, Name, Registry, Snapshot, SnapshotId, Stack};

/// A snapshot, under the full name or the ID that led to it.
#[derive(Clone, Debug)]
pub struct Target {
    pub name: String,
    pub snapshot: Snapshot,
}

impl Target {
    /// The layers of each disk, of the memory and of the VMM's state.
    pub(crate) fn stacks(&self) -> Vec<Vec<LayerId>> {
        let memory = self.snapshot.memory.iter().flat_map(|it| [it.layers.clone(), vec![it.state.layer]]);
        self.snapshot.disks.iter().map(|disk| disk.layers.clone()).chain(memory).collect()
    }
}

impl Registry {
    /// Like [`crate::Catalogue::resolve`], but it also says which name was meant.
    pub async fn find_target(&self, reference: &str) -> Result<Target, Error> {
        let catalogue = self.catalogue();
        if let Ok(id) = reference.parse::<SnapshotId>() {
            match catalogue.snapshot(id).await {
                Err(Error::UnknownSnapshot(_)) => {}
                found => return Ok(Target { name: id.to_string(), snapshot: found? }),
            }
        }
        for name in reference.parse::<Name>()?.candidates() {
            if let Some(named) = catalogue.name(&name).await? {
                let snapshot = catalogue.snapshot(named.snapshot).await?;
                return Ok(Target { name: name.to_string(), snapshot });
            }
        }
        Err(Error::UnknownName(reference.into()))
    }

    /// Brings the whole of a snapshot into the cache and keeps it there. If it fails, nothing is pinned.
    pub async fn pin(&self, target: &Target, pace: &Pace) -> Result<Pin, ControlError> {
        let stacks = self.open_target(target).await?;
        self.note_user(target.snapshot.id, Some(target.name.clone()), stacks.clone()).await;
        let layers: Vec<_> = stacks.iter().flat_map(|stack| stack.layers()).cloned().collect();
        let mut records = Vec::new();
        for key in record_keys(&stacks) {
            records.push((self.fetch_record(&key).await?, key));
        }
        let (reservation, entries, absent) = self
            .with_cache(move |cache| {
                let chunks = visible_chunks(&stacks);
                let mut entries = Vec::new();
                for (bytes, key) in &records {
                    if cache.peek_record(key).is_none() {
                        cache.put_record(key, bytes);
                    }
                    entries.extend(cache.record_entries(key));
                }
                let record_parts = entries.len();
                entries.extend(chunks.iter().map(|it| (it.chunk.hash.0, it.chunk.size / BLOCK as u32)));
                let reservation = Reservation::new(cache.clone(), &entries)?;
                for (key, _) in &entries[..record_parts] {
                    cache.secure(key);
                }
                // Those that were evicted meanwhile.
                for (bytes, key) in records.iter().filter(|(_, key)| cache.peek_record(key).is_none()) {
                    cache.put_record(key, bytes);
                }
                let absent: Vec<_> =
                    chunks.into_iter().filter(|it| !cache.secure(&it.chunk.hash.0)).collect();
                Ok((reservation, entries, absent))
            })
            .await?;
        self.shared.fetcher.peers.expect(&layers, &absent);
        let filled = self.shared.fetcher.fill(absent, Fill::warming(pace)).await;
        let Target { name, snapshot } = target.clone();
        self.with_cache(move |cache| {
            filled?;
            if !entries.iter().all(|(key, _)| cache.is_secured(key) || cache.secure(key)) {
                return Err(ControlError::NotKept);
            }
            Ok(reservation.finish(&name, snapshot.id)?)
        })
        .await
    }

    /// Takes a name or a snapshot's ID, and asks nothing of the store. What was pinned stays until evicted.
    pub async fn unpin(&self, reference: &str) -> Result<(), ControlError> {
        let names = reference.parse::<Name>().map_err(Error::from)?.candidates();
        let reference = reference.to_owned();
        self.with_cache(move |cache| {
            cache.with_log(|log| {
                let mut pins = log.pins.list();
                let name =
                    names.iter().map(Name::to_string).find(|name| pins.iter().any(|it| it.name == *name));
                pins.retain(|pin| Some(&pin.name) == name.as_ref() || pin.snapshot.to_string() == reference);
                if pins.is_empty() {
                    return Err(ControlError::NotPinned(reference));
                }
                Ok(pins.iter().try_for_each(|pin| cache.remove_pin(log, &pin.name))?)
            })
        })
        .await
    }

    /// Drops a snapshot's chunks and records, also those that others share, unless a pin covers them.
    pub async fn evict(&self, target: &Target) -> Result<(), ControlError> {
        let (stacks, id) = (self.open_target(target).await?, target.snapshot.id);
        self.shared.fetcher.forget();
        self.with_cache(move |cache| {
            if let Some(pin) = cache.pins()?.into_iter().find(|pin| pin.snapshot == id) {
                return Err(ControlError::Pinned(pin.name));
            }
            let layers = || stacks.iter().flat_map(|stack| stack.layers());
            let chunks = layers().flat_map(|layer| (0..layer.chunk_count()).map(|n| layer.chunk(n).hash.0));
            let startups = layers().map(|layer| crate::prefetch::record_key(layer.id()));
            let records = record_keys(&stacks).into_iter().chain(startups);
            let records = records.flat_map(|key| cache.record_entries(&key)).map(|(key, _)| key);
            Ok(cache.evict(&records.chain(chunks).collect::<Vec<Key>>())?)
        })
        .await
    }

    /// Drops all that is not pinned.
    pub async fn evict_all(&self) -> Result<(), ControlError> {
        self.shared.fetcher.forget();
        self.with_cache(|cache| cache.clear()).await
    }

    /// Lets a snapshot appear in [`Cache::largest_users`].
    pub async fn note_user(&self, snapshot: SnapshotId, name: Option<String>, stacks: Vec<Arc<Stack>>) {
        let chunks = move || visible_chunks(&stacks).iter().map(|wanted| wanted.chunk).collect();
        // Only a line of the status depends on it.
        let _ = self.with_cache(move |cache| Ok(cache.note_user(snapshot, name.as_deref(), chunks)?)).await;
    }

    /// Runs something that blocks on the cache, on a thread meant for that.
    pub async fn with_cache<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Cache>) -> Result<T, ControlError> + Send + 'static,
    ) -> Result<T, ControlError> {
        let cache = self.shared.cache.clone().ok_or(ControlError::NoCache)?;
        tokio::task::spawn_blocking(move || work(&cache)).await.map_err(Error::from)?
    }

    async fn open_target(&self, target: &Target) -> Result<Vec<Arc<Stack>>, Error> {
        try_join_all(target.stacks().iter().map(|layers| self.open_stack(layers))).await
    }
}

fn record_keys(stacks: &[Arc<Stack>]) -> HashSet<String> {
    stacks.iter().flat_map(|stack| stack.layers()).flat_map(|layer| records::keys_of(layer)).collect()
}

fn visible_chunks(stacks: &[Arc<Stack>]) -> Vec<Wanted> {
    let mut seen = HashSet::new();
    let chunks = stacks.iter().flat_map(|stack| stack.chunks(0..u64::MAX));
    chunks.filter(|wanted| seen.insert(wanted.chunk.hash)).collect()
}
