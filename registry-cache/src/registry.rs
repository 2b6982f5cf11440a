//! The handle that ties a store, its cache and the open layers together.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::fetch::Fetcher;
use crate::format::FormatError;
use crate::gc::{Generation, Holds, Member, Object};
use crate::layer::stored::{AnyLocator, AnyRecord};
use crate::shelf::Shelf;
use crate::store::keys;
use crate::write::KnownChunks;
use crate::{
    BLOCK, Blob, Cache, Catalogue, Error, Layer, LayerId, LayerWriter, Result, Snapshot, SnapshotId, Stack,
    Store,
};

/// The memory for layers that are kept decoded after their last use, and as much again for stacks.
const KEPT_OPEN: u64 = 64 << 20;
const SANDBOXES_STAY: Duration = Duration::from_secs(30);
const SNAPSHOT_RECORDS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const CONCURRENT_LOADS: usize = 32;

/// Cheap to clone.
#[derive(Clone)]
pub struct Registry {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub store: Store,
    pub cache: Option<Arc<Cache>>,
    pub runtime: Handle,
    pub fetcher: Arc<Fetcher>,
    pub known_chunks: KnownChunks,
    pub holds: Holds,
    pub member: OnceLock<Arc<Member>>,
    /// Records never change, but one that was read in an earlier generation may be gone.
    pub snapshots: Mutex<LruCache<SnapshotId, (Snapshot, Generation)>>,
    layers: Mutex<Shelf<LayerId, Layer>>,
    stacks: Mutex<Shelf<Vec<LayerId>, Stack>>,
}

impl Shared {
    pub fn close_unused(&self) {
        self.stacks.lock().drop_unused();
        self.layers.lock().drop_unused();
    }
}

impl Registry {
    /// Must be called inside a multi-threaded Tokio runtime, which then runs all fetches and uploads.
    pub fn new(store: Store, cache: Option<Cache>) -> Self {
        let cache = cache.map(|cache| Arc::new(cache.for_store(store.url())));
        let shared = Shared {
            fetcher: Arc::new(Fetcher::new(store.clone(), cache.clone())),
            store,
            cache,
            runtime: Handle::current(),
            known_chunks: KnownChunks::default(),
            holds: Holds::default(),
            member: OnceLock::new(),
            snapshots: Mutex::new(LruCache::new(SNAPSHOT_RECORDS)),
            layers: Mutex::new(Shelf::new(KEPT_OPEN)),
            stacks: Mutex::new(Shelf::new(KEPT_OPEN)),
        };
        Self { shared: Arc::new(shared) }
    }

    pub fn store(&self) -> &Store {
        &self.shared.store
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.shared.cache.as_deref()
    }

    /// Lets go of sandboxes' own layers and stacks that have not been opened for a while. Most have been replaced
    /// by a later capture's, and would only fill the memory that is set aside for images.
    pub fn close_idle(&self) {
        let Some(since) = Instant::now().checked_sub(SANDBOXES_STAY) else { return };
        let is_sandboxes = |stack: &Stack| stack.layers().last().is_some_and(|layer| layer.is_mergeable());
        self.shared.stacks.lock().drop_idle(since, is_sandboxes);
        self.shared.layers.lock().drop_idle(since, Layer::is_mergeable);
    }

    pub fn catalogue(&self) -> Catalogue {
        Catalogue::new(self.shared.store.clone())
    }

    /// Starts a layer. The chunks of `parent`, the stack that it will lie on, are never stored again.
    pub fn layer_writer(&self, disk_size: u64, parent: Option<&Stack>) -> LayerWriter {
        LayerWriter::new(self.clone(), disk_size, parent)
    }

    /// Opens layers, given lowest first, as one disk. Only their records and locators are fetched.
    /// Something must be holding them meanwhile, such as the result of [`Self::open_snapshot`].
    pub async fn open_stack(&self, ids: &[LayerId]) -> Result<Arc<Stack>> {
        let stack = self.find_stack(ids).await?;
        self.cache().inspect(|cache| stack.layers().iter().for_each(|layer| cache.note_use(layer)));
        self.refresh(&stack).await.map(|()| stack)
    }

    async fn find_stack(&self, ids: &[LayerId]) -> Result<Arc<Stack>> {
        if let Some(stack) = self.shared.stacks.lock().get(&ids.to_vec()) {
            return Ok(stack);
        }
        let loads = stream::iter(ids.to_vec()).map(|id| self.open_layer(id));
        let layers = loads.buffered(CONCURRENT_LOADS).try_collect().await?;
        let stack = Arc::new(Stack::new(layers, self.shared.fetcher.clone()));
        // It keeps its layers open, and its own index is no larger than theirs.
        let size = stack.layers().iter().map(|layer| 2 * memory_of(layer)).sum();
        self.shared.stacks.lock().put(ids.to_vec(), stack.clone(), size);
        Ok(stack)
    }

    pub(crate) fn layer_if_open(&self, id: LayerId) -> Option<Arc<Layer>> {
        self.shared.layers.lock().get(&id)
    }

    pub async fn open_layer(&self, id: LayerId) -> Result<Arc<Layer>> {
        if let Some(layer) = self.layer_if_open(id) {
            return Ok(layer);
        }
        let hold = self.shared.holds.hold(Object::Layer(id));
        let loaded = futures::join!(
            self.load(keys::layer(id), |bytes| AnyRecord::decode(id, bytes)),
            self.load(keys::locator(id), |bytes| AnyLocator::decode(id, bytes)),
        );
        let layer = match (loaded.0?.0, loaded.1) {
            (AnyRecord::Chunked(record), Ok((AnyLocator::Chunked(locations), generation))) => {
                Layer::new(id, hold, record, locations, generation)?
            }
            (AnyRecord::Chunked(_), Err(error)) => return Err(error),
            (AnyRecord::Stock(blob), Ok((AnyLocator::Stock(checksums), generation))) => {
                let layer = Layer::of_blob(id, hold, blob);
                // Since it was cached, the layer may have been collected, and imported again without its copy.
                let is_cached = generation == Generation::default();
                if !is_cached || self.store().has(&keys::locator(id)).await.unwrap_or(true) {
                    layer.stock().map(|stock| stock.set_verified(checksums)).transpose()?;
                }
                layer
            }
            // Whether an unverified layer will do is decided when a stack is opened.
            (AnyRecord::Stock(blob), Err(_)) => Layer::of_blob(id, hold, blob),
            (_, Ok(_)) => {
                let source = FormatError::damaged("the locator of another kind of layer");
                return Err(Error::Format { key: keys::locator(id), source });
            }
        };
        Ok(self.remember(layer))
    }

    /// Stores a small file, such as a VMM's state, as a layer of its own. Blocks, like [`LayerWriter`].
    /// The layer must be kept open until a snapshot refers to it.
    pub fn write_blob(&self, bytes: &[u8]) -> Result<(Blob, Arc<Layer>)> {
        let mut blocks = bytes.to_vec();
        blocks.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut writer = self.layer_writer(blocks.len() as u64, None).without_store_search();
        writer.write(0, &blocks)?;
        let (layer, _) = writer.finish()?;
        Ok((Blob { layer: layer.id(), length: bytes.len() as u64 }, layer))
    }

    pub async fn read_blob(&self, blob: Blob) -> Result<Vec<u8>> {
        let layer = self.open_layer(blob.layer).await?;
        let mut bytes = vec![0; blob.length.min(layer.disk_size()) as usize];
        Stack::new(vec![layer], self.shared.fetcher.clone()).read(0, &mut bytes).await?;
        Ok(bytes)
    }

    /// A reader recovers from an old locator. A writer cannot refer to what one lists, and would store it again.
    pub(crate) async fn confirm_locators(&self, stack: &Stack) -> Result<()> {
        stack.open().await?;
        let doubtful = stack.layers().iter().filter(|layer| !layer.is_confirmed());
        let reloads: Vec<_> =
            doubtful.map(|layer| layer.reload_locator(self.store(), self.cache())).collect();
        stream::iter(reloads).buffer_unordered(CONCURRENT_LOADS).try_collect().await
    }

    pub(crate) fn remember(&self, layer: Layer) -> Arc<Layer> {
        let layer = Arc::new(layer);
        self.shared.layers.lock().put(layer.id(), layer.clone(), memory_of(&layer));
        self.cache().inspect(|cache| cache.note_use(&layer));
        layer
    }

    /// Reads a record through the cache, and says when the store had it. A locator from the cache may be old;
    /// the fetcher notices and reloads it.
    async fn load<T>(
        &self,
        key: String,
        decode: impl Fn(&[u8]) -> Result<T, FormatError>,
    ) -> Result<(T, Generation)> {
        if let Some(Ok(value)) = self.cache().and_then(|cache| cache.get_record(&key)).map(|b| decode(&b)) {
            return Ok((value, Generation::default()));
        }
        let generation = self.shared.holds.generation();
        let found = self.store().get(&key, |bytes: Bytes| Ok((decode(&bytes)?, bytes))).await?;
        let (value, bytes) = found.ok_or_else(|| Error::Missing { key: key.clone() })?;
        if let Some(cache) = self.cache() {
            cache.put_record(&key, &bytes);
        }
        Ok((value, generation))
    }
}

/// An estimate, with a floor that also bounds how many small layers are kept.
fn memory_of(layer: &Layer) -> u64 {
    (3 * layer.weight()).max(32 << 10)
}
