//! What this host offers: the guest's kernel and initramfs, and a VMM.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aenv_assets::{Asset, Assets, Kernel};
use aenv_settings::{ServerSettings, VmmChoice};
use aenv_vmm::{Kvm, Preference, Programs, Vmm};
use anyhow::{Context, ensure};

use crate::pvm::{self, OnPvm};

/// What a blank is booted from.
pub struct GuestImage {
    pub kernel: Kernel,
    pub initramfs: Asset,
}

impl GuestImage {
    /// Needs no network: after an upgrade, the initramfs is made again from what `setup` fetched.
    pub fn load(server: &ServerSettings) -> anyhow::Result<Self> {
        let kernel = kernel(server)?;
        Ok(Self { initramfs: Assets::new(&server.assets).ensure_initramfs_for(&kernel, &envd()?)?, kernel })
    }
}

pub fn kernel(server: &ServerSettings) -> aenv_assets::Result<Kernel> {
    let stock = Assets::new(&server.assets).kernel()?;
    match &server.guest.kernel {
        Some(own) => stock.replaced_by(own, server.guest.modules.as_deref()),
        None => Ok(stock),
    }
}

pub fn envd() -> std::io::Result<PathBuf> {
    aenv_settings::sibling_program("aenv-envd")
}

pub fn probe_kvm(server: &ServerSettings) -> Kvm {
    // A probe that runs out of time takes long, and is not kept on disk.
    static VERDICT: OnceLock<Kvm> = OnceLock::new();
    match (server.guest.is_pvm, pvm::is_loaded()) {
        (false, _) => VERDICT.get_or_init(|| aenv_vmm::probe_kvm(&server.assets)).clone(),
        // The probe's guest is not one that PVM runs at speed.
        (true, true) => Kvm::Works,
        (true, false) => {
            Kvm::Unusable { reason: "--pvm is set, and the module kvm_pvm is not loaded".into() }
        }
    }
}

pub fn wants_stock_firecracker(server: &ServerSettings) -> bool {
    server.vmm != VmmChoice::Qemu && server.guest.firecracker_dir.is_none() && probe_kvm(server) == Kvm::Works
}

/// The VMM to use, and why that one.
pub fn choose_vmm(server: &ServerSettings) -> anyhow::Result<(Arc<dyn Vmm>, String)> {
    let mut programs = Programs::on_path();
    if let Some(folder) = &server.guest.firecracker_dir {
        let find = |name| {
            let path = Some(folder.join(name)).filter(|path| path.is_file());
            path.with_context(|| {
                format!("--firecracker-dir names {}, which has no `{name}`", folder.display())
            })
        };
        (programs.firecracker, programs.jailer) = (Some(find("firecracker")?), Some(find("jailer")?));
    } else if let Ok(found) = Assets::new(&server.assets).firecracker() {
        (programs.firecracker, programs.jailer) = (Some(found.firecracker), Some(found.jailer));
    }
    let preference = match server.vmm {
        VmmChoice::Auto if !server.guest.is_pvm => Preference::Auto,
        VmmChoice::Auto | VmmChoice::Firecracker => Preference::Firecracker,
        VmmChoice::Qemu => Preference::Qemu,
    };
    let (vmm, reason) = aenv_vmm::select(preference, &programs, &probe_kvm(server))?;
    if server.guest.is_pvm {
        return Ok((Arc::new(OnPvm::new(vmm)), "the settings ask for PVM".into()));
    }
    Ok((vmm, reason))
}

pub fn require_root(purpose: &str) -> anyhow::Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "{purpose} needs root; run it with sudo");
    Ok(())
}
