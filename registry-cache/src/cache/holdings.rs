//! Which layers were last used here, and roughly how much of each the cache has.
//!
//! After a use, a layer is *surveyed*: a sample of its chunks is looked up, and a few of those that are there
//! become its *witnesses*. From then on the layer need not be open, and its bytes fall as its witnesses go. Each
//! call does a bounded part of this work, and none if nothing has happened.
//!
//! The list is kept in the cache as a record, so it is within the bound and usually outlasts a restart.
//!
//! ```text
//! "AENVCHLD" record:  count (4), count × { layer ID (32), bytes (8), count (4), count × tag (8) }, latest first
//! ```

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::{Cache, Tag, tag_of};
use crate::format::{Cursor, Format, FormatError, put_list};
use crate::layer::record::Chunk;
use crate::{Layer, LayerId};

const HOLDINGS: Format = Format { name: "cache holdings", magic: *b"AENVCHLD", version: 1 };
const RECORD: &str = "holdings";
const LAYERS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const SAMPLES: usize = 64;
const WITNESSES: usize = 16;
/// In one call. Either comes to 16,384 small reads of the index.
const SURVEYS: usize = 128;
const CHECKS: usize = 1024;
const SAVE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Holdings {
    /// To be surveyed. Apart from the list, so that a reader never waits for a survey.
    used: Mutex<LruCache<LayerId, Weak<Layer>>>,
    /// Set when entries are dropped one by one.
    pub(super) in_doubt: AtomicBool,
    list: Mutex<Option<List>>,
}

#[derive(Debug)]
struct List {
    layers: LruCache<LayerId, Held>,
    /// The cache's evictions and size when the last round of checks began, and the layers that it has yet to see.
    checked_at: Option<(u64, u64)>,
    unchecked: Vec<LayerId>,
    is_changed: bool,
    saved: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
struct Held {
    bytes: u64,
    witnesses: Vec<Tag>,
}

impl Default for Holdings {
    fn default() -> Self {
        Self { used: Mutex::new(LruCache::sparse(LAYERS)), in_doubt: false.into(), list: Mutex::default() }
    }
}

impl Cache {
    pub(crate) fn note_use(&self, layer: &Arc<Layer>) {
        self.holdings.used.lock().put(layer.id(), Arc::downgrade(layer));
    }

    /// Layers with their cached bytes, the last used first. It blocks.
    pub fn holdings(&self) -> Vec<(LayerId, u64)> {
        let mut list = self.holdings.list.lock();
        let list = list.get_or_insert_with(|| self.load_holdings());
        self.survey_used(list);
        self.check_witnesses(list);
        if list.is_changed
            && !list.layers.is_empty()
            && list.saved.is_none_or(|at| at.elapsed() > SAVE_INTERVAL)
        {
            self.put_record(RECORD, &encode(&list.layers.iter().collect::<Vec<_>>()));
            (list.is_changed, list.saved) = (false, Some(Instant::now()));
        }
        list.layers.iter().map(|(layer, held)| (*layer, held.bytes)).collect()
    }

    fn load_holdings(&self) -> List {
        let saved = self.peek_record(RECORD).and_then(|bytes| decode(&bytes).ok()).unwrap_or_default();
        let mut layers = LruCache::sparse(LAYERS);
        saved.into_iter().rev().for_each(|(layer, held)| drop(layers.put(layer, held)));
        List { layers, checked_at: None, unchecked: Vec::new(), is_changed: false, saved: None }
    }

    fn survey_used(&self, list: &mut List) {
        let used = std::iter::from_fn(|| self.holdings.used.lock().pop_lru());
        for layer in used.filter_map(|(_, layer)| layer.upgrade()).take(SURVEYS) {
            let held = self.survey(&layer);
            list.is_changed |= list.layers.pop(&layer.id()).as_ref() != held.as_ref();
            held.map(|held| list.layers.put(layer.id(), held));
        }
    }

    /// The chunks that were read through this layer are sampled apart, since they may be a very small part of it.
    fn survey(&self, layer: &Layer) -> Option<Held> {
        let (read, others): (Vec<_>, Vec<_>) =
            (0..layer.chunk_count()).partition(|&number| layer.cache_hint(number).load(Relaxed) != 0);
        let size = |chunks: &[Chunk]| chunks.iter().map(|chunk| u64::from(chunk.size)).sum::<u64>();
        let (mut bytes, mut found) = (0, Vec::new());
        for numbers in [read, others].iter().filter(|numbers| !numbers.is_empty()) {
            let mut sample: Vec<_> = spread(numbers, SAMPLES).map(|number| layer.chunk(number)).collect();
            let sampled = sample.len() as u64;
            sample.retain(|chunk| self.has_tag(tag_of(&chunk.hash.0)));
            bytes += size(&sample) * numbers.len() as u64 / sampled;
            found.extend(sample.iter().map(|chunk| tag_of(&chunk.hash.0)));
        }
        (bytes > 0).then(|| Held { bytes, witnesses: spread(&found, WITNESSES).collect() })
    }

    fn check_witnesses(&self, list: &mut List) {
        let now = Some((self.common.evictions.load(Relaxed), self.used.load(Relaxed)));
        if list.unchecked.is_empty()
            && (self.holdings.in_doubt.swap(false, Relaxed) || list.checked_at != now)
        {
            (list.checked_at, list.unchecked) = (now, list.layers.iter().map(|(layer, _)| *layer).collect());
        }
        for layer in list.unchecked.split_off(list.unchecked.len().saturating_sub(CHECKS)) {
            let Some(held) = list.layers.peek_mut(&layer) else { continue };
            let before = held.witnesses.len();
            held.witnesses.retain(|&tag| self.has_tag(tag));
            list.is_changed |= held.witnesses.len() < before;
            match held.witnesses.len() {
                0 => drop(list.layers.pop(&layer)),
                left => held.bytes = held.bytes * left as u64 / before as u64,
            }
        }
    }

    fn has_tag(&self, tag: Tag) -> bool {
        let address = self.index.read().get(tag);
        address.is_some_and(|address| self.segment_at(address).is_some())
    }
}

/// At most so many items, evenly apart.
fn spread<T: Copy>(items: &[T], most: usize) -> impl Iterator<Item = T> {
    let count = items.len().min(most);
    (0..count).map(move |number| items[number * items.len() / count])
}

fn encode(layers: &[(&LayerId, &Held)]) -> Vec<u8> {
    let mut body = Vec::new();
    put_list(&mut body, layers, |out, (layer, held)| {
        out.extend(layer.0);
        out.extend(held.bytes.to_le_bytes());
        put_list(out, &held.witnesses, |out, tag| out.extend(tag.to_le_bytes()));
    });
    HOLDINGS.seal(&body)
}

fn decode(bytes: &[u8]) -> Result<Vec<(LayerId, Held)>, FormatError> {
    Cursor(HOLDINGS.open(bytes)?)
        .list(|c| Ok((LayerId(c.array()?), Held { bytes: c.u64()?, witnesses: c.list(Cursor::u64)? })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let (layer, held) = (LayerId([9; 32]), Held { bytes: 2, witnesses: vec![3] });
        let bytes = encode(&[(&layer, &held)]);
        let fields = b"\x02\0\0\0\0\0\0\0\x01\0\0\0\x03\0\0\0\0\0\0\0";
        assert_eq!(
            bytes[..bytes.len() - 16],
            [&b"AENVCHLD\x01\0\0\0\x01\0\0\0"[..], &layer.0, fields].concat()
        );
        assert_eq!(decode(&bytes), Ok(vec![(layer, held)]));
    }
}
