//! Firecracker and QEMU behind one interface, and the slots that they run in. Needs root.
//!
//! [`select`] picks the [`Vmm`] that works on this host. A [`SlotPool`] hands out [`Slot`]s: a network
//! namespace, a cgroup, a user and a folder for one VM. The VMM boots or restores a [`Vm`] in a slot, and the
//! slot's [`Guest`] is the only way to reach it.
//!
//! ```text
//! the blank:  take → boot → wait_ready → pause → save → release
//! a start:    take → restore → resume → init → connect …
//! a fork:     pause → save → (capture) → resume → set_clock, and a start for each child
//! a pause:    pause → save → (capture) → release
//! ```
//!
//! This crate never reads or writes the bytes of a disk or of guest memory. It is given paths that serve them.
//!
//! Nothing ends a VM when its values are dropped, so VMs outlive the server. A new server takes them back with
//! [`SlotPool::adopt`] and [`Vmm::adopt`].

mod console;
mod error;
mod exit;
mod firecracker;
mod guest;
mod jail;
mod limits;
mod machine;
mod probe;
mod process;
mod qemu;
mod regions;
mod select;
mod slot;
mod vm;

pub use aenv_envd_control::{
    AGENT_PORT, Activity, Drive, E2B_VERSION, Failure, FailureKind, Init, Report, RootDrive, Usage,
};

pub use crate::error::{Error, Result};
pub use crate::exit::{Cause, Exit};
pub use crate::firecracker::Firecracker;
pub use crate::guest::{Connection, Guest, GuestError};
pub use crate::limits::Limits;
pub use crate::machine::MAX_DRIVES;
pub use crate::probe::{Kvm, probe_kvm};
pub use crate::qemu::Qemu;
pub use crate::select::{Preference, Programs, select};
pub use crate::slot::cgroup::{missing_controllers, version as cgroup_version};
pub use crate::slot::{Slot, SlotPool};
pub use crate::vm::{
    Accelerator, BootSpec, Identity, Kind, Pages, RestoreSpec, Saved, Shape, Vm, VmHandle, Vmm,
};
