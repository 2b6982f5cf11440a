//! Chooses the VMM for this host.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Accelerator, Error, Firecracker, Kvm, Qemu, Result, Vmm};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preference {
    /// Firecracker where it can run, and QEMU elsewhere.
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

impl FromStr for Preference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "firecracker" => Ok(Self::Firecracker),
            "qemu" => Ok(Self::Qemu),
            _ => Err(format!("'{text}' is none of auto, firecracker and qemu")),
        }
    }
}

/// Where the VMMs are installed, if they are.
#[derive(Debug, Clone, Default)]
pub struct Programs {
    pub firecracker: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
}

impl Programs {
    /// Those that `PATH` leads to.
    pub fn on_path() -> Self {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let find = |name: &str| {
            let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
            folders.map(|folder| folder.join(name)).find(|program| Path::is_file(program))
        };
        Self { firecracker: find("firecracker"), jailer: find("jailer"), qemu: find("qemu-system-x86_64") }
    }
}

/// Returns the VMM to use, and a phrase that says why. `kvm` is from [`probe_kvm`](crate::probe_kvm). Blocks.
pub fn select(preference: Preference, programs: &Programs, kvm: &Kvm) -> Result<(Arc<dyn Vmm>, String)> {
    let (accelerator, about_kvm) = match kvm {
        Kvm::Works => (Accelerator::Kvm, "KVM works"),
        Kvm::Unusable { reason } => (Accelerator::Tcg, reason.as_str()),
    };
    let reason = match (preference, kvm, programs.firecracker.clone().zip(programs.jailer.clone())) {
        (Preference::Qemu, ..) => format!("QEMU was asked for, and {about_kvm}"),
        (_, Kvm::Works, Some((firecracker, jailer))) => {
            return Ok((Arc::new(Firecracker::new(firecracker, jailer)?), about_kvm.into()));
        }
        (_, Kvm::Works, None) => {
            "Firecracker or its jailer is missing, which `aenv-server setup` fetches".into()
        }
        (_, Kvm::Unusable { .. }, _) => about_kvm.into(),
    };
    if preference == Preference::Firecracker {
        return Err(Error::Unavailable(format!("Firecracker was asked for, but {reason}")));
    }
    let qemu = programs.qemu.clone().ok_or_else(|| {
        Error::Unavailable(format!("{reason}; and QEMU is missing: install the package qemu-system-x86"))
    })?;
    Ok((Arc::new(Qemu::new(qemu, accelerator)?), reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_cause() {
        let broken = Kvm::Unusable { reason: "no KVM".into() };
        for (preference, kvm, expected) in [
            (Preference::Firecracker, &broken, "Firecracker was asked for, but no KVM"),
            (Preference::Firecracker, &Kvm::Works, "aenv-server setup"),
            (Preference::Auto, &broken, "no KVM; and QEMU is missing"),
        ] {
            let error = select(preference, &Programs::default(), kvm).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
