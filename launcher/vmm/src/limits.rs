//! What one VM may take of the host.

use std::num::NonZeroU64;

use crate::Shape;

/// What a VMM may use for its devices, besides its guest's CPUs, in thousandths of a CPU.
const OWN_MILLICPUS: u32 = 500;
/// What it may hold besides its guest's memory and the page tables of that. The emulator takes half of this.
const OWN_MEMORY: u64 = 320 << 20;

/// What is absent is not limited, beyond what the VM's shape allows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    /// For the whole VMM, in thousandths of a CPU.
    pub millicpus: Option<u32>,
    /// Reads and writes together, a second, for each drive.
    pub disk_bytes: Option<NonZeroU64>,
    pub disk_operations: Option<NonZeroU64>,
}

impl Limits {
    pub(crate) fn millicpus(self, shape: Shape) -> u32 {
        let most = shape.cpus * 1000 + OWN_MILLICPUS;
        self.millicpus.map_or(most, |wanted| wanted.min(most))
    }

    pub(crate) fn memory_bytes(shape: Shape) -> u64 {
        shape.memory_bytes() + shape.memory_bytes() / 64 + OWN_MEMORY
    }
}
