//! Taking a stopped guest's changed memory straight from its VMM's process.
//!
//! The VMM maps the memory file privately, so a page that it has written is an anonymous copy, and
//! `/proc/PID/pagemap` tells those from the file's own. That needs no help from the VMM. The set only grows
//! while the process lives; pages that have not changed since the last capture are dropped when stored.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use aenv_overlaybd::BLOCK_SIZE;

use crate::{BLOCK, Error, Result, Volume};

// Bits of a pagemap entry: Documentation/admin-guide/mm/pagemap.rst.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const ENTRIES_PER_READ: u64 = 16 << 10;
const PAGES_PER_COPY: usize = 256;

#[derive(Debug, PartialEq, Eq)]
struct Mapping {
    address: u64,
    length: u64,
    file_offset: u64,
}

/// Writes to `sink` the pages that process `pid` has changed in its private mappings of the file with this
/// inode number, and returns how many bytes that was. The process must not be changing them. It blocks.
pub fn copy_private_pages(pid: u32, inode: u64, sink: &Volume) -> Result<u64> {
    let path = |name| format!("/proc/{pid}/{name}");
    let maps = fs::read(path("maps")).map_err(Error::io(path("maps")))?;
    let mappings: Vec<_> =
        String::from_utf8_lossy(&maps).lines().filter_map(|line| parse(line, inode)).collect();
    let mapped = mappings.iter().map(|mapping| mapping.length).sum();
    // Anything else would silently give a snapshot with pages missing.
    if mapped != sink.size() || mappings.iter().any(|mapping| mapping.file_offset + mapping.length > mapped) {
        return Err(Error::NotMapped { pid, mapped, size: sink.size() });
    }

    let pagemap = File::open(path("pagemap")).map_err(Error::io(path("pagemap")))?;
    let memory = File::open(path("mem")).map_err(Error::io(path("mem")))?;
    let (top, mut copied) = (sink.top()?, 0);
    let (mut entries, mut pages) = (vec![[0; 8]; ENTRIES_PER_READ as usize], vec![0; PAGES_PER_COPY * BLOCK]);
    for Mapping { address, length, file_offset } in mappings {
        for start in (0..length).step_by(ENTRIES_PER_READ as usize * BLOCK) {
            let entries = &mut entries[..((length - start) / BLOCK_SIZE).min(ENTRIES_PER_READ) as usize];
            let position = (address + start) / BLOCK_SIZE * 8;
            pagemap
                .read_exact_at(entries.as_flattened_mut(), position)
                .map_err(Error::io(path("pagemap")))?;
            let mut at = start;
            for run in entries
                .chunk_by(|a, b| is_private(a) == is_private(b))
                .flat_map(|run| run.chunks(PAGES_PER_COPY))
            {
                let pages = &mut pages[..run.len() * BLOCK];
                if is_private(&run[0]) {
                    memory
                        .read_exact_at(pages, address + at)
                        .map_err(|error| Error::io(path("mem"))(error))?;
                    top.write(file_offset + at, pages)?;
                    copied += pages.len() as u64;
                }
                at += pages.len() as u64;
            }
        }
    }
    Ok(copied)
}

fn is_private(entry: &[u8; 8]) -> bool {
    let entry = u64::from_le_bytes(*entry);
    entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0
}

/// A line reads `7f00-7f80 rw-p 00000000 00:2a 1234 /path`.
fn parse(line: &str, inode: u64) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (range, permissions, offset) = (fields.next()?, fields.next()?, fields.next()?);
    if fields.nth(1)?.parse() != Ok(inode) || !permissions.ends_with('p') {
        return None;
    }
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = range.split_once('-')?;
    Some(Mapping { address: hex(start)?, length: hex(end)? - hex(start)?, file_offset: hex(offset)? })
}
