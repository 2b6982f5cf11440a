//! Hosts whose KVM is PVM, which needs no help from the processor and runs only guest kernels that were built for it.

use std::path::Path;
use std::sync::Arc;

use aenv_vmm::{BootSpec, Identity, RestoreSpec, Result, Slot, Vm, VmHandle, Vmm};
use async_trait::async_trait;

/// It cannot be loaded beside `kvm_intel` or `kvm_amd`, so `/dev/kvm` is then its own.
pub fn is_loaded() -> bool {
    Path::new("/sys/module/kvm_pvm").exists()
}

/// A VMM that says that it runs on PVM, so that memory saved here is never restored on ordinary KVM, nor the reverse.
pub struct OnPvm {
    vmm: Arc<dyn Vmm>,
    identity: Identity,
}

impl OnPvm {
    pub fn new(vmm: Arc<dyn Vmm>) -> Self {
        let plain = vmm.identity();
        Self {
            identity: Identity { cpu_model: format!("{} under PVM", plain.cpu_model), ..plain.clone() },
            vmm,
        }
    }
}

#[async_trait]
impl Vmm for OnPvm {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn boot(&self, slot: &Slot, spec: BootSpec) -> Result<Arc<dyn Vm>> {
        self.vmm.boot(slot, spec).await
    }

    async fn restore(&self, slot: &Slot, spec: RestoreSpec) -> Result<Arc<dyn Vm>> {
        self.vmm.restore(slot, spec).await
    }

    async fn adopt(&self, slot: &Slot, handle: VmHandle) -> Result<Arc<dyn Vm>> {
        self.vmm.adopt(slot, handle).await
    }
}
