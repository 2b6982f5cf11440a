//! The server's settings for a guest kernel and a VMM other than those that `setup` fetches, as PVM needs.

use std::path::PathBuf;

use crate::{SettingsError, VmmChoice, file, invalid, path};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct GuestArgs {
    /// Run guests on this host's PVM. It needs --guest-kernel and --firecracker-dir [default: false]
    #[arg(long, global = true, env = "AENV_PVM", value_name = "BOOL")]
    pvm: Option<bool>,
    /// An uncompressed kernel (vmlinux) for guests [default: Debian's, which setup fetches]
    #[arg(long, global = true, env = "AENV_GUEST_KERNEL", value_name = "FILE")]
    guest_kernel: Option<PathBuf>,
    /// That kernel's lib/modules/RELEASE [default: none; its drivers are built in]
    #[arg(long, global = true, env = "AENV_GUEST_MODULES", value_name = "DIR")]
    guest_modules: Option<PathBuf>,
    /// A folder with the programs firecracker and jailer [default: those on PATH, else those that setup fetches]
    #[arg(long, global = true, env = "AENV_FIRECRACKER_DIR", value_name = "DIR")]
    firecracker_dir: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Guest {
    /// If so, there is a kernel and a Firecracker.
    pub is_pvm: bool,
    pub kernel: Option<PathBuf>,
    pub modules: Option<PathBuf>,
    pub firecracker_dir: Option<PathBuf>,
}

impl GuestArgs {
    pub(crate) fn resolve(&self, file: file::Values, vmm: VmmChoice) -> Result<Guest, SettingsError> {
        let guest = Guest {
            is_pvm: self.pvm.or(file.pvm).unwrap_or_default(),
            kernel: path(&self.guest_kernel, file.guest_kernel)?,
            modules: path(&self.guest_modules, file.guest_modules)?,
            firecracker_dir: path(&self.firecracker_dir, file.firecracker_dir)?,
        };
        if guest.modules.is_some() && guest.kernel.is_none() {
            return Err(invalid("guest-modules", "it goes with --guest-kernel"));
        }
        if guest.is_pvm && (guest.kernel.is_none() || guest.firecracker_dir.is_none()) {
            return Err(invalid(
                "pvm",
                "it needs a --guest-kernel and a --firecracker-dir that were built for PVM",
            ));
        }
        if guest.is_pvm && vmm == VmmChoice::Qemu {
            return Err(invalid("pvm", "it works only with Firecracker, and --vmm is qemu"));
        }
        Ok(guest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pvm_needs_its_kernel_and_its_firecracker() {
        let resolve = |text: &str, vmm| {
            GuestArgs::default().resolve(file::parse(text.as_bytes(), "/etc/a.toml".as_ref())?, vmm)
        };
        let whole = "pvm = true\nguest_kernel = 'vmlinux'\nfirecracker_dir = '/opt'";
        assert_eq!(resolve(whole, VmmChoice::Auto).unwrap().kernel.unwrap().to_str(), Some("/etc/vmlinux"));
        for (text, vmm, cause) in [
            ("pvm = true\nguest_kernel = 'k'", VmmChoice::Auto, "--firecracker-dir"),
            ("guest_modules = 'm'", VmmChoice::Auto, "--guest-kernel"),
            (whole, VmmChoice::Qemu, "--vmm"),
        ] {
            let message = resolve(text, vmm).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
