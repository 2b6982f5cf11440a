//! What a VM looks like from inside, whichever VMM runs it.

use std::path::Path;
use std::process::{Command, Stdio};

use aenv_envd_control::GUEST_MAC;

use crate::error::Step;
use crate::{Accelerator, Error, Identity, Kind, Result, Shape};

/// Raise this with any change to the devices, the kernel's arguments or a state's encoding. It retires every saved VM.
const REVISION: u32 = 4;

/// The drives' IDs and their names in a jail, from `/dev/vda` on. Neither VMM can add a drive to a restored
/// VM, so all are there from the boot.
pub const DRIVES: [&str; 5] = ["drive0", "drive1", "drive2", "drive3", "drive4"];
/// The root included.
pub const MAX_DRIVES: usize = DRIVES.len();

/// Too small for any filesystem, so that the guest can tell a real drive by its size.
pub const PLACEHOLDER_BYTES: u64 = 4096;

const KERNEL_ARGUMENTS: &str = concat!(
    // A panic ends the VM, and is all that the console normally shows.
    "console=ttyS0 quiet panic=-1 ",
    // Hardware that is not there, and that is slow or large to look for.
    "pci=off i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce cryptomgr.notests ",
    // To a guest, waiting for a page from the store looks like a lock-up or an unsteady clock.
    "nowatchdog tsc=reliable no_timer_check ",
    // A task that sleeps on an asynchronous page fault may never be woken after a snapshot or a restore.
    "no-kvmapf ",
    // Every page that the guest writes is a page to be saved.
    "transparent_hugepage=madvise init_on_alloc=0",
);

/// Each run that the balloon is given can become a mapping of its own in Firecracker, and a process may have only
/// 65,530 of those. So the shortest run is this part of the memory, which is 32 KiB of 1 GiB.
const MAX_BALLOON_RUNS: u64 = 32 << 10;

pub fn kernel_arguments(shape: Shape) -> String {
    let pages = (shape.memory_bytes() >> 12).div_ceil(MAX_BALLOON_RUNS);
    let order = pages.next_power_of_two().ilog2().clamp(3, 10);
    format!("{KERNEL_ARGUMENTS} page_reporting.page_reporting_order={order}")
}

pub fn guest_mac() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

/// Asks the program for its version.
pub fn identify(kind: Kind, program: &Path, accelerator: Accelerator) -> Result<Identity> {
    let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
    let output = output.step(format_args!("run {}", program.display()))?;
    let version = version_in(&String::from_utf8_lossy(&output.stdout))
        .ok_or_else(|| Error::Unavailable(format!("{} does not tell its version", program.display())))?;
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").step("read /proc/cpuinfo")?;
    Ok(Identity { kind, version, accelerator, cpu_model: cpu_model(&cpuinfo), machine_revision: REVISION })
}

fn version_in(text: &str) -> Option<String> {
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    words.find(|word| word.starts_with(|first: char| first.is_ascii_digit())).map(str::to_owned)
}

/// Clouds give many processors one name, so the numbers are included.
fn cpu_model(cpuinfo: &str) -> String {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("unknown", |(_, value)| value.trim())
    };
    format!("{} (family {}, model {})", field("model name"), field("cpu family"), field("model"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_in_both_banners() {
        assert_eq!(version_in("Firecracker v1.16.1\n\n2026-01-01 exiting").unwrap(), "1.16.1");
        assert_eq!(version_in("QEMU emulator version 8.2.2 (Debian 1:8.2.2+ds-0ubuntu1)").unwrap(), "8.2.2");
        assert_eq!(version_in("usage: true"), None);
    }
}
