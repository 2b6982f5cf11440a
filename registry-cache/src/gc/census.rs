//! What a store held when a collection began, and which of it has been found to be needed.
//!
//! Each snapshot, layer and pack takes a few dozen bytes here, and a chunk takes none: how much of a pack is
//! alive is judged by whether references cover 64 evenly spaced points of it.

use std::collections::HashSet;
use std::time::UNIX_EPOCH;

use futures::TryStreamExt;

use super::Object;
use super::table::Table;
use crate::pack::Location;
use crate::store::{Listed, keys};
use crate::{LayerId, PackId, Result, SnapshotId, Store};

const POINTS: u64 = 64;
/// A pack is rewritten once this share of it is dead, which bounds the store at 1.09 of what is needed.
const DEAD_PERCENT: u64 = 8;
/// Less is not worth the requests.
const LEAST_DEAD_BYTES: u64 = 4096;

pub struct Census {
    pub snapshots: Table<SnapshotId, SnapshotEntry>,
    pub layers: Table<LayerId, LayerEntry>,
    pub packs: Table<PackId, PackEntry>,
    /// What has been marked, but was written too late to be listed.
    pub latecomers: HashSet<Object>,
}

pub struct SnapshotEntry {
    pub size: u32,
    pub live: bool,
}

pub struct LayerEntry {
    /// Of all its objects.
    pub size: u64,
    /// Its locator's, or 0.
    pub fingerprint: u64,
    pub is_stock: bool,
    pub live: bool,
}

pub struct PackEntry {
    pub size: u32,
    /// In seconds, to keep what was written together in that order.
    pub written: u32,
    /// One bit for each point that is not dead.
    covered: u64,
    pub live: bool,
    /// A member wants the pack itself, so it must stay as it is.
    pub held: bool,
}

impl PackEntry {
    /// Counts bytes as not dead.
    pub fn cover(&mut self, range: std::ops::Range<u64>) {
        let size = u64::from(self.size).max(1);
        let points_before = |at: u64| ((2 * POINTS * at + size - 1) / (2 * size)).min(POINTS);
        self.covered |= ((1u128 << points_before(range.end)) - (1u128 << points_before(range.start))) as u64;
    }

    /// An estimate.
    pub fn dead_bytes(&self) -> u64 {
        u64::from(self.size) * u64::from(self.covered.count_zeros()) / POINTS
    }

    pub fn is_sparse(&self) -> bool {
        self.live && !self.held && is_worth_rewriting(self.size.into(), self.dead_bytes())
    }
}

pub fn is_worth_rewriting(size: u64, dead_bytes: u64) -> bool {
    dead_bytes >= LEAST_DEAD_BYTES && dead_bytes * 100 >= size * DEAD_PERCENT
}

impl Census {
    pub async fn take(store: &Store) -> Result<Self> {
        let small = |size: u64| u32::try_from(size).unwrap_or(u32::MAX);
        let snapshots = store.list_ids(keys::SNAPSHOTS);
        let snapshots =
            snapshots.map_ok(|(id, it)| (id, SnapshotEntry { size: small(it.size), live: false }));
        let packs = store.list_ids(keys::PACKS).map_ok(|(id, Listed { size, modified, .. })| {
            let written = small(modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
            (id, PackEntry { size: small(size), written, covered: 0, live: false, held: false })
        });
        let layers = async {
            let mut entries = Vec::new();
            for kind in [keys::LAYERS, keys::LOCATORS, keys::ORIGINS, keys::BLOBS] {
                let mut listed = store.list_ids(kind);
                while let Some((id, Listed { size, fingerprint, .. })) = listed.try_next().await? {
                    let fingerprint = if kind == keys::LOCATORS { fingerprint } else { 0 };
                    let is_stock = kind == keys::ORIGINS || kind == keys::BLOBS;
                    entries.push((id, LayerEntry { size, fingerprint, is_stock, live: false }));
                }
            }
            Ok(Table::new(entries, |layer, part| {
                layer.size += part.size;
                layer.fingerprint |= part.fingerprint;
                layer.is_stock |= part.is_stock;
            }))
        };
        let (snapshots, layers, packs) =
            futures::try_join!(snapshots.try_collect(), layers, packs.try_collect())?;
        let (snapshots, packs) = (Table::new(snapshots, |_, _| {}), Table::new(packs, |_, _| {}));
        Ok(Self { snapshots, layers, packs, latecomers: HashSet::new() })
    }

    /// Says whether a snapshot or a layer is needed, and returns whether that changed anything.
    pub fn set_live(&mut self, object: Object, live: bool) -> bool {
        let flag = match object {
            Object::Snapshot(id) => self.snapshots.get_mut(id).map(|it| &mut it.live),
            Object::Layer(id) => self.layers.get_mut(id).map(|it| &mut it.live),
            Object::Pack(id) => self.packs.get_mut(id).map(|it| &mut it.live),
        };
        match flag {
            Some(flag) => std::mem::replace(flag, live) != live,
            None if live => self.latecomers.insert(object),
            None => self.latecomers.remove(&object),
        }
    }

    /// `None` if it was not listed.
    pub fn is_live(&self, object: Object) -> Option<bool> {
        match object {
            Object::Snapshot(id) => self.snapshots.get(id).map(|it| it.live),
            Object::Layer(id) => self.layers.get(id).map(|it| it.live),
            Object::Pack(id) => self.packs.get(id).map(|it| it.live),
        }
    }

    pub fn refer(&mut self, locations: &[Location]) {
        for run in locations.chunk_by(|a, b| a.pack == b.pack) {
            if let Some(pack) = self.packs.get_mut(run[0].pack) {
                pack.live = true;
                run.iter().for_each(|location| pack.cover(location.range()));
            }
        }
    }

    /// All that nothing needs, with its size, in the order in which it may be deleted.
    pub fn garbage(&self) -> impl Iterator<Item = (Object, u64)> {
        let snapshots = self.snapshots.iter().map(|(id, it)| (Object::Snapshot(id), it.size.into(), it.live));
        let layers = self.layers.iter().map(|(id, it)| (Object::Layer(id), it.size, it.live));
        let packs = self.packs.iter().map(|(id, it)| (Object::Pack(id), it.size.into(), it.live));
        snapshots
            .chain(layers)
            .chain(packs)
            .filter(|(.., live)| !live)
            .map(|(object, size, _)| (object, size))
    }

    pub fn sparse_packs(&self) -> impl Iterator<Item = (PackId, &PackEntry)> {
        self.packs.iter().filter(|(_, pack)| pack.is_sparse())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_bytes_follow_what_is_covered_however_often_and_in_whatever_pieces() {
        let mut pack = PackEntry { size: 640_000, written: 0, covered: 0, live: true, held: false };
        for start in (0..480_000).step_by(1000).chain((0..100_000).step_by(500)) {
            pack.cover(start..start + 1000);
        }
        assert_eq!((pack.dead_bytes(), pack.is_sparse()), (160_000, true));
        pack.cover(480_000..u32::MAX.into());
        assert_eq!((pack.dead_bytes(), pack.is_sparse()), (0, false));
    }
}
