//! The checks of what runs guests and serves their disks.

use std::fs::File;
use std::path::Path;

use aenv_settings::{FrontEndChoice, ServerSettings, Settings};
use aenv_vmm::{Kind, Kvm};

use super::system::Distribution;
use super::{Finding, SETUP, read};
use crate::{host, pvm};

const PVM_SETTINGS: &str = "export AENV_PVM=true AENV_GUEST_KERNEL=/opt/pvm/vmlinux AENV_FIRECRACKER_DIR=/opt/pvm  # see docs/pvm.md";

pub fn kvm(server: &ServerSettings) -> Finding {
    match (server.guest.is_pvm, pvm::is_loaded(), host::probe_kvm(server)) {
        (true, _, Kvm::Works) => Finding::ok("it is PVM; only a boot can show that the guest kernel matches it"),
        (true, _, Kvm::Unusable { reason }) => Finding::failed(reason).mend("modprobe kvm_pvm"),
        (false, _, Kvm::Works) => Finding::ok("a guest runs on it"),
        (false, true, Kvm::Unusable { .. }) => Finding::limited(
            "it is PVM, which needs a guest kernel and a Firecracker of its own; guests are emulated, and slow",
        )
        .mend(PVM_SETTINGS),
        (false, false, Kvm::Unusable { reason }) => {
            without_kvm(&reason, &read("/proc/cpuinfo"), Path::new("/dev/kvm").exists())
        }
    }
}

fn without_kvm(reason: &str, cpuinfo: &str, has_device: bool) -> Finding {
    let detail = format!("{reason}; guests are emulated, and slow");
    let has = |flag: &str| cpuinfo.split_whitespace().any(|word| word == flag);
    match [("vmx", "kvm_intel"), ("svm", "kvm_amd")].into_iter().find(|(flag, _)| has(flag)) {
        Some(_) if has_device => Finding::limited(detail),
        Some((_, module)) => Finding::limited(detail).mend(format!("modprobe {module}")),
        None => Finding::limited(format!(
            "{detail}. The processor offers no virtualization: turn it on in the firmware or at your cloud, \
             or see docs/pvm.md"
        )),
    }
}

pub fn vmm(server: &ServerSettings) -> Finding {
    let finding = match host::choose_vmm(server) {
        Ok((vmm, reason)) if vmm.identity().kind == Kind::Firecracker => {
            return Finding::ok(format!("{}, because {reason}", vmm.identity()));
        }
        Ok((vmm, reason)) => Finding::limited(format!("{}, because {reason}", vmm.identity())),
        Err(error) => Finding::of_error(error),
    };
    if host::wants_stock_firecracker(server) {
        finding.mend(SETUP)
    } else if finding.detail.contains("QEMU is missing") {
        finding.mend(Distribution::of_host().install("qemu-system-x86", "qemu-system-x86"))
    } else {
        finding
    }
}

pub fn guest(server: &ServerSettings) -> Finding {
    match (host::kernel(server), host::envd()) {
        (Ok(kernel), Ok(envd)) => Finding::ok(format!("Linux {}, with {}", kernel.release, envd.display())),
        (Err(error @ aenv_assets::Error::Missing { .. }), _) => Finding::of_error(error).mend(SETUP),
        (Err(error), _) => Finding::of_error(error),
        (_, Err(error)) => Finding::of_error(error),
    }
}

pub fn opens(path: &str, module: &str) -> Finding {
    match File::options().read(true).write(true).open(path) {
        Ok(_) => Finding::ok(format!("{path} opens")),
        Err(error) => {
            Finding::failed(format!("cannot open {path}: {error}")).mend(format!("modprobe {module}"))
        }
    }
}

pub fn front_end(settings: &Settings) -> Finding {
    let output = match settings.command("aenv-blockd").and_then(|mut blockd| blockd.arg("probe").output()) {
        Ok(output) => output,
        Err(error) => return Finding::of_error(error),
    };
    let answer = String::from_utf8_lossy(&output.stdout).trim().replacen(": ", ", because ", 1);
    let finding = match output.status.success() {
        true if answer.starts_with("ublk") => return Finding::ok(answer),
        true => Finding::limited(answer),
        false => Finding::failed(String::from_utf8_lossy(&output.stderr).trim()),
    };
    if settings.front_end == FrontEndChoice::Fuse || !nix::unistd::geteuid().is_root() {
        return finding;
    }
    // The probe has tried `modprobe` already.
    let has_driver = Path::new("/dev/ublk-control").exists();
    finding.mend(match Distribution::of_host() {
        _ if read("/proc/sys/kernel/io_uring_disabled") == "2" => {
            "sysctl -w kernel.io_uring_disabled=1".into()
        }
        Distribution::Ubuntu(_) if !has_driver => "apt-get install linux-modules-extra-$(uname -r)".into(),
        other => other.newer_kernel(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_processor_decides_which_module_is_missing() {
        assert_eq!(without_kvm("no", "flags : fpu svm svm_lock", false).remedy, ["modprobe kvm_amd"]);
        assert_eq!(without_kvm("no", "flags : vmx", false).remedy, ["modprobe kvm_intel"]);
        let hopeless = without_kvm("no", "flags : fpu hypervisor", false);
        assert!(hopeless.remedy.is_empty() && hopeless.detail.contains("firmware"));
    }
}
