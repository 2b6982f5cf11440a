//! A guest's memory as `/proc` shows it in its VMM: Documentation/admin-guide/mm/pagemap.rst.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use aenv_guest_pages::Memory;
use aenv_overlaybd::{BLOCK_SIZE, Extent, Sliceable, overlapping};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::ProcessMemory;
use crate::{BLOCK, Error, Result};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const SOFT_DIRTY: u64 = 1 << 55;
const ENTRIES_PER_READ: usize = 16 << 10;

/// A kernel without the bit shows every page as clean, so it is tried on one that has just been written.
static HAS_SOFT_DIRTY: LazyLock<bool> = LazyLock::new(|| {
    let mut entry = [0; 8];
    let position = std::hint::black_box(&mut entry).as_ptr().addr() as u64 / BLOCK_SIZE * 8;
    let read =
        File::open("/proc/self/pagemap").and_then(|pagemap| pagemap.read_exact_at(&mut entry, position));
    read.is_ok() && u64::from_le_bytes(entry) & SOFT_DIRTY != 0
});

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Page {
    /// As the memory file has it.
    File { is_mapped: bool },
    /// Zeros. Firecracker maps anonymous memory over what the balloon is given.
    Discarded,
    /// The process's own, and perhaps written since the last capture.
    Private { may_have_changed: bool },
}

impl Sliceable for Page {
    fn skip(self, _: u64) -> Self {
        self
    }
}

impl Page {
    fn of(entry: u64, is_anonymous: bool, has_soft_dirty: bool) -> Self {
        if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 {
            // A page can lose the bit when the kernel merges it with an equal one.
            let is_clean = has_soft_dirty && entry & (SOFT_DIRTY | EXCLUSIVE) == EXCLUSIVE;
            Self::Private { may_have_changed: !is_clean }
        } else if is_anonymous {
            Self::Discarded
        } else {
            Self::File { is_mapped: entry & PRESENT != 0 }
        }
    }
}

/// Its methods take offsets in the memory file.
pub struct Process {
    pid: u32,
    regions: Vec<Range<u64>>,
    /// All of the memory, in order.
    pages: Vec<Extent<Page>>,
}

impl Process {
    pub fn inspect(source: &ProcessMemory, size: u64) -> Result<Self> {
        let ProcessMemory { pid, ref regions, inode, .. } = *source;
        let (maps, pagemap) = (format!("/proc/{pid}/maps"), format!("/proc/{pid}/pagemap"));
        let maps = fs::read(&maps).map_err(Error::io(maps))?;
        let mappings: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(Mapping::parse).collect();
        let parts = parts_of(regions, &mappings, inode);
        let mapped = parts.iter().map(|(addresses, _)| addresses.end - addresses.start).sum();
        // Anything else would silently give a snapshot with pages missing.
        if mapped != size
            || regions.iter().map(|region| region.end.saturating_sub(region.start)).sum::<u64>() != size
        {
            return Err(Error::NotMapped { pid, mapped, size });
        }
        let pages =
            File::open(&pagemap).and_then(|file| classify(&file, &parts)).map_err(Error::io(pagemap))?;
        Ok(Self { pid, regions: regions.to_vec(), pages })
    }

    pub fn runs(&self) -> impl Iterator<Item = (Range<u64>, Page)> {
        self.pages.iter().map(|run| (run.start..run.end(), run.value))
    }

    pub fn read_exact(&self, mut offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (mut remote, mut left) = (Vec::new(), buffer.len() as u64);
        for region in &self.regions {
            let skipped = offset.min(region.end - region.start);
            let length = left.min(region.end - region.start - skipped);
            remote.push(RemoteIoVec { base: (region.start + skipped) as usize, len: length as usize });
            (offset, left) = (offset - skipped, left - length);
        }
        let (wanted, pid) = (buffer.len(), Pid::from_raw(self.pid.cast_signed()));
        match process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote) {
            Ok(length) if length == wanted => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(errno) => Err(errno.into()),
        }
        .map_err(|error| Error::io(format!("/proc/{pid}/mem"))(error))
    }

    /// Makes all pages count as unchanged, where the kernel can. If it fails, they are merely read again.
    pub fn forget_writes(&self) {
        if *HAS_SOFT_DIRTY {
            let _ = fs::write(format!("/proc/{}/clear_refs", self.pid), "4");
        }
    }

    fn pages_in(&self, offset: u64, length: usize) -> impl Iterator<Item = Page> {
        overlapping(&self.pages, offset, offset + length as u64).map(|run| run.value)
    }
}

impl Memory for Process {
    fn size(&self) -> u64 {
        self.pages.last().map_or(0, Extent::end)
    }

    fn was_written(&self, offset: u64) -> bool {
        self.pages_in(offset, BLOCK).any(|page| matches!(page, Page::Private { .. }))
    }

    /// A page that is not mapped might have to be fetched, while the guest is frozen.
    fn read(&self, offset: u64, pages: &mut [u8]) -> bool {
        self.pages_in(offset, pages.len()).all(|page| page != Page::File { is_mapped: false })
            && self.read_exact(offset, pages).is_ok()
    }
}

struct Mapping {
    addresses: Range<u64>,
    file_offset: u64,
    /// Zero for anonymous memory.
    inode: u64,
}

impl Mapping {
    /// A line reads `7f00-7f80 rw-p 00000000 00:2a 1234 /path`. Shared mappings are left out.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        let (range, permissions, offset) = (fields.next()?, fields.next()?, fields.next()?);
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = range.split_once('-')?;
        let (file_offset, inode) = (hex(offset)?, fields.nth(1)?.parse().ok()?);
        permissions.ends_with('p').then_some(Self { addresses: hex(start)?..hex(end)?, file_offset, inode })
    }
}

/// The parts of the regions that map the file at the right offset or are anonymous, and which they are.
fn parts_of(regions: &[Range<u64>], mappings: &[Mapping], inode: u64) -> Vec<(Range<u64>, bool)> {
    let (mut parts, mut region_offset) = (Vec::new(), 0);
    for region in regions {
        for mapping in mappings {
            let part = region.start.max(mapping.addresses.start)..region.end.min(mapping.addresses.end);
            let is_in_place = || {
                mapping.file_offset + (part.start - mapping.addresses.start)
                    == region_offset + (part.start - region.start)
            };
            if !part.is_empty() && (mapping.inode == 0 || mapping.inode == inode && is_in_place()) {
                parts.push((part, mapping.inode == 0));
            }
        }
        region_offset += region.end.saturating_sub(region.start);
    }
    parts
}

fn classify(pagemap: &File, parts: &[(Range<u64>, bool)]) -> io::Result<Vec<Extent<Page>>> {
    let (mut pages, mut start, has_soft_dirty) = (Vec::new(), 0, *HAS_SOFT_DIRTY);
    let mut entries = vec![[0; 8]; ENTRIES_PER_READ];
    for (addresses, is_anonymous) in parts {
        for address in addresses.clone().step_by(ENTRIES_PER_READ * BLOCK) {
            let entries = &mut entries[..ENTRIES_PER_READ.min((addresses.end - address) as usize / BLOCK)];
            pagemap.read_exact_at(entries.as_flattened_mut(), address / BLOCK_SIZE * 8)?;
            for run in entries.chunk_by(|a, b| a == b) {
                let value = Page::of(u64::from_le_bytes(run[0]), *is_anonymous, has_soft_dirty);
                let length = (run.len() * BLOCK) as u64;
                Extent { start, length, value }.append_to(&mut pages);
                start += length;
            }
        }
    }
    Ok(pages)
}
