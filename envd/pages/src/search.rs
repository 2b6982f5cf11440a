//! The search through a frozen guest's records of its pages.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Layout, PAGE_BYTES};

/// As on any PC, these physical addresses are kept for devices, and the rest of the memory lies above them.
const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;
/// Here Firecracker leaves another hole and QEMU does not, so no page from here on is ever taken to be free.
const END_OF_KNOWN_MAP: u64 = 256 << 30;
/// The largest free block has 2^10 pages. Blocks are aligned to their size.
const MAX_ORDER: u64 = 10;
const GROUP_PAGES: u64 = 1 << MAX_ORDER;

const ENTRY_PRESENT: u64 = 1;
const ENTRY_IS_LARGE_PAGE: u64 = 1 << 7;
const ENTRY_ADDRESS: u64 = 0x000f_ffff_ffff_f000;

/// A frozen guest's memory, by offset in its memory file.
pub trait Memory {
    fn size(&self) -> u64;

    /// Whether this page has been written since the restore. Records in other pages are not searched.
    fn was_written(&self, offset: u64) -> bool;

    /// Reads whole pages, or returns false if they are not at hand.
    fn read(&self, offset: u64, pages: &mut [u8]) -> bool;
}

/// The free blocks whose records have been written, as ascending ranges of the memory file.
pub fn free_ranges(layout: &Layout, memory: &impl Memory) -> Vec<Range<u64>> {
    let mut free: Vec<Range<u64>> = Vec::new();
    if !is_sound(layout) {
        return free;
    }
    let mut search = Search { layout, memory, tables: HashMap::new() };
    let record_bytes = usize::from(layout.record_bytes);
    let mut records = vec![0; GROUP_PAGES as usize * record_bytes];
    let groups = (0..memory.size()).step_by((GROUP_PAGES * PAGE_BYTES) as usize);
    for group in groups.take_while(|&group| physical(group) < END_OF_KNOWN_MAP) {
        if !search.read_records(physical(group) / PAGE_BYTES, &mut records) {
            continue;
        }
        let mut page = 0;
        while page < GROUP_PAGES {
            let Some(count) = free_pages_at(layout, &records[page as usize * record_bytes..], page) else {
                page += 1;
                continue;
            };
            let block = group + page * PAGE_BYTES..group + (page + count) * PAGE_BYTES;
            match free.last_mut() {
                _ if block.end > memory.size() => {}
                Some(last) if last.end == block.start => last.end = block.end,
                _ => free.push(block),
            }
            page += count;
        }
    }
    free
}

/// The layout is the guest's word, and must not be able to lead a read astray.
fn is_sound(layout: &Layout) -> bool {
    let Layout { record_bytes, type_at, order_at, references_at, head_at, .. } = *layout;
    let fields = [(type_at, 4), (order_at, 8), (references_at, 4), (head_at, 8)];
    [64, 128].contains(&record_bytes)
        && fields.iter().all(|&(at, length)| at <= record_bytes - length)
        && (layout.records | layout.top_table).is_multiple_of(PAGE_BYTES)
        && layout.free_mark != 0
}

/// How many pages are free from `page` of a group on, if a free block starts there. `records` start with its own.
fn free_pages_at(layout: &Layout, records: &[u8], page: u64) -> Option<u64> {
    if u32::from_le_bytes(field(records, layout.type_at)) != layout.free_mark {
        return None;
    }
    let order = u64::from_le_bytes(field(records, layout.order_at));
    let count = (order <= MAX_ORDER).then(|| 1 << order).filter(|&count| page.is_multiple_of(count))?;
    // The mark and the order are two stores. If the order is stale, it takes in a page that is in use.
    let is_unused = |record: &[u8]| {
        field(record, layout.references_at) == [0; 4] && field::<8>(record, layout.head_at)[0] & 1 == 0
    };
    records.chunks_exact(layout.record_bytes.into()).take(count as usize).all(is_unused).then_some(count)
}

fn field<const N: usize>(bytes: &[u8], at: u16) -> [u8; N] {
    *bytes[at.into()..].first_chunk().expect("the layout was checked")
}

struct Search<'a, M> {
    layout: &'a Layout,
    memory: &'a M,
    /// The page tables that have been read, by physical address.
    tables: HashMap<u64, Option<Vec<u8>>>,
}

impl<M: Memory> Search<'_, M> {
    /// Reads the records of a group of pages, with zeros for those that have not changed. False if none has.
    fn read_records(&mut self, first_page: u64, records: &mut [u8]) -> bool {
        let start = self.layout.records.wrapping_add(first_page * u64::from(self.layout.record_bytes));
        let offsets: Vec<_> = (0..records.len() as u64)
            .step_by(PAGE_BYTES as usize)
            .map(|at| self.translate(start.wrapping_add(at)).filter(|&at| self.memory.was_written(at)))
            .collect();
        if offsets.iter().all(Option::is_none) {
            return false;
        }
        let mut rest = records;
        offsets.chunk_by(|a, b| a.map(|at| at + PAGE_BYTES) == *b).all(|run| {
            let pages = rest.split_off_mut(..run.len() * PAGE_BYTES as usize).expect("one offset a page");
            match run[0] {
                Some(offset) => self.memory.read(offset, pages),
                None => {
                    pages.fill(0);
                    true
                }
            }
        })
    }

    /// From a virtual address of the kernel's to an offset in the memory file.
    fn translate(&mut self, address: u64) -> Option<u64> {
        let (memory, mut table) = (self.memory, self.layout.top_table);
        for level in (0..if self.layout.five_levels { 5 } else { 4 }).rev() {
            let read = || {
                let mut page = vec![0; PAGE_BYTES as usize];
                memory.read(offset(table, memory.size())?, &mut page).then_some(page)
            };
            let entries = self.tables.entry(table).or_insert_with(read).as_ref()?;
            let span = PAGE_BYTES << (9 * level);
            let entry = u64::from_le_bytes(entries.as_chunks().0[(address / span % 512) as usize]);
            if entry & ENTRY_PRESENT == 0 {
                return None;
            }
            table = entry & ENTRY_ADDRESS;
            if level == 0 || entry & ENTRY_IS_LARGE_PAGE != 0 {
                return offset(table - table % span + address % span, memory.size());
            }
        }
        None
    }
}

fn physical(offset: u64) -> u64 {
    if offset < DEVICE_HOLE.start { offset } else { offset - DEVICE_HOLE.start + DEVICE_HOLE.end }
}

fn offset(physical: u64, size: u64) -> Option<u64> {
    let above = || Some(physical.checked_sub(DEVICE_HOLE.end)? + DEVICE_HOLE.start);
    let offset = if physical < DEVICE_HOLE.start { Some(physical) } else { above() };
    offset.filter(|&offset| offset < size && physical < END_OF_KNOWN_MAP)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const NOTE: &str = "PAGESIZE=4096\nSYMBOL(vmemmap)=ffffea0000000000\nSIZE(page)=64\n\
        OFFSET(page._refcount)=52\nOFFSET(page._mapcount)=48\nOFFSET(page.private)=40\n\
        OFFSET(page.compound_head)=8\nNUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-268435456\n\
        NUMBER(phys_base)=-16777216\nSYMBOL(init_top_pgt)=ffffffff81001000\nNUMBER(pgtable_l5_enabled)=0\n";
    /// The first page above the hole.
    const HIGH_PAGE: u64 = 1 << 20;

    /// 4 GiB, of which the first 6 MiB are at hand. They hold the records of 128 MiB on each side of the hole.
    struct Guest(Vec<u8>);

    impl Guest {
        fn new() -> Self {
            let mut guest = Self(vec![0; 6 * MIB as usize]);
            guest.put(0x1000 + 468 * 8, 0x2001);
            guest.put(0x2000, 0x3001);
            guest.put(0x3000, (2 * MIB) | 0x81);
            guest.put(0x3000 + 32 * 8, (4 * MIB) | 0x81);
            guest
        }

        fn put(&mut self, at: u64, word: u64) {
            self.0[at as usize..][..8].copy_from_slice(&word.to_le_bytes());
        }

        fn set(&mut self, page: u64, at: u64, word: u64) {
            let record = page.checked_sub(HIGH_PAGE).map_or(2 * MIB + page * 64, |page| 4 * MIB + page * 64);
            self.put(record + at, word);
        }

        fn free(&mut self, page: u64, order: u64) {
            self.set(page, 40, order);
            self.set(page, 48, 0xf000_0000);
        }

        fn free_pages(&self, layout: Layout) -> Vec<(u64, u64)> {
            let pages = |range: Range<u64>| (range.start / PAGE_BYTES, range.end / PAGE_BYTES);
            free_ranges(&layout, self).into_iter().map(pages).collect()
        }
    }

    impl Memory for Guest {
        fn size(&self) -> u64 {
            4 << 30
        }

        fn was_written(&self, _: u64) -> bool {
            true
        }

        fn read(&self, offset: u64, pages: &mut [u8]) -> bool {
            let bytes = self.0.get(offset as usize..offset as usize + pages.len());
            bytes.map(|bytes| pages.copy_from_slice(bytes)).is_some()
        }
    }

    fn layout() -> Layout {
        Layout::from_vmcoreinfo(NOTE).unwrap()
    }

    #[test]
    fn blocks_are_found_on_both_sides_of_the_hole() {
        let mut guest = Guest::new();
        for (page, order) in [(7, 0), (8, 3), (2048, 10), (HIGH_PAGE + 4, 2)] {
            guest.free(page, order);
        }
        assert_eq!(guest.free_pages(layout()), [(7, 16), (2048, 3072), (786_436, 786_440)]);
    }

    #[test]
    fn a_block_in_doubt_is_in_use() {
        let mut guest = Guest::new();
        for (page, order) in [(0, 11), (6, 2), (16, 4), (32, 4), (64, u64::MAX)] {
            guest.free(page, order);
        }
        guest.set(31, 52, 1);
        guest.set(33, 8, 1);
        assert_eq!(guest.free_pages(layout()), []);
    }

    #[test]
    fn a_wrong_layout_finds_nothing() {
        let mut guest = Guest::new();
        guest.free(8, 3);
        for wrong in [
            Layout { order_at: 60, ..layout() },
            Layout { record_bytes: 0, ..layout() },
            Layout { free_mark: 0, ..layout() },
            Layout { top_table: !0xfff, ..layout() },
            Layout { records: !0xfff, ..layout() },
            Layout { five_levels: true, ..layout() },
        ] {
            assert_eq!(guest.free_pages(wrong), [], "{wrong:?}");
        }
        assert_eq!(Layout::from_vmcoreinfo(&NOTE.replace("vmemmap", "mem_map")), None);
    }
}
