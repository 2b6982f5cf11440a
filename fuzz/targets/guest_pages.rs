//! The search for a guest's free pages. An input is its kernel's note, a zero, and then patches to its memory:
//! the number of a word (2) and its value (8).

#![no_main]

use aenv_guest_pages::{Layout, Memory, PAGE_BYTES, free_ranges};

const NOTE: &str = "SYMBOL(vmemmap)=ffffea0000000000\nSIZE(page)=64\nOFFSET(page._refcount)=52\n\
    OFFSET(page._mapcount)=48\nOFFSET(page.private)=40\nOFFSET(page.compound_head)=8\n\
    NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-268435456\nNUMBER(phys_base)=-16777216\n\
    SYMBOL(init_top_pgt)=ffffffff81001000\nNUMBER(pgtable_l5_enabled)=0\n\0";
/// The memory repeats after so many bytes.
const PERIOD: usize = 8 * PAGE_BYTES as usize;
/// It ends within a group of pages.
const SIZE: u64 = 6 << 20;

struct Guest(Vec<u8>);

impl Memory for Guest {
    fn size(&self) -> u64 {
        SIZE
    }

    fn was_written(&self, offset: u64) -> bool {
        assert!(offset < SIZE);
        self.0[offset as usize % PERIOD + 4095] == 0
    }

    fn read(&self, offset: u64, pages: &mut [u8]) -> bool {
        assert!(offset.is_multiple_of(PAGE_BYTES) && offset + pages.len() as u64 <= SIZE);
        for (at, page) in (offset as usize..).step_by(4096).zip(pages.chunks_mut(4096)) {
            page.copy_from_slice(&self.0[at % PERIOD..][..4096]);
        }
        true
    }
}

/// Page tables that lead to one page of records, with a large page or without, and a free block in that.
fn seeds() -> [Vec<u8>; 2] {
    [0x4001, 0x20_0081].map(|entry| {
        let tables = [(0x1000 + 468 * 8, 0x2001), (0x2000, 0x3001), (0x3000, entry), (0x4000, 0x5001)];
        let words = tables.into_iter().chain([(0x5000 + 40, 3), (0x5000 + 48, 0xf000_0000)]);
        let patch = |(at, word): (u16, u64)| [&(at / 8).to_le_bytes()[..], &word.to_le_bytes()].concat();
        NOTE.bytes().chain(words.flat_map(patch)).collect()
    })
}

libfuzzer_sys::fuzz_target!(init: aenv_fuzz::sow(seeds()), |input: &[u8]| {
    let Some(end) = input.iter().position(|&byte| byte == 0) else { return };
    let Some(layout) = Layout::from_vmcoreinfo(&String::from_utf8_lossy(&input[..end])) else { return };
    let mut guest = Guest(vec![0; PERIOD]);
    for [low, high, word @ ..] in input[end + 1..].as_chunks::<10>().0 {
        guest.0[usize::from(u16::from_le_bytes([*low, *high])) * 8 % PERIOD..][..8].copy_from_slice(word);
    }
    let edges = free_ranges(&layout, &guest).into_iter().flat_map(|range| [range.start, range.end]);
    assert!(edges.chain([SIZE + 1]).is_sorted_by(|a, b| a < b));
});
