//! What takes a store's space, and what deleting a name would free.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::gc::{Amount, CONCURRENT_REQUESTS, Card, Object};
use crate::layer::stored::AnyLocator;
use crate::pack::Location;
use crate::store::keys;
use crate::{Error, Layer, LayerId, Name, Named, Registry, Result, Snapshot, SnapshotId, Store};

/// Chunks whose other users are looked for in one pass over the locators: about 300 MB.
const CHUNKS_PER_PASS: usize = 4_000_000;
const NAMES_PER_PASS: usize = 500_000;

#[derive(Clone, Debug, Serialize)]
pub struct ImageUsage {
    pub name: Name,
    pub snapshot: SnapshotId,
    /// What a reader gets of its disks and memory, holes and zeros left out.
    pub logical_bytes: u64,
    /// Its chunks and blobs as they are stored, each counted once.
    pub stored_bytes: u64,
    /// Those of them that nothing else needs.
    pub exclusive_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct StoreUsage {
    pub total: Amount,
    /// By the store's top folders.
    pub kinds: BTreeMap<&'static str, Amount>,
}

pub async fn store_usage(store: &Store) -> Result<StoreUsage> {
    let measure = async |kind: &&'static str| {
        let add = async |sum: Amount, it: crate::store::Listed| {
            Ok(Amount { count: sum.count + 1, bytes: sum.bytes + it.size })
        };
        Ok::<_, Error>((*kind, store.list(kind).try_fold(Amount::default(), add).await?))
    };
    let mut usage = StoreUsage::default();
    for (kind, amount) in futures::future::try_join_all(keys::FOLDERS.iter().map(measure)).await? {
        usage.total += amount;
        usage.kinds.insert(kind, amount);
    }
    Ok(usage)
}

/// For each layer that is needed, whether by more than one name, blank or sandbox.
type Shared = HashMap<LayerId, bool>;

/// A name, with its layers that nothing else has.
struct Measured {
    usage: ImageUsage,
    own: Vec<Arc<Layer>>,
}

impl Registry {
    /// Gives `each` the usage of these names, in their order. It reads every name and locator of the store.
    pub async fn usage(
        &self,
        names: impl Stream<Item = Result<Named>>,
        mut each: impl FnMut(ImageUsage),
    ) -> Result<()> {
        let shared = self.shared_layers().await?;
        let mut measured = pin!(names.map_ok(|named| self.measure(named, &shared)).try_buffered(16).fuse());
        while !measured.is_done() {
            let mut pass = Pass::default();
            while pass.claims.len() < CHUNKS_PER_PASS
                && pass.usages.len() < NAMES_PER_PASS
                && let Some(next) = measured.try_next().await?
            {
                pass.add(next);
            }
            pass.finish(self.store(), &shared).await?.into_iter().for_each(&mut each);
        }
        Ok(())
    }

    /// What a reader gets of a snapshot, and what its chunks and blobs take in the store.
    pub async fn sizes(&self, snapshot: &Snapshot) -> Result<(u64, u64)> {
        let disks = snapshot.disks.iter().map(|disk| &disk.layers);
        let mut logical = 0;
        for layers in disks.chain(snapshot.memory.as_ref().map(|memory| &memory.layers)) {
            logical +=
                self.open_stack(layers).await?.data_ranges().iter().map(|it| it.end - it.start).sum::<u64>();
        }
        let (mut blobs, mut chunks) = (0, HashSet::new());
        for id in snapshot.layers().into_iter().collect::<HashSet<_>>() {
            let layer = self.open_layer(id).await?;
            blobs += blob_size(&layer);
            chunks.extend(locations(&layer));
        }
        Ok((logical, blobs + chunks.iter().map(|it| u64::from(it.length)).sum::<u64>()))
    }

    async fn measure(&self, Named { name, snapshot: id, .. }: Named, shared: &Shared) -> Result<Measured> {
        let snapshot = self.catalogue().snapshot(id).await?;
        let (logical_bytes, stored_bytes) = self.sizes(&snapshot).await?;
        let mut own = Vec::new();
        for layer in snapshot.layers().into_iter().collect::<HashSet<_>>() {
            if shared.get(&layer) != Some(&true) {
                own.push(self.open_layer(layer).await?);
            }
        }
        let exclusive_bytes = own.iter().map(|layer| blob_size(layer)).sum();
        Ok(Measured {
            usage: ImageUsage { name, snapshot: id, logical_bytes, stored_bytes, exclusive_bytes },
            own,
        })
    }

    async fn shared_layers(&self) -> Result<Shared> {
        let catalogue = &self.catalogue();
        let open = async |id: Result<Option<SnapshotId>>| {
            let Some(id) = id? else { return Ok(None) };
            catalogue.snapshot(id).await.map(Some)
        };
        let of_root =
            async |key: String| (key.starts_with(keys::NAMES), open(catalogue.root_target(&key).await).await);
        // Cached build steps expire by themselves, so they do not count against what deleting a name frees.
        let roots =
            catalogue.root_objects().try_filter(|it| std::future::ready(!it.key.starts_with(keys::STEPS)));
        let roots = roots.map_ok(|it| of_root(it.key).map(Ok)).try_buffered(CONCURRENT_REQUESTS);
        let held = Card::all(self.store()).await?.into_iter().flat_map(|card| card.roots);
        let held = held.filter_map(|it| if let Object::Snapshot(id) = it { Some(id) } else { None });
        let held = stream::iter(held).then(async |id| Ok((false, open(Ok(Some(id))).await)));

        let (mut shared, mut seen, mut all) = (Shared::new(), HashSet::new(), pin!(roots.chain(held)));
        while let Some((is_name, found)) = all.try_next().await? {
            let found = found.or_else(|error| if error.is_damage() { Ok(None) } else { Err(error) })?;
            // A checkpoint's entry goes with its name, so the two are one user.
            if let Some(snapshot) = found.filter(|snapshot| seen.insert(snapshot.id) || is_name) {
                for id in snapshot.layers().into_iter().collect::<HashSet<_>>() {
                    shared.entry(id).and_modify(|many| *many = true).or_default();
                }
            }
        }
        Ok(shared)
    }
}

/// Some names, whose claims to chunks are held against all other layers.
#[derive(Default)]
struct Pass {
    usages: Vec<ImageUsage>,
    own_layers: HashSet<LayerId>,
    /// The one name that uses a chunk, by its place in `usages`.
    claims: HashMap<Location, Option<u32>>,
}

impl Pass {
    fn add(&mut self, Measured { usage, own }: Measured) {
        let claimant = Some(self.usages.len() as u32);
        for location in own.iter().flat_map(|layer| locations(layer)) {
            self.claims
                .entry(location)
                .and_modify(|it| _ = it.take_if(|it| Some(*it) != claimant))
                .or_insert(claimant);
        }
        self.own_layers.extend(own.iter().map(|layer| layer.id()));
        self.usages.push(usage);
    }

    async fn finish(mut self, store: &Store, needed: &Shared) -> Result<Vec<ImageUsage>> {
        let others = stream::iter(needed.keys().filter(|id| !self.own_layers.contains(id)));
        let mut others = others.map(|&id| AnyLocator::read(store, id)).buffer_unordered(CONCURRENT_REQUESTS);
        while !self.claims.is_empty()
            && let Some(locator) = others.try_next().await?
        {
            if let Some(AnyLocator::Chunked(locations)) = locator {
                locations.iter().for_each(|location| _ = self.claims.remove(location));
            }
        }
        for (location, claimant) in self.claims {
            claimant
                .into_iter()
                .for_each(|at| self.usages[at as usize].exclusive_bytes += u64::from(location.length));
        }
        Ok(self.usages)
    }
}

fn locations(layer: &Layer) -> impl Iterator<Item = Location> + use<> {
    layer.sightings().into_iter().map(|(_, sighting)| sighting.location)
}

/// A stock layer takes space only once it has been copied.
fn blob_size(layer: &Layer) -> u64 {
    layer.stock().filter(|stock| stock.is_verified()).map_or(0, |stock| stock.blob_size)
}
