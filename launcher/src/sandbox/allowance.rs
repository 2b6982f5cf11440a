//! What a sandbox may take of the node, where that is less than the node allows.

use std::num::NonZeroU64;

use aenv_settings::Containment;
use aenv_vmm::Limits;
use serde::{Deserialize, Serialize};

/// Rates are for a second.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub millicpus: Option<u32>,
    pub disk_bytes: Option<NonZeroU64>,
    pub disk_operations: Option<NonZeroU64>,
    pub network_bytes: Option<NonZeroU64>,
}

impl Allowance {
    /// It is worked out at each start of a VM, since the node may be another, or have other settings.
    pub fn on(self, node: &Containment) -> Self {
        let lower = |a: Option<NonZeroU64>, b| a.into_iter().chain(b).min();
        Self {
            millicpus: self.millicpus,
            disk_bytes: lower(self.disk_bytes, node.disk_rate),
            disk_operations: lower(self.disk_operations, node.disk_operations),
            network_bytes: lower(self.network_bytes, node.network_rate),
        }
    }

    pub(super) fn of_vm(self) -> Limits {
        Limits {
            millicpus: self.millicpus,
            disk_bytes: self.disk_bytes,
            disk_operations: self.disk_operations,
        }
    }
}
