//! Sorting chunks into runs, each of which is one ranged request.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{MAX_REQUEST, Wanted};
use crate::stock::windows;
use crate::{ChunkHash, PackId};

/// The most that one request takes from a startup copy, as stored.
const MAX_COPY_REQUEST: u64 = 12 << 20;
/// All of a copy is wanted on a cold node, so a gap is only what another image has brought.
const COPY_GAP: u64 = 512 << 10;

/// An object, other than their packs, that holds some chunks' frames.
pub struct Copied {
    pub key: String,
    /// Its bytes, if they are at hand.
    pub inline: Option<Bytes>,
    pub frames: HashMap<ChunkHash, Range<u64>>,
}

#[derive(Clone)]
pub struct Plan {
    /// Unwanted bytes between two chunks that cost less to fetch than another request does.
    pub max_gap: u64,
    /// Uncompressed bytes in a request to a pack.
    pub max_size: usize,
    pub copy: Option<Arc<Copied>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Copy,
    Pack(PackId),
    /// The blob of a stock layer.
    Blob,
}

pub struct Run {
    pub source: Source,
    /// Ascending.
    pub chunks: Vec<(Range<u64>, Wanted)>,
}

impl Run {
    pub fn range(&self) -> Range<u64> {
        self.chunks[0].0.start..self.chunks.iter().map(|(range, _)| range.end).fold(0, u64::max)
    }

    pub fn length(&self) -> u64 {
        self.range().end - self.range().start
    }

    pub fn wanted(&self) -> impl Iterator<Item = &Wanted> {
        self.chunks.iter().map(|(_, wanted)| wanted)
    }
}

impl Plan {
    pub const ON_DEMAND: Self = Self { max_gap: 16 << 10, max_size: MAX_REQUEST, copy: None };

    /// The runs come in the order of each one's first chunk in `wanted`.
    pub fn runs(&self, wanted: Vec<Wanted>) -> Vec<Run> {
        let ranks: HashMap<_, _> =
            wanted.iter().enumerate().rev().map(|(at, it)| (it.chunk.hash, at)).collect();
        let (in_blobs, stored): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|it| it.layer.stock().is_some());
        let mut located: Vec<_> = stored.into_iter().map(|wanted| (self.locate(&wanted), wanted)).collect();
        located.sort_unstable_by_key(|((source, range), _)| (*source, range.start));

        let (mut runs, mut size) = (Vec::<Run>::new(), 0);
        for ((source, range), wanted) in located {
            size += wanted.chunk.size as usize;
            let joins = |run: &&mut Run| {
                let gap = range.start.saturating_sub(run.chunks[run.chunks.len() - 1].0.end);
                run.source == source
                    && match source {
                        Source::Copy => {
                            gap <= COPY_GAP && range.end - run.chunks[0].0.start <= self.copy_size()
                        }
                        _ => gap <= self.max_gap && size <= self.max_size,
                    }
            };
            match runs.last_mut().filter(joins) {
                Some(run) => run.chunks.push((range, wanted)),
                None => {
                    size = wanted.chunk.size as usize;
                    runs.push(Run { source, chunks: vec![(range, wanted)] });
                }
            }
        }
        runs.extend(windows::into_runs(in_blobs, self.max_size).into_iter().map(|run| Run {
            source: Source::Blob,
            chunks: run.into_iter().map(|wanted| (windows::stored_range(&wanted), wanted)).collect(),
        }));
        runs.sort_by_cached_key(|run| run.wanted().map(|wanted| ranks[&wanted.chunk.hash]).min());
        runs
    }

    /// Its copy, if that has the chunk.
    pub fn copy_with(&self, wanted: &Wanted) -> Option<&Copied> {
        self.copy.as_deref().filter(|copy| copy.frames.contains_key(&wanted.chunk.hash))
    }

    fn copy_size(&self) -> u64 {
        if self.max_size < MAX_REQUEST { self.max_size as u64 } else { MAX_COPY_REQUEST }
    }

    fn locate(&self, wanted: &Wanted) -> (Source, Range<u64>) {
        match self.copy.as_ref().and_then(|copy| copy.frames.get(&wanted.chunk.hash)) {
            Some(frame) => (Source::Copy, frame.clone()),
            None => {
                let location = wanted.layer.location(wanted.number);
                (Source::Pack(location.pack), location.range())
            }
        }
    }
}
