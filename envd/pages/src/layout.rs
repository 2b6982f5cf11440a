//! What the kernel says of itself in its `VMCOREINFO` note: Documentation/admin-guide/kdump/vmcoreinfo.rst.

use serde::{Deserialize, Serialize};

/// Where x86-64 maps the kernel's image.
const KERNEL_IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;

/// Where a guest keeps its records of pages. It holds from the boot on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The physical address of the kernel's top page table.
    pub top_table: u64,
    pub five_levels: bool,
    /// The virtual address of the array of records.
    pub records: u64,
    pub record_bytes: u16,
    /// The offset in a record of 32 bits that are `free_mark` in the first page of a free block.
    pub type_at: u16,
    pub free_mark: u32,
    /// The offset of 64 bits that then hold the logarithm of the block's pages.
    pub order_at: u16,
    /// The offset of a 32-bit count of references.
    pub references_at: u16,
    /// The offset of 64 bits whose lowest is set in the later pages of a large one.
    pub head_at: u16,
}

impl Layout {
    /// `None` if the note lacks something, as that of a kernel with another memory model would.
    pub fn from_vmcoreinfo(note: &str) -> Option<Self> {
        let text = |name: &str| note.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let address = |name| u64::from_str_radix(text(name)?, 16).ok();
        let number = |name| text(name)?.parse::<i64>().ok();
        let small = |name| text(name)?.parse::<u16>().ok();
        let in_image = address("SYMBOL(init_top_pgt)")?.checked_sub(KERNEL_IMAGE_BASE)?;
        Some(Self {
            top_table: in_image.checked_add_signed(number("NUMBER(phys_base)")?)?,
            five_levels: number("NUMBER(pgtable_l5_enabled)")? != 0,
            records: address("SYMBOL(vmemmap)")?,
            record_bytes: small("SIZE(page)")?,
            type_at: small("OFFSET(page._mapcount)")?,
            // It is printed with or without a sign, by the kernel's version.
            free_mark: number("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")? as u32,
            order_at: small("OFFSET(page.private)")?,
            references_at: small("OFFSET(page._refcount)")?,
            head_at: small("OFFSET(page.compound_head)")?,
        })
    }
}
