//! Checking packs, and a layer against them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use aenv_oci::Hasher;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::fsck::{Depth, Problems};
use crate::format::FormatError;
use crate::gc::CONCURRENT_REQUESTS;
use crate::gc::table::Table;
use crate::layer::stored::{AnyLocator, AnyRecord};
use crate::pack::{self, Location};
use crate::store::keys;
use crate::{ChunkHash, Error, LayerId, Origin, PackId, RemoteBlob, Result, Store};

/// How many MiB of whole packs are in memory at once. Each counts as one at least.
const MIB_IN_FLIGHT: u64 = 128;
/// Up to 250 KB each.
const KEPT_INDEXES: NonZeroUsize = NonZeroUsize::new(256).unwrap();

type Chunks = Vec<(ChunkHash, Location)>;

pub struct LayerChecker<'a> {
    store: &'a Store,
    depth: Depth,
    sizes: Table<PackId, u64>,
    damaged: Mutex<HashSet<PackId>>,
    indexes: Mutex<LruCache<PackId, Arc<HashMap<Location, ChunkHash>>>>,
    memory: Semaphore,
    unverified: AtomicU64,
}

impl<'a> LayerChecker<'a> {
    /// Lists the packs, and at [`Depth::Bytes`] checks each against its own index.
    pub async fn new(store: &'a Store, depth: Depth, problems: &Problems) -> Result<Self> {
        let sizes =
            store.list_ids(keys::PACKS).map_ok(|(id, listed)| (id, listed.size)).try_collect().await?;
        let (sizes, indexes) = (Table::new(sizes, |_, _| {}), LruCache::new(KEPT_INDEXES).into());
        let (damaged, unverified) = Default::default();
        let memory = Semaphore::new(MIB_IN_FLIGHT as usize);
        let checker = Self { store, depth, sizes, damaged, indexes, memory, unverified };
        let check = async |(id, &size): (PackId, &u64)| match checker.check_frames(id, size, None).await {
            // It has been collected, or a layer will miss it.
            Ok(()) | Err(Error::Missing { .. }) => Ok(()),
            Err(error) => problems.note(error).map(|_| _ = checker.damaged.lock().insert(id)),
        };
        if depth == Depth::Bytes {
            let checks = stream::iter(checker.sizes.iter()).map(check);
            checks.buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
        }
        Ok(checker)
    }

    pub fn pack_count(&self) -> u64 {
        self.sizes.len() as u64
    }

    pub fn unverified_count(&self) -> u64 {
        self.unverified.load(Relaxed)
    }

    pub async fn check(&self, id: LayerId) -> Result<()> {
        match self.check_once(id).await {
            // A collector may have moved its chunks since its locator was read.
            Err(Error::Missing { .. }) => self.check_once(id).await,
            outcome => outcome,
        }
    }

    async fn check_once(&self, id: LayerId) -> Result<()> {
        let (record, locator) =
            futures::try_join!(AnyRecord::read(self.store, id), AnyLocator::read(self.store, id))?;
        match (record.ok_or_else(|| Error::Missing { key: keys::layer(id) })?, locator) {
            (AnyRecord::Chunked(record), Some(AnyLocator::Chunked(locations)))
                if locations.len() == record.chunks.len() =>
            {
                let mut by_pack = BTreeMap::<_, Chunks>::new();
                for (chunk, location) in record.chunks.iter().zip(locations) {
                    by_pack.entry(location.pack).or_default().push((chunk.hash, location));
                }
                for (pack, chunks) in by_pack {
                    self.check_chunks(id, pack, chunks).await?;
                }
                Ok(())
            }
            (AnyRecord::Chunked(_), None) => Err(Error::Missing { key: keys::locator(id) }),
            (AnyRecord::Stock(blob), Some(AnyLocator::Stock(_))) => self.check_blob(id, &blob).await,
            (AnyRecord::Stock(_), None) => {
                Origin::load(self.store, id)
                    .await?
                    .ok_or_else(|| Error::Missing { key: keys::origin(id) })?;
                self.unverified.fetch_add(1, Relaxed);
                Ok(())
            }
            _ => Err(damaged(keys::locator(id), "it does not list the layer's chunks")),
        }
    }

    async fn check_chunks(&self, layer: LayerId, pack: PackId, chunks: Chunks) -> Result<()> {
        let size = match self.sizes.get(pack) {
            Some(&size) => size,
            None => self
                .store
                .size(&keys::pack(pack))
                .await?
                .ok_or_else(|| Error::Missing { key: keys::pack(pack) })?,
        };
        if chunks.iter().any(|(_, location)| location.range().end > size) {
            return Err(damaged(keys::pack(pack), "too short"));
        }
        if self.depth == Depth::References {
            return Ok(());
        }
        // The damage may lie in chunks that this layer does not use.
        if self.sizes.get(pack).is_none() || self.damaged.lock().contains(&pack) {
            return self.check_frames(pack, size, Some(chunks)).await;
        }
        let index = self.index(pack, size).await?;
        match chunks.iter().all(|(hash, location)| index.get(location) == Some(hash)) {
            true => Ok(()),
            false => Err(damaged(keys::locator(layer), "it leads to other chunks than the layer's")),
        }
    }

    /// Expands these chunks of a pack, or else all that its index lists.
    async fn check_frames(&self, id: PackId, size: u64, chunks: Option<Chunks>) -> Result<()> {
        let _memory = self.memory.acquire_many(((size >> 20) + 1).min(MIB_IN_FLIGHT) as u32).await;
        let check = |bytes: Bytes| {
            let chunks = chunks.clone();
            let check = move || {
                let mut decompressor = zstd::bulk::Decompressor::default();
                for (hash, location) in chunks.map_or_else(|| pack::index_of(id, &bytes), Ok)? {
                    pack::checked_frame(&mut decompressor, &bytes, hash, location)?;
                }
                Ok(())
            };
            async { Ok(tokio::task::spawn_blocking(check).await?) }
        };
        self.store.get_whole(&keys::pack(id), check).await
    }

    async fn index(&self, id: PackId, size: u64) -> Result<Arc<HashMap<Location, ChunkHash>>> {
        if let Some(index) = self.indexes.lock().get(&id) {
            return Ok(index.clone());
        }
        let key = &keys::pack(id);
        let range = async |tail: Bytes| Ok(pack::index_range(size, &tail));
        let range = self.store.get_checked(key, Some(pack::tail(size)), range).await?;
        let chunks =
            self.store.get_checked(key, Some(range), async |it| Ok(pack::decode_index(id, &it))).await?;
        let index = Arc::new(chunks.into_iter().map(|(hash, location)| (location, hash)).collect());
        self.indexes.lock().put(id, Arc::clone(&index));
        Ok(index)
    }

    async fn check_blob(&self, id: LayerId, blob: &RemoteBlob) -> Result<()> {
        let key = keys::blob(id);
        match self.store.size(&key).await? {
            None => return Err(Error::Missing { key }),
            Some(size) if size != blob.size => return Err(damaged(key, "it has another size")),
            _ if self.depth == Depth::References => return Ok(()),
            _ => {}
        }
        let _memory = self.memory.acquire_many(8).await;
        let mut hasher = Hasher::like(&blob.digest).map_err(|error| damaged(keys::layer(id), error))?;
        let mut pieces = pin!(self.store.stream(&key, blob.size));
        while let Some(piece) = pieces.try_next().await? {
            hasher.update(&piece);
        }
        if hasher.finish() == blob.digest {
            Ok(())
        } else {
            Err(damaged(key.clone(), "it has another digest"))
        }
    }
}

fn damaged(key: String, reason: impl ToString) -> Error {
    Error::Format { key, source: FormatError::damaged(reason) }
}
