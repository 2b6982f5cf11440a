//! The one read path: offset, merged index, chunk, cache, store.

use std::ops::Range;
use std::sync::Arc;

use aenv_overlaybd::{BLOCK_SIZE, Extent, MergedIndex};
use tokio::sync::OnceCell;

use crate::fetch::{Fetcher, Fill, Wanted};
use crate::gc::{Hold, Object};
use crate::layer::record::InChunk;
use crate::stock::Stock;
use crate::{CacheRead, ChunkHash, ChunkSlice, Layer, LayerId, Registry, Result};

/// Stored layers seen as one disk. Whatever no layer covers reads as zeros, at any offset.
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    index: MergedIndex,
    fetcher: Arc<Fetcher>,
    /// If there is one, `layers` and `index` are empty and mean nothing.
    deferred: Option<Deferred>,
}

/// Layers that are opened when they are first needed. Until then nothing counts as cached, or as zeros.
struct Deferred {
    registry: Registry,
    ids: Vec<LayerId>,
    _holds: Vec<Hold>,
    opened: OnceCell<Arc<Stack>>,
}

/// Where bytes come from. Ranges with one provenance are equal, in any two stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    Zeros,
    Chunk { hash: ChunkHash, offset: u32 },
}

/// A range of the disk that lies in one chunk of one layer.
struct Part<'a> {
    layer: &'a Arc<Layer>,
    extent: Extent<InChunk>,
}

impl Part<'_> {
    fn wanted(&self) -> Wanted {
        Wanted::new(self.layer.clone(), self.extent.value.chunk)
    }

    /// Its share of a buffer that starts at disk offset `offset`.
    fn within<'b>(&self, offset: u64, buffer: &'b mut [u8]) -> &'b mut [u8] {
        &mut buffer[(self.extent.start - offset) as usize..][..self.extent.length as usize]
    }
}

impl Stack {
    pub(crate) fn new(layers: Vec<Arc<Layer>>, fetcher: Arc<Fetcher>) -> Self {
        let index = MergedIndex::new(layers.iter().map(|layer| layer.index()));
        Self { index, layers, fetcher, deferred: None }
    }

    /// A stack that needs the store no sooner than its first read does. Its layers are held from now on, and
    /// must have been held until now.
    pub fn deferred(registry: &Registry, ids: &[LayerId]) -> Arc<Self> {
        let _holds = ids.iter().map(|&id| registry.shared.holds.hold(Object::Layer(id))).collect();
        let deferred = (!ids.is_empty()).then(|| Deferred {
            registry: registry.clone(),
            ids: ids.into(),
            _holds,
            opened: OnceCell::new(),
        });
        Arc::new(Self { deferred, ..Self::new(Vec::new(), registry.shared.fetcher.clone()) })
    }

    /// Opens the layers of a deferred stack, unless that has been done.
    pub async fn open(&self) -> Result<()> {
        if let Some(Deferred { registry, ids, opened, .. }) = &self.deferred {
            opened.get_or_try_init(|| Box::pin(registry.open_stack(ids))).await?;
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.deferred.as_ref().is_none_or(|deferred| deferred.opened.initialized())
    }

    /// Lowest first. There are none until it is open.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.contents().layers
    }

    pub fn layer_ids(&self) -> Vec<LayerId> {
        match &self.deferred {
            Some(deferred) => deferred.ids.clone(),
            None => self.layers.iter().map(|layer| layer.id()).collect(),
        }
    }

    /// The size that the top layer states. One that states 0 leaves it to those below.
    pub fn disk_size(&self) -> u64 {
        self.layers().iter().map(|layer| layer.disk_size()).rfind(|&size| size > 0).unwrap_or(0)
    }

    pub(crate) fn unverified(&self) -> impl Iterator<Item = &Stock> {
        self.layers().iter().filter_map(|layer| layer.stock()).filter(|stock| !stock.is_verified())
    }

    /// The ascending ranges that hold data. All else is zeros.
    pub fn data_ranges(&self) -> Vec<Range<u64>> {
        assert!(self.is_open(), "a deferred stack's data would be taken for zeros");
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for extent in self.contents().index.lookup(0, u64::MAX) {
            match ranges.last_mut() {
                Some(last) if last.end == extent.start => last.end = extent.end(),
                _ => ranges.push(extent.start..extent.end()),
            }
        }
        ranges
    }

    pub fn has_data(&self, range: Range<u64>) -> bool {
        !self.is_open() || self.contents().index.lookup(range.start, range.end).next().is_some()
    }

    /// The provenance of the start of a range, and for how many bytes it holds. It reads nothing.
    pub fn provenance(&self, range: Range<u64>) -> (Provenance, u64) {
        assert!(self.is_open(), "a deferred stack's data would be taken for zeros");
        match self.parts(range.clone()).next() {
            Some(Part { layer, extent: Extent { start, length, value } }) if start == range.start => {
                (Provenance::Chunk { hash: layer.chunk(value.chunk).hash, offset: value.offset }, length)
            }
            next => (Provenance::Zeros, next.map_or(range.end, |part| part.extent.start) - range.start),
        }
    }

    /// Where the block at `offset` is stored; `None` if it is zeros, or is not in a chunk.
    pub fn block_slice(&self, offset: u64) -> Option<ChunkSlice> {
        let part = self.parts(offset..offset + BLOCK_SIZE).next();
        part.filter(|part| part.layer.stock().is_none())
            .map(|Part { layer, extent }| layer.slice(extent.value, extent.length as u32))
    }

    /// Gives `each` the cache reads that supply a range of whole blocks, with the disk offset of each; what
    /// they leave out is zeros. Returns false as soon as a chunk is not in the cache.
    pub fn plan_cached(&self, range: Range<u64>, mut each: impl FnMut(u64, CacheRead)) -> bool {
        self.is_open()
            && self
                .parts(range)
                .all(|part| self.locate(&part).map(|read| each(part.extent.start, read)).is_some())
    }

    /// Reads any range if the cache has all of it, without touching the store. It does not count as a use.
    #[must_use]
    pub fn read_cached(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.is_open() && self.copy_cached(offset, buffer, CacheRead::peek).is_empty()
    }

    /// Reads any range, fetching what the cache lacks. On an error the buffer's contents mean nothing.
    pub async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.open().await?;
        let missed = self.copy_cached(offset, buffer, CacheRead::run);
        self.fetcher.cache().inspect(|cache| cache.count_misses(missed.len()));
        if missed.is_empty() {
            return Ok(());
        }
        let wanted: Vec<_> = missed.iter().map(Part::wanted).collect();
        self.fetcher.peers.expect(self.layers(), &wanted);
        for (part, chunk) in missed.iter().zip(self.fetcher.fetch(wanted).await?) {
            let target = part.within(offset, buffer);
            target.copy_from_slice(&chunk[part.extent.value.offset as usize..][..target.len()]);
            self.locate(part).inspect(CacheRead::mark_read);
        }
        Ok(())
    }

    /// Fetches chunks of its layers before they are read.
    pub(crate) async fn fill(&self, absent: Vec<Wanted>, fill: Fill<'_>) -> Result<()> {
        self.fetcher.peers.expect(self.layers(), &absent);
        self.fetcher.fill(absent, fill).await
    }

    pub(crate) fn fetcher(&self) -> &Arc<Fetcher> {
        &self.fetcher
    }

    /// The chunks that supply a range, in its order. One may come several times.
    pub(crate) fn chunks(&self, range: Range<u64>) -> impl Iterator<Item = Wanted> {
        self.parts(range).map(|part| part.wanted())
    }

    /// For each layer, which of its chunks no higher layer hides wholly.
    pub(crate) fn visibility(&self) -> Vec<Vec<bool>> {
        let Self { layers, index, .. } = self.contents();
        let mut visible: Vec<_> = layers.iter().map(|it| vec![false; it.chunk_count() as usize]).collect();
        for Extent { length, value: place, .. } in index.lookup(0, u64::MAX) {
            for piece in layers[place.layer].pieces(place.position, place.position + length) {
                visible[place.layer][piece.value.chunk as usize] = true;
            }
        }
        visible
    }

    /// Fills the buffer as far as the cache can, and returns the parts that it could not.
    fn copy_cached(
        &self,
        offset: u64,
        buffer: &mut [u8],
        copy: fn(&CacheRead, &mut Vec<u8>, &mut [u8]) -> bool,
    ) -> Vec<Part<'_>> {
        buffer.fill(0);
        let mut scratch = Vec::new();
        self.parts(offset..offset + buffer.len() as u64)
            .filter(|part| {
                !self.locate(part).is_some_and(|read| copy(&read, &mut scratch, part.within(offset, buffer)))
            })
            .collect()
    }

    fn locate(&self, part: &Part) -> Option<CacheRead> {
        let Extent { length, value: InChunk { chunk, offset }, .. } = part.extent;
        let bytes = offset as usize..offset as usize + length as usize;
        self.fetcher.cache()?.locate(part.layer.chunk(chunk), part.layer.cache_hint(chunk), bytes)
    }

    fn contents(&self) -> &Self {
        self.deferred.as_ref().and_then(|deferred| deferred.opened.get()).map_or(self, Arc::as_ref)
    }

    fn parts(&self, range: Range<u64>) -> impl Iterator<Item = Part<'_>> {
        let Self { layers, index, .. } = self.contents();
        index.lookup(range.start, range.end).flat_map(|Extent { start, length, value: place }| {
            let layer = &layers[place.layer];
            layer.pieces(place.position, place.position + length).map(move |piece| Part {
                layer,
                extent: Extent { start: start + (piece.start - place.position), ..piece },
            })
        })
    }
}
