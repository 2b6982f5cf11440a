//! Finds the pages that a frozen Linux guest has free, so that a snapshot can leave them out.
//!
//! The balloon learns of free memory seconds late, and only in long runs, but a sandbox is saved just as its
//! command ends. So the host reads what a crash dumper reads: the kernel's record of each page (`struct page`),
//! which marks the first page of every free block and gives the block's size. The kernel publishes where those
//! records are and how they are laid out; envd passes that on as a [`Layout`].
//!
//! The guest is frozen, so the answer cannot go stale, but it may be frozen halfway through a change. Whatever
//! is in doubt counts as in use, which costs only space. A guest that lies damages only its own snapshot.

mod layout;
mod search;

pub use layout::Layout;
pub use search::{Memory, free_ranges};

pub const PAGE_BYTES: u64 = 4096;
