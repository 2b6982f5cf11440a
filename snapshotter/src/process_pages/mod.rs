//! Taking a frozen guest's changed memory straight from its VMM's process.
//!
//! The VMM maps the memory file privately, so a page that it has written is an anonymous copy, and
//! `/proc/PID/pagemap` tells those from the file's own. That needs no help from the VMM. Three things then
//! keep a capture small:
//!
//! - Pages that the guest has free, or has given to the balloon, are not read. They become zeros.
//! - Where the host's kernel has soft-dirty bits, pages not written since the last capture are not read.
//! - A page that is read is not copied if it is zeros, or has the fingerprint that it had at the last capture.
//!
//! Fingerprints live only in this process. Without them every private page is copied, which is never wrong.

mod process;

use std::iter::Peekable;
use std::ops::Range;
use std::sync::LazyLock;

use aenv_guest_pages::{Layout, free_ranges};
use aenv_overlaybd::{BLOCK_SIZE, BlockState, Extent};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use self::process::{Page, Process};
use crate::{BLOCK, Result, Volume, WriteGuard};

/// Few enough to stay in the CPU's cache from the read to the write.
const PAGES_PER_READ: usize = 64;
/// Fewer pages are not worth a thread.
const LEAST_SHARE: usize = 512;
/// Writes to one file take turns, and are over half of the work, so more threads would only wait.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from).min(2));

/// Where a guest's memory is.
pub struct ProcessMemory {
    /// It must not be changing the memory.
    pub pid: u32,
    /// The addresses in the process that the memory file was mapped to, in the file's order.
    pub regions: Vec<Range<u64>>,
    /// The memory file's inode number.
    pub inode: u64,
    /// Without it, free pages count as used.
    pub layout: Option<Layout>,
}

/// What a capture had to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Copied {
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// What a sink holds for each page that was private at the last capture, by ascending page number.
#[derive(Default)]
pub(crate) struct Fingerprints {
    seed: u64,
    pages: Vec<(u32, Fingerprint)>,
}

type Fingerprint = [u8; 16];

/// Brings `sink`, which began as the memory file, up to date with the process. It blocks.
///
/// Nothing else may write to the sink, nor clear the process's soft-dirty bits.
pub fn copy_changed_pages(source: &ProcessMemory, sink: &Volume) -> Result<Copied> {
    let process = Process::inspect(source, sink.size())?;
    let mut fingerprints = sink.fingerprints.lock();
    // Taken, so that none is left to describe a sink that a failed copy has changed.
    let Fingerprints { seed, pages: known } = std::mem::take(&mut *fingerprints);
    let seed = if known.is_empty() { rand::random() } else { seed };
    let free = source.layout.map(|layout| free_ranges(&layout, &process)).unwrap_or_default();
    let (wanted, mut found) = sort_out(&process, known, free);

    let top = sink.top()?;
    let copy = |share| copy(&process, &top, seed, share);
    let mut shares = wanted.chunks(wanted.len().div_ceil(*THREADS).max(LEAST_SHARE));
    std::thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let others: Vec<_> = shares.map(|share| scope.spawn(move || copy(share))).collect();
        let others = others.into_iter().map(|thread| thread.join().expect("copying does not panic"));
        [copy(own)].into_iter().chain(others).try_for_each(|share| share.map(|share| found.add(share)))
    })?;

    let Found { mut pages, data: mut runs, mut zeros } = found;
    let copied = Copied {
        bytes_read: wanted.len() as u64 * BLOCK_SIZE,
        bytes_written: runs.iter().map(|run| run.length).sum(),
    };
    zeros.sort_unstable_by_key(|range| range.start);
    let (layers, mut joined) = (sink.layers(), Vec::new());
    for Range { start, end } in zeros {
        Extent { start, length: end - start, value: BlockState::Zero }.append_to(&mut joined);
    }
    // Most of what is free was zeros already, and is not worth an entry in every delta.
    runs.extend(joined.into_iter().filter(|run| layers.has_data(run.start..run.end())));
    top.commit(&runs)?;

    process.forget_writes();
    pages.sort_by_key(|&(number, _)| number);
    pages.shrink_to_fit();
    *fingerprints = Fingerprints { seed, pages };
    Ok(copied)
}

/// A page that has to be read, and its fingerprint at the last capture.
type Wanted = (u32, Option<Fingerprint>);

/// What has been learnt of some of the pages.
#[derive(Default)]
struct Found {
    pages: Vec<(u32, Fingerprint)>,
    /// Written to the delta's data file, and not yet visible.
    data: Vec<Extent<BlockState>>,
    zeros: Vec<Range<u64>>,
}

impl Found {
    fn add(&mut self, more: Self) {
        self.pages.extend(more.pages);
        self.data.extend(more.data);
        self.zeros.extend(more.zeros);
    }
}

/// Tells the pages that have to be read from those that are known without.
fn sort_out(
    process: &Process,
    known: Vec<(u32, Fingerprint)>,
    free: Vec<Range<u64>>,
) -> (Vec<Wanted>, Found) {
    let (mut wanted, mut found) = (Vec::new(), Found::default());
    let (mut known, mut free) = (known.into_iter().peekable(), free.into_iter().peekable());
    for (run, page) in process.runs() {
        for (part, is_free) in split(run, &mut free) {
            let numbers = number(part.start)..number(part.end);
            let mut take = |end| known.next_if(|&(number, _)| number < end);
            match if is_free { Page::Discarded } else { page } {
                Page::Discarded => {
                    while take(numbers.end).is_some() {}
                    found.zeros.push(part);
                }
                // One that was private and is no longer went to the balloon, so its bytes are of no use.
                Page::File { .. } => {
                    while let Some((number, _)) = take(numbers.end) {
                        found.zeros.push(bytes_of(number));
                    }
                }
                Page::Private { may_have_changed } => {
                    for number in numbers {
                        match take(number + 1) {
                            Some(unchanged) if !may_have_changed => found.pages.push(unchanged),
                            before => wanted.push((number, before.map(|(_, print)| print))),
                        }
                    }
                }
            }
        }
    }
    (wanted, found)
}

/// Reads ascending pages, and stages those that have changed.
fn copy(process: &Process, top: &WriteGuard, seed: u64, wanted: &[Wanted]) -> Result<Found> {
    let (mut found, mut buffer) = (Found::default(), vec![0; PAGES_PER_READ * BLOCK]);
    for run in wanted.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|run| run.chunks(PAGES_PER_READ)) {
        let (start, buffer) = (bytes_of(run[0].0).start, &mut buffer[..run.len() * BLOCK]);
        process.read_exact(start, buffer)?;

        let mut changed = Vec::new();
        for (&(number, before), page) in run.iter().zip(buffer.chunks_exact(BLOCK)) {
            let print = xxh3_128_with_seed(page, seed).to_le_bytes();
            found.pages.push((number, print));
            if before == Some(print) {
                continue;
            }
            if page == [0; BLOCK] {
                found.zeros.push(bytes_of(number));
            } else {
                let start = bytes_of(number).start;
                Extent { start, length: BLOCK_SIZE, value: BlockState::Data }.append_to(&mut changed);
            }
        }
        for run in changed {
            top.0.admit(run.start..run.end())?;
            top.stage(run.start, &buffer[(run.start - start) as usize..][..run.length as usize])?;
            run.append_to(&mut found.data);
        }
    }
    Ok(found)
}

/// Cuts a range at the edges of ascending `marked` ranges, and says of each part whether it is marked.
fn split<'a>(
    mut range: Range<u64>,
    marked: &'a mut Peekable<impl Iterator<Item = Range<u64>>>,
) -> impl Iterator<Item = (Range<u64>, bool)> + 'a {
    std::iter::from_fn(move || {
        while marked.next_if(|marked| marked.end <= range.start).is_some() {}
        let (edge, is_marked) = match marked.peek() {
            Some(marked) if marked.start <= range.start => (marked.end, true),
            Some(marked) => (marked.start, false),
            None => (range.end, false),
        };
        let part = range.start..edge.min(range.end);
        range.start = part.end;
        (!part.is_empty()).then_some((part, is_marked))
    })
}

fn number(offset: u64) -> u32 {
    u32::try_from(offset / BLOCK_SIZE).expect("no VMM gives a guest 16 TiB")
}

fn bytes_of(number: u32) -> Range<u64> {
    u64::from(number) * BLOCK_SIZE..u64::from(number + 1) * BLOCK_SIZE
}
