//! What this host offers: the guest's kernel and initramfs, and a VMM.

use std::path::PathBuf;
use std::sync::Arc;

use aenv_assets::{Asset, Assets, Kernel};
use aenv_settings::{ServerSettings, VmmChoice};
use aenv_vmm::{Kvm, Preference, Programs, Vmm};
use anyhow::ensure;

/// What a blank is booted from.
pub struct GuestImage {
    pub kernel: Kernel,
    pub initramfs: Asset,
}

impl GuestImage {
    /// Needs no network: after an upgrade, the initramfs is made again from what `setup` fetched.
    pub fn load(assets: &Assets) -> anyhow::Result<Self> {
        Ok(Self { kernel: assets.kernel()?, initramfs: assets.ensure_initramfs(&envd()?)? })
    }
}

pub fn envd() -> std::io::Result<PathBuf> {
    aenv_settings::sibling_program("aenv-envd")
}

pub fn probe_kvm(server: &ServerSettings) -> Kvm {
    aenv_vmm::probe_kvm(&server.assets)
}

/// The VMM to use, and why that one.
pub fn choose_vmm(server: &ServerSettings) -> aenv_vmm::Result<(Arc<dyn Vmm>, String)> {
    let mut programs = Programs::on_path();
    if let Ok(found) = Assets::new(&server.assets).firecracker() {
        (programs.firecracker, programs.jailer) = (Some(found.firecracker), Some(found.jailer));
    }
    let preference = match server.vmm {
        VmmChoice::Auto => Preference::Auto,
        VmmChoice::Firecracker => Preference::Firecracker,
        VmmChoice::Qemu => Preference::Qemu,
    };
    aenv_vmm::select(preference, &programs, &probe_kvm(server))
}

pub fn require_root(purpose: &str) -> anyhow::Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "{purpose} needs root; run it with sudo");
    Ok(())
}
