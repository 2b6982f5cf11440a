//! The interface that both VMMs stand behind.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Exit, Limits, Result, Slot};

/// A kind of VMM, as installed on this host.
///
/// A boot or restore that fails leaves no process. If its future is dropped, releasing the slot ends whatever
/// it had started. Either way a slot is for one attempt only.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// A saved VM can be restored only by a VMM whose identity is equal.
    fn identity(&self) -> &Identity;

    /// Does ahead of time what it can of a boot or a restore in this slot. Neither needs it.
    async fn prepare(&self, _slot: &Slot) -> Result<()> {
        Ok(())
    }

    /// Starts a kernel, with placeholders for the root drive and four more. Returns a running VM.
    async fn boot(&self, slot: &Slot, spec: BootSpec) -> Result<Arc<dyn Vm>>;

    /// Loads a saved VM. Returns it frozen: it runs no instruction until [`Vm::resume`].
    async fn restore(&self, slot: &Slot, spec: RestoreSpec) -> Result<Arc<dyn Vm>>;

    /// Takes back a VM that an earlier server started, frozen or running as it was left.
    /// Fails with [`Error::Gone`](crate::Error::Gone) if it has ended since.
    async fn adopt(&self, slot: &Slot, handle: VmHandle) -> Result<Arc<dyn Vm>>;
}

/// One VMM process. The caller must not overlap `pause`, `resume` and `save`.
#[async_trait]
pub trait Vm: Send + Sync {
    fn handle(&self) -> VmHandle;

    /// Freezes the guest, if it is not frozen already.
    async fn pause(&self) -> Result<()>;

    /// Thaws the guest, if it is frozen.
    async fn resume(&self) -> Result<()>;

    /// Saves a frozen guest, which stays frozen. It can be resumed and saved again any number of times.
    /// All writes that the guest saw complete have been made to its drive, but perhaps not flushed.
    async fn save(&self) -> Result<Saved>;

    /// The bytes of the host's memory that ending this VM would free: the pages that it has written, the VMM's
    /// own and their page tables. Clean pages of the memory file are shared, and the host can drop them.
    /// It reads the kernel's counters, so its cost does not grow with the VM. Zero once the VM has ended.
    fn memory_use(&self) -> u64;

    /// Returns if the VMM still takes requests. It may overlap any other call.
    async fn ping(&self) -> Result<()>;

    /// Sends `SIGKILL` and returns at once.
    fn kill(&self);

    /// Waits until the process has ended and closed its files. Any number of callers may wait, at any time.
    async fn wait(&self) -> Exit;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Firecracker,
    Qemu,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "Firecracker",
            Self::Qemu => "QEMU",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

/// All that a saved VM depends on, apart from its own memory and drives.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub kind: Kind,
    pub version: String,
    pub accelerator: Accelerator,
    /// The host's. An emulated guest depends on it too, for the rate of its clock.
    pub cpu_model: String,
    /// Which devices aenv gives a VM, and how it starts the kernel.
    pub machine_revision: u32,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, version, accelerator, cpu_model, machine_revision } = self;
        let how = if *accelerator == Accelerator::Kvm { "with KVM" } else { "emulating" };
        write!(f, "{kind} {version} {how} on {cpu_model}, machine revision {machine_revision}")
    }
}

/// The size of a VM. It is fixed at boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub cpus: u32,
    pub memory_mib: u32,
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self { cpus: 2, memory_mib: 1024 }
    }
}

#[derive(Debug, Clone)]
pub struct BootSpec {
    /// The uncompressed ELF image, `vmlinux`, for either VMM.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub shape: Shape,
    /// As in [`RestoreSpec`], and all zeros.
    pub memory_file: PathBuf,
    /// A writable file of the same length, for [`Pages::WrittenToSink`].
    pub memory_sink: PathBuf,
}

/// The modes of regular files must let any user open them; the folders above them need not.
#[derive(Debug, Clone)]
pub struct RestoreSpec {
    pub shape: Shape,
    /// From [`Saved::state`].
    pub state: Vec<u8>,
    /// The guest's memory, exactly as long as it. It is mapped privately and never written.
    pub memory_file: PathBuf,
    /// Block devices or regular files, the root first. At most [`MAX_DRIVES`](crate::MAX_DRIVES).
    pub drives: Vec<PathBuf>,
    /// How many of them the saved VM had. For the others it had placeholders, so the guest must be told of the
    /// change. QEMU does that by truncating each to the length that it already has.
    pub known_drives: usize,
    /// They replace those that the saved VM had.
    pub limits: Limits,
}

/// A frozen VM, less its drives.
#[derive(Debug, Clone)]
pub struct Saved {
    /// The state of the CPUs and devices, in the VMM's own format.
    pub state: Vec<u8>,
    pub pages: Pages,
}

/// Where the memory pages are that may have changed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Pages {
    /// Those since the previous save, or since the boot, have been written to the sink, and will not be written
    /// again. Only a VM that was booted is saved this way.
    WrittenToSink,
    /// All since the start are the anonymous pages at these addresses of this process, where it mapped the memory
    /// file, in the file's order. Copy them before the VM is resumed or ended.
    PrivateInProcess { pid: u32, regions: Vec<Range<u64>> },
}

/// Names a VMM process until the host reboots, even if its ID is used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmHandle {
    pub pid: u32,
    /// In clock ticks since the host booted.
    pub start_time: u64,
}
