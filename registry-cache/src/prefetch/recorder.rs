//! Recording what a start reads, and deciding what of that is worth storing.
//!
//! A list costs nine bytes a chunk, and is written for any layer that has none. A copy costs what its chunks
//! do, so it is made only on evidence:
//!
//! - The start had to fetch the layer's chunks in many requests. What images share is soon in every node's
//!   cache, and a sandbox that resumes where it paused fetches nothing, so neither is copied.
//! - And the layer has been started before; or it is not the image's own, and the copy is small beside it.
//!
//! A blank is always copied. A record that fails a start is revised, ever less often.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::record::{COPY, Entry, Record, copy_key, record_key};
use super::start::{Role, Start, is_own};
use crate::fetch::{Fill, Pace, Plan, Wanted};
use crate::store::keys;
use crate::{ChunkHash, Error, Layer, LayerId, Result, describe};

/// A start is over after this long, or after reading chunks of this size.
const WINDOW: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 128 << 20;
/// The record is written when the guest has read nothing new for this long, so that others need not wait for
/// the window to end; and again after twice as long, and so on.
const QUIET: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);
/// Reads between two ticks. Any more go unrecorded.
const BACKLOG: usize = 8192;
/// Fewer chunks or requests than this are not worth a write.
const FEW: usize = 4;
/// A first start's copy is at most this share of its layer.
const FIRST_COPY_SHARE: u64 = 6;
/// A chunk stays listed through this many revisions by starts that did not read it.
const MAX_AGE: u8 = 2;
const MAX_REVISION_WAIT: u64 = 24 * 3600;
/// A copy this small goes into the record, and takes no request of its own.
const MAX_INLINE: usize = 64 << 10;
/// A copy is written once and read often, and its size is a cold start's time.
const COMPRESSION_LEVEL: i32 = 6;

/// To be told of a device's reads. Dropping it ends the start.
#[derive(Debug)]
pub struct Trace(mpsc::Sender<Range<u64>>);

impl Trace {
    pub fn note(&self, read: Range<u64>) {
        let _ = self.0.try_send(read);
    }
}

pub struct Recorder {
    start: Arc<Start>,
    top: LayerId,
    reads: mpsc::Receiver<Range<u64>>,
    /// In the order of their first read.
    chunks: Vec<Wanted>,
    seen: HashSet<ChunkHash>,
    bytes: u64,
    /// The records that this start wrote.
    written: Vec<Written>,
}

struct Written {
    record: Record,
    at: Instant,
    /// Whether the layer had a record before this start.
    started_before: bool,
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.start.stack.fetcher().startups.recording.lock().remove(&self.top);
    }
}

impl Recorder {
    pub fn new(start: Arc<Start>) -> Option<(Self, Trace)> {
        let top = start.stack.layers().last()?.id();
        start.stack.fetcher().startups.recording.lock().insert(top).then_some(())?;
        let (sender, reads) = mpsc::channel(BACKLOG);
        let (chunks, seen, written) = Default::default();
        Some((Self { start, top, reads, chunks, seen, bytes: 0, written }, Trace(sender)))
    }

    pub async fn run(mut self) {
        let (mut last_news, mut quiet) = (None, QUIET);
        while self.start.began.elapsed() < WINDOW && self.bytes < MAX_BYTES && !self.reads.is_closed() {
            tokio::time::sleep(TICK).await;
            if self.take_reads() {
                last_news = Some(Instant::now());
            }
            if last_news.take_if(|at| at.elapsed() >= quiet).is_some() && self.write_all().await {
                quiet *= 2;
            }
        }
        self.reads.close();
        if self.take_reads() || last_news.is_some() {
            self.write_all().await;
        }
    }

    /// Returns whether any chunk was new.
    fn take_reads(&mut self) -> bool {
        let known = self.chunks.len();
        for read in std::iter::from_fn(|| self.reads.try_recv().ok()).take(BACKLOG) {
            for wanted in self.start.stack.chunks(read) {
                if self.bytes < MAX_BYTES && self.seen.insert(wanted.chunk.hash) {
                    self.bytes += u64::from(wanted.chunk.size);
                    self.chunks.push(wanted);
                }
            }
        }
        self.chunks.len() > known
    }

    /// Returns whether a write was made or tried.
    async fn write_all(&mut self) -> bool {
        let (start, mut wrote) = (self.start.clone(), false);
        for (position, layer) in start.recorded_layers() {
            match self.write(position, layer).await {
                Ok(None) => {}
                Ok(Some(written)) => {
                    self.written.retain(|earlier| earlier.record.layer != layer.id());
                    self.written.push(written);
                    wrote = true;
                }
                Err(error) => {
                    tracing::info!(layer = %layer.id(), error = describe(&error), "a start goes unrecorded");
                    return true;
                }
            }
        }
        wrote
    }

    async fn write(&self, position: usize, layer: &Arc<Layer>) -> Result<Option<Written>> {
        let Start { stack, role, began, .. } = &*self.start;
        let (fetcher, at) = (stack.fetcher(), Instant::now());
        let read: Vec<_> = self.chunks.iter().filter(|it| it.layer.id() == layer.id()).cloned().collect();
        let own = self.written.iter().find(|written| written.record.layer == layer.id());
        let fetched = fetcher.fetched_since(own.map_or(*began, |own| own.at), &read);
        let suffered = Plan::ON_DEMAND.runs(fetched).len() >= FEW;
        let is_worthwhile = |old: Option<&Record>| {
            let Some(old) = old else { return read.len() >= if *role == Role::Blank { 1 } else { FEW } };
            let listed: HashSet<_> = old.entries.iter().map(|entry| entry.chunk).collect();
            let unlisted = read.iter().filter(|wanted| !listed.contains(&wanted.number)).count();
            match role {
                _ if own.is_some_and(|own| own.record == *old) => unlisted > 0,
                _ if !is_due(old) => false,
                Role::Blank => suffered || unlisted >= FEW,
                Role::Image => suffered,
                // What a sandbox reads late in its life says little about a start of its image.
                Role::ResumedDisk | Role::ResumedMemory => suffered && !old.has_copy(),
            }
        };
        let known = fetcher.cached_startup(layer.id());
        if !is_worthwhile(known.as_ref()) {
            return Ok(None);
        }
        let _turn = fetcher.startups.writing.acquire().await;
        let old = fetcher.load_startup(layer.id()).await?;
        if !is_worthwhile(old.as_ref()) {
            return Ok(None);
        }

        let mut record = revised(layer, &read, old.as_ref());
        let started_before = own.map_or(old.is_some(), |own| own.started_before);
        let is_small = || {
            let stored = record.entries.iter().map(|entry| u64::from(layer.location(entry.chunk).length));
            stored.sum::<u64>() <= layer.stored_size() / FIRST_COPY_SHARE
        };
        let is_shared = *role == Role::Image && !is_own(position, stack.layers().len());
        let copy = layer.stock().is_none()
            && (*role == Role::Blank
                || old.as_ref().is_some_and(Record::has_copy)
                || (suffered && (started_before || (is_shared && is_small()))));
        let objects = if copy { self.write_copy(layer, &mut record).await? } else { Vec::new() };
        fetcher.startups.store.put(&record_key(layer.id()), record.encode(&objects)).await?;
        fetcher.cache_startup(&record);
        tracing::info!(layer = %layer.id(), chunks = record.entries.len(), copy, "a start is recorded");
        Ok(Some(Written { record, at, started_before }))
    }

    /// Fills in the frames' lengths, and returns the objects that go into the record.
    async fn write_copy(&self, layer: &Arc<Layer>, record: &mut Record) -> Result<Vec<Vec<u8>>> {
        let Start { registry, stack, .. } = &*self.start;
        let (fetcher, pace) = (stack.fetcher().clone(), Pace::default());
        let chunks: Vec<_> = record.chunks(layer).map(|(_, wanted)| wanted).collect();
        fetcher.fill(fetcher.absent(chunks.clone(), false).await?, Fill::warming(&pace)).await?;
        let compress = move || {
            let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL).expect("the level is valid");
            let mut copy = COPY.header();
            // A chunk that the cache could not hold is left out, and is read from its pack.
            let append = |Wanted { layer, number, chunk }: &Wanted| {
                let data = fetcher.cache().and_then(|it| it.get_chunk(chunk.hash, layer.cache_hint(*number)));
                let frame = data.and_then(|data| compressor.compress(&data).ok()).unwrap_or_default();
                copy.extend_from_slice(&frame);
                frame.len() as u32
            };
            (chunks.iter().map(append).collect::<Vec<_>>(), copy)
        };
        let (lengths, copy) = tokio::task::spawn_blocking(compress).await.map_err(Error::from)?;
        record.entries.iter_mut().zip(lengths).for_each(|(entry, length)| entry.frame_length = length);
        let objects = vec![
            registry.fetch_record(&keys::layer(layer.id())).await?,
            registry.fetch_record(&keys::locator(layer.id())).await?,
        ];
        if copy.len() <= MAX_INLINE {
            record.inline_copy = copy.into();
            return Ok(objects);
        }
        stack.fetcher().yield_to_guests().await;
        stack.fetcher().startups.store.put(&copy_key(layer.id()), copy).await.map(|()| objects)
    }
}

/// What this start read, then what earlier ones did, as far as there is room.
fn revised(layer: &Arc<Layer>, read: &[Wanted], old: Option<&Record>) -> Record {
    let fresh = read.iter().map(|wanted| (0, wanted.clone()));
    let aged = old
        .into_iter()
        .flat_map(|old| old.chunks(layer))
        .map(|(it, wanted)| (it.age.saturating_add(1), wanted));
    let (mut listed, mut bytes) = (HashSet::new(), 0);
    let entries = fresh
        .chain(aged)
        .filter(|(age, wanted)| *age <= MAX_AGE && listed.insert(wanted.number))
        .take_while(|(_, wanted)| {
            bytes += u64::from(wanted.chunk.size);
            bytes <= MAX_BYTES
        })
        .map(|(age, wanted)| Entry { chunk: wanted.number, frame_length: 0, age })
        .collect();
    let revision = old.map_or(1, |old| old.revision.saturating_add(1));
    Record { layer: layer.id(), revision, written_at: unix_seconds(), entries, inline_copy: Bytes::new() }
}

/// The first three revisions need no wait; from then on it is four times as long for each. So a base that
/// thousands of different tasks start from is not rewritten by each of them.
fn is_due(record: &Record) -> bool {
    let wait = 4u64.saturating_pow(record.revision).saturating_sub(64).min(MAX_REVISION_WAIT);
    unix_seconds().abs_diff(record.written_at) >= wait
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
