//! Stored layers with local deltas on top, read as one disk.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use aenv_overlaybd::{BlockState, WritableLayer};
use aenv_registry_cache::{CacheRead, LayerId, Registry, Stack, WriteStats};
use serde::{Deserialize, Serialize};

use crate::convert::{self, Content, Converted};
use crate::merge::{self, Urge};
use crate::{Delta, DeltaId, Result, Scratch, free_blocks};

/// What has to be written down to open the same [`Layers`] in another process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayersRecord {
    pub size: u64,
    pub stored: Vec<LayerId>,
    pub deltas: Vec<DeltaId>,
}

#[derive(Clone)]
pub struct Layers {
    pub(crate) size: u64,
    pub(crate) base: Arc<Stack>,
    /// Lowest first.
    pub(crate) deltas: Vec<Arc<Delta>>,
}

/// One file read that supplies part of a request. A front end may perform it any way it likes.
pub enum ReadStep {
    /// Straight into the request's buffer.
    Delta { delta: Arc<Delta>, offset: u64, length: usize },
    /// Into a scratch buffer, and from there through [`CacheRead::finish`].
    Cached { offset: u64, read: CacheRead },
}

impl ReadStep {
    /// The file, and the position and length to read from it.
    pub fn source(&self) -> (&File, u64, usize) {
        match self {
            Self::Delta { delta, offset, length } => {
                (delta.layer.data_file(), WritableLayer::position_of(*offset), *length)
            }
            Self::Cached { read, .. } => read.source(),
        }
    }

    /// Zeroes a request's buffer, unless the steps will fill all of it.
    pub fn clear_gaps(steps: &[Self], start: u64, buffer: &mut [u8]) {
        if steps.iter().map(|step| step.target(start).len()).sum::<usize>() < buffer.len() {
            buffer.fill(0);
        }
    }

    /// Its share of the buffer of a request that starts at `start`.
    pub fn target(&self, start: u64) -> Range<usize> {
        let (offset, length) = match self {
            Self::Delta { offset, length, .. } => (offset, *length),
            Self::Cached { offset, read } => (offset, read.length()),
        };
        (offset - start) as usize..(offset - start) as usize + length
    }
}

impl Layers {
    pub async fn open(registry: &Registry, scratch: &Scratch, record: &LayersRecord) -> Result<Self> {
        let layers = Self::deferred(registry, scratch, record)?;
        layers.base.open().await?;
        Ok(layers)
    }

    /// Opens only the deltas, and leaves the stored layers to the first read; see [`Stack::deferred`].
    pub fn deferred(registry: &Registry, scratch: &Scratch, record: &LayersRecord) -> Result<Self> {
        let deltas = record.deltas.iter().map(|&id| scratch.open(id)).collect::<Result<_>>()?;
        Ok(Self { size: record.size, base: Stack::deferred(registry, &record.stored), deltas })
    }

    pub fn new(size: u64, base: Arc<Stack>) -> Self {
        Self { size, base, deltas: Vec::new() }
    }

    pub fn record(&self) -> LayersRecord {
        let deltas = self.deltas.iter().map(|delta| delta.id).collect();
        LayersRecord { size: self.size, stored: self.base.layer_ids(), deltas }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The stored layers under the deltas.
    pub fn base(&self) -> &Arc<Stack> {
        &self.base
    }

    pub fn deltas(&self) -> &[Arc<Delta>] {
        &self.deltas
    }

    /// Copies the blobs that are still read from a registry into the store. [`Self::store`] does this too.
    pub async fn verify(&self, registry: &Registry) -> Result<()> {
        Ok(registry.verify(&self.base).await.map(drop)?)
    }

    /// Stores each delta that is not stored yet, lowest first, and returns a stack that reads the same
    /// and needs nothing but the store.
    pub async fn store(&self, registry: &Registry, content: &Content) -> Result<(Arc<Stack>, WriteStats)> {
        let Self { mut base, deltas, .. } = self.rebased();
        // First, since blocks that equal those below are dropped, and an origin's word for these will not do.
        let mut total = WriteStats { bytes_stored: registry.verify(&base).await?, ..WriteStats::default() };
        for delta in deltas {
            delta.below.get_or_init(|| base.clone());
            let step = Self { size: self.size, base, deltas: vec![delta.clone()] };
            base = delta
                .stored
                .get_or_try_init(|| step.store_step(registry, content, &mut total))
                .await?
                .clone();
        }
        Ok((base, total))
    }

    /// Stores its one delta.
    async fn store_step(
        self,
        registry: &Registry,
        content: &Content,
        total: &mut WriteStats,
    ) -> Result<Arc<Stack>> {
        let free =
            if self.deltas[0].is_clean.load(Acquire) { free_blocks::of(&self).await? } else { Vec::new() };
        let (delta, before) = (self.deltas[0].clone(), total.bytes_stored);
        let (base, writer, content) = (self.base.clone(), registry.clone(), content.clone());
        let convert = move || convert::to_layer(&writer, &self.base, &self.deltas[0], &content, &free);
        let converted =
            tokio::task::spawn_blocking(convert).await.map_err(aenv_registry_cache::Error::from)??;
        let Some(Converted { layer, stats, has_trimmed }) = converted else { return Ok(base) };
        *total += stats;
        let stack = registry.open_stack(&[base.layer_ids(), vec![layer.id()]].concat()).await?;
        let (stack, stats) =
            merge::shorten(registry, stack, if has_trimmed { Urge::All } else { Urge::AsDue }).await?;
        *total += stats;
        delta.added_bytes.store(total.bytes_stored - before, Release);
        Ok(stack)
    }

    /// The same bytes, without the deltas that have been stored meanwhile.
    pub fn rebased(&self) -> Self {
        let highest =
            self.deltas.iter().enumerate().rev().find_map(|(at, delta)| Some((at, delta.stored.get()?)));
        match highest {
            Some((at, base)) => {
                Self { size: self.size, base: base.clone(), deltas: self.deltas[at + 1..].to_vec() }
            }
            None => self.clone(),
        }
    }

    /// False means that a range of whole blocks is zeros. It reads nothing.
    pub fn has_data(&self, range: Range<u64>) -> bool {
        let mut steps = Vec::new();
        let below = self.plan_deltas(range, &mut steps);
        !steps.is_empty() || below.into_iter().any(|range| self.base.has_data(range))
    }

    /// Lists the reads that supply a range of whole blocks; what they leave out is zeros. False is a miss.
    pub(crate) fn plan(&self, range: Range<u64>, steps: &mut Vec<ReadStep>) -> bool {
        let below = self.plan_deltas(range, steps);
        let mut push = |offset, read| steps.push(ReadStep::Cached { offset, read });
        below.into_iter().all(|range| self.base.plan_cached(range, &mut push))
    }

    /// Reads whole blocks, fetching what the cache lacks.
    pub(crate) async fn read(&self, start: u64, blocks: &mut [u8]) -> Result<()> {
        blocks.fill(0);
        let mut steps = Vec::new();
        let below = self.plan_deltas(start..start + blocks.len() as u64, &mut steps);
        for step in &steps {
            if let ReadStep::Delta { delta, offset, .. } = step {
                delta.layer.read(*offset, &mut blocks[step.target(start)])?;
            }
        }
        let (mut rest, mut position, mut reads) = (blocks, start, Vec::new());
        for range in below {
            let (before, after) = rest.split_at_mut((range.end - position) as usize);
            reads.push(self.base.read(range.start, &mut before[(range.start - position) as usize..]));
            (rest, position) = (after, range.end);
        }
        futures::future::try_join_all(reads).await?;
        Ok(())
    }

    /// Asks the deltas from the top down, and returns the ascending ranges that none of them has touched.
    fn plan_deltas(&self, range: Range<u64>, steps: &mut Vec<ReadStep>) -> Vec<Range<u64>> {
        let mut open = vec![range];
        for delta in self.deltas.iter().rev() {
            for run in std::mem::take(&mut open).into_iter().flat_map(|range| delta.layer.runs(range)) {
                match run.value {
                    BlockState::Untouched => open.push(run.start..run.end()),
                    BlockState::Data => steps.push(ReadStep::Delta {
                        delta: delta.clone(),
                        offset: run.start,
                        length: run.length as usize,
                    }),
                    BlockState::Zero => {}
                }
            }
        }
        open
    }
}
