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

use aenv_guest_pages::{Layout, free_ranges};
use aenv_overlaybd::{BLOCK_SIZE, BlockState, Extent};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use self::process::{Page, Process};
use crate::{BLOCK, Result, Volume, WriteGuard};

const PAGES_PER_READ: usize = 256;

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

    let mut copy = Copy {
        process: &process,
        top: sink.top()?,
        seed,
        next: Vec::with_capacity(known.len()),
        to_read: Vec::new(),
        buffer: vec![0; PAGES_PER_READ * BLOCK],
        data: Vec::new(),
        zeros: Vec::new(),
        copied: Copied::default(),
    };
    let (mut known, mut free) = (known.into_iter().peekable(), free.into_iter().peekable());
    for (run, page) in process.runs() {
        for (part, is_free) in split(run, &mut free) {
            let numbers = number(part.start)..number(part.end);
            let mut take = |end| known.next_if(|&(number, _)| number < end);
            match if is_free { Page::Discarded } else { page } {
                Page::Discarded => {
                    while take(numbers.end).is_some() {}
                    copy.zeros.push(part);
                }
                // One that was private and is no longer went to the balloon, so its bytes are of no use.
                Page::File { .. } => {
                    while let Some((number, _)) = take(numbers.end) {
                        copy.zeros.push(bytes_of(number));
                    }
                }
                Page::Private { may_have_changed } => {
                    for number in numbers {
                        match take(number + 1) {
                            Some(unchanged) if !may_have_changed => copy.next.push(unchanged),
                            before => copy.want(number, before.map(|(_, print)| print))?,
                        }
                    }
                }
            }
        }
    }
    let (copied, pages) = copy.finish(sink)?;
    process.forget_writes();
    *fingerprints = Fingerprints { seed, pages };
    Ok(copied)
}

struct Copy<'a> {
    process: &'a Process,
    top: WriteGuard,
    seed: u64,
    next: Vec<(u32, Fingerprint)>,
    /// Consecutive pages, each with its last fingerprint.
    to_read: Vec<(u32, Option<Fingerprint>)>,
    buffer: Vec<u8>,
    /// Written to the delta's data file, and not yet visible.
    data: Vec<Extent<BlockState>>,
    zeros: Vec<Range<u64>>,
    copied: Copied,
}

impl Copy<'_> {
    fn want(&mut self, number: u32, before: Option<Fingerprint>) -> Result<()> {
        let follows = self.to_read.last().is_some_and(|&(last, _)| last + 1 == number);
        if !follows || self.to_read.len() == PAGES_PER_READ {
            self.read()?;
        }
        self.to_read.push((number, before));
        Ok(())
    }

    fn read(&mut self) -> Result<()> {
        let Some(&(first, _)) = self.to_read.first() else { return Ok(()) };
        let (start, buffer) = (bytes_of(first).start, &mut self.buffer[..self.to_read.len() * BLOCK]);
        self.process.read_exact(start, buffer)?;
        self.copied.bytes_read += buffer.len() as u64;

        let mut changed = Vec::new();
        for ((number, before), page) in self.to_read.drain(..).zip(buffer.chunks_exact(BLOCK)) {
            let print = xxh3_128_with_seed(page, self.seed).to_le_bytes();
            self.next.push((number, print));
            if before == Some(print) {
                continue;
            }
            if page == [0; BLOCK] {
                self.zeros.push(bytes_of(number));
            } else {
                let start = bytes_of(number).start;
                Extent { start, length: BLOCK_SIZE, value: BlockState::Data }.append_to(&mut changed);
            }
        }
        for run in changed {
            self.top.stage(run.start, &buffer[(run.start - start) as usize..][..run.length as usize])?;
            self.copied.bytes_written += run.length;
            run.append_to(&mut self.data);
        }
        Ok(())
    }

    fn finish(mut self, sink: &Volume) -> Result<(Copied, Vec<(u32, Fingerprint)>)> {
        self.read()?;
        // Most of what is free was zeros already, and is not worth an entry in every delta.
        let (layers, mut zeros) = (sink.layers(), Vec::new());
        self.zeros.sort_unstable_by_key(|range| range.start);
        for Range { start, end } in self.zeros {
            Extent { start, length: end - start, value: BlockState::Zero }.append_to(&mut zeros);
        }
        self.data.extend(zeros.into_iter().filter(|run| layers.has_data(run.start..run.end())));
        self.top.commit(&self.data)?;
        self.next.sort_unstable_by_key(|&(number, _)| number);
        self.next.shrink_to_fit();
        Ok((self.copied, self.next))
    }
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
