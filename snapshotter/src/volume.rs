//! A disk, or a guest's memory, that can be read, written and sealed from any thread.
//!
//! Each operation has a fast form, for whole blocks that need nothing from the store, and an `async` form
//! that takes any range. Front ends try the first on their own threads and fall back to the second.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_overlaybd::{BLOCK_SIZE, Warmth, WritableLayer};
use aenv_registry_cache::prefetch::{ReadAhead, Trace};
use parking_lot::{Mutex, RwLock};

use crate::process_pages::Fingerprints;
use crate::{BLOCK, Delta, Error, Layers, ReadStep, Result};

/// How many ranges of recent traffic are remembered: 256 KiB at most.
const RECENT_RANGES: usize = 16 << 10;

pub struct Volume {
    size: u64,
    writable: bool,
    /// If the volume is writable, the last delta takes the writes.
    layers: RwLock<Arc<Layers>>,
    /// Held across a read-modify-write, so that writes to different parts of one block all land.
    partial_write: tokio::sync::Mutex<()>,
    recent: Mutex<VecDeque<Range<u64>>>,
    read_ahead: ReadAhead,
    trace: OnceLock<Trace>,
    warmth: Warmth,
    /// Only of a volume that takes a guest's memory.
    pub(crate) fingerprints: Mutex<Fingerprints>,
}

/// The writable layer, which a seal will not consider complete while this is held.
pub struct WriteGuard(pub(crate) Arc<Delta>);

impl Deref for WriteGuard {
    type Target = WritableLayer;

    fn deref(&self) -> &WritableLayer {
        &self.0.layer
    }
}

impl Drop for WriteGuard {
    fn drop(&mut self) {
        self.0.writers.fetch_sub(1, Release);
    }
}

impl Volume {
    /// A volume on `layers` whose writes go to `top`. Without one it is read-only.
    pub fn new(layers: &Layers, top: Option<Arc<Delta>>) -> Self {
        let (mut layers, writable) = (layers.rebased(), top.is_some());
        layers.deltas.extend(top);
        Self {
            size: layers.size,
            writable,
            layers: RwLock::new(Arc::new(layers)),
            partial_write: tokio::sync::Mutex::default(),
            recent: Mutex::default(),
            read_ahead: ReadAhead::default(),
            trace: OnceLock::new(),
            warmth: Warmth::default(),
            fingerprints: Mutex::default(),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// All of its layers now, the writable one included.
    pub fn layers(&self) -> Arc<Layers> {
        self.layers.read().clone()
    }

    /// Has its reads recorded from now on. Only the first call counts.
    pub fn set_trace(&self, trace: Trace) {
        self.trace.get_or_init(|| trace);
    }

    /// Lists the reads that supply a range; what they leave out is zeros. False means: use [`Self::read`].
    ///
    /// A front end's every read starts here, once, so this is where prefetching learns of it.
    #[must_use]
    pub fn plan_read(&self, offset: u64, length: usize, steps: &mut Vec<ReadStep>) -> bool {
        let (Ok(blocks), layers) = (self.covering_blocks(offset, length as u64), self.layers()) else {
            return false;
        };
        self.read_ahead.note(&layers.base, blocks.clone());
        self.trace.get().inspect(|trace| trace.note(blocks));
        self.whole_blocks(offset, length as u64).is_some_and(|range| layers.plan(self.note(range), steps))
    }

    /// Whether these whole blocks could be read without the store. Asking does not count as a read.
    pub fn is_local(&self, blocks: Range<u64>) -> bool {
        self.whole_blocks(blocks.start, blocks.end - blocks.start).is_some()
            && self.layers().plan(blocks, &mut Vec::new())
    }

    /// False means: use [`Self::read`].
    #[must_use]
    pub fn try_read(&self, start: u64, buffer: &mut [u8], scratch: &mut Vec<u8>) -> bool {
        let mut steps = Vec::new();
        if !self.plan_read(start, buffer.len(), &mut steps) {
            return false;
        }
        ReadStep::clear_gaps(&steps, start, buffer);
        steps.iter().all(|step| match step {
            ReadStep::Delta { delta, offset, .. } => {
                delta.layer.read(*offset, &mut buffer[step.target(start)]).is_ok()
            }
            ReadStep::Cached { read, .. } => read.run(scratch, &mut buffer[step.target(start)]),
        })
    }

    pub async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let blocks = self.covering_blocks(offset, buffer.len() as u64)?;
        if blocks == (offset..offset + buffer.len() as u64) {
            return self.layers().read(offset, buffer).await;
        }
        let mut whole = vec![0; (blocks.end - blocks.start) as usize];
        self.layers().read(blocks.start, &mut whole).await?;
        buffer.copy_from_slice(&whole[(offset - blocks.start) as usize..][..buffer.len()]);
        Ok(())
    }

    /// Admits a write or a zeroing of whole blocks. `None` means: use [`Self::write`] or [`Self::zero`].
    pub fn begin_write(&self, offset: u64, length: u64) -> Option<WriteGuard> {
        self.top_with_room(self.note(self.whole_blocks(offset, length)?)).ok()
    }

    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.covering_blocks(offset, data.len() as u64)?;
        let [head, middle, tail] = split_at_blocks(offset..offset + data.len() as u64);
        let part = |range: &Range<u64>| &data[(range.start - offset) as usize..(range.end - offset) as usize];
        self.write_partial(head.start, part(&head)).await?;
        if !middle.is_empty() {
            self.top_with_room(middle.clone())?.write(middle.start, part(&middle))?;
        }
        self.write_partial(tail.start, part(&tail)).await
    }

    /// Discards a range, which then reads as zeros.
    pub async fn zero(&self, offset: u64, length: u64) -> Result<()> {
        self.covering_blocks(offset, length)?;
        let [head, middle, tail] = split_at_blocks(offset..offset + length);
        for edge in [head, tail] {
            self.write_partial(edge.start, &[0; BLOCK][..(edge.end - edge.start) as usize]).await?;
        }
        if !middle.is_empty() {
            self.top()?.zero(middle)?;
        }
        Ok(())
    }

    /// Sends later writes to `next`, in constant time, and yields what the volume held until now once the
    /// writes that had already begun have ended.
    pub fn seal(&self, next: Arc<Delta>) -> impl Future<Output = Layers> + use<> {
        assert!(self.writable, "only a writable volume has anything to seal");
        let mut layers = self.layers.write();
        let sealed = Layers::clone(&layers);
        Arc::make_mut(&mut layers).deltas.push(next);
        async move {
            while sealed.deltas.last().is_some_and(|top| top.writers.load(Acquire) > 0) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            sealed
        }
    }

    /// Lets go of the deltas that have been stored.
    pub fn rebase(&self) {
        let mut layers = self.layers.write();
        if layers.deltas.iter().any(|delta| delta.is_stored()) {
            *layers = Arc::new(layers.rebased());
        }
    }

    /// The ranges read or written since the last call, latest last. A guest's page cache holds just these.
    pub fn take_recent(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut *self.recent.lock()).into()
    }

    /// See [`Warmth::age`]. Reads and writes through a front end count as uses.
    pub fn age(&self) -> u8 {
        self.warmth.age()
    }

    fn note(&self, range: Range<u64>) -> Range<u64> {
        self.warmth.touch();
        let mut recent = self.recent.lock();
        match recent.back_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => {
                if recent.len() == RECENT_RANGES {
                    recent.pop_front();
                }
                recent.push_back(range.clone());
            }
        }
        range
    }

    pub(crate) fn top(&self) -> Result<WriteGuard> {
        // Counted under the lock, so that a seal sees every write that chose the old delta.
        let layers = self.layers.read();
        let top = layers.deltas.last().filter(|_| self.writable).ok_or(Error::ReadOnly)?;
        top.writers.fetch_add(1, Relaxed);
        Ok(WriteGuard(top.clone()))
    }

    fn top_with_room(&self, blocks: Range<u64>) -> Result<WriteGuard> {
        let top = self.top()?;
        top.0.admit(blocks).map(|()| top)
    }

    async fn write_partial(&self, offset: u64, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let _exclusive = self.partial_write.lock().await;
        let (start, mut block) = (offset - offset % BLOCK_SIZE, vec![0; BLOCK]);
        self.layers().read(start, &mut block).await?;
        block[(offset - start) as usize..][..data.len()].copy_from_slice(data);
        Ok(self.top_with_room(start..start + BLOCK_SIZE)?.write(start, &block)?)
    }

    fn whole_blocks(&self, offset: u64, length: u64) -> Option<Range<u64>> {
        self.covering_blocks(offset, length).ok().filter(|blocks| *blocks == (offset..offset + length))
    }

    fn covering_blocks(&self, offset: u64, length: u64) -> Result<Range<u64>> {
        match offset.checked_add(length).filter(|&end| end <= self.size) {
            Some(end) => Ok(offset - offset % BLOCK_SIZE..end.next_multiple_of(BLOCK_SIZE)),
            None => Err(Error::OutOfRange { offset, length, size: self.size }),
        }
    }
}

/// The part before the first block edge, the whole blocks, and the part after the last edge.
fn split_at_blocks(range: Range<u64>) -> [Range<u64>; 3] {
    let first_edge = range.start.next_multiple_of(BLOCK_SIZE).min(range.end);
    let last_edge = (range.end - range.end % BLOCK_SIZE).max(first_edge);
    [range.start..first_edge, first_edge..last_edge, last_edge..range.end]
}
