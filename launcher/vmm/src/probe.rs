//! Finds out whether KVM works, by running a guest.
//!
//! That `/dev/kvm` opens proves little. Some hosts have a KVM that runs only guests made for it, and
//! interprets the kernel of any other an instruction at a time, so that a boot never ends. So the probe times
//! a loop in a guest's most privileged mode. Hardware runs it at billions of instructions a second and KVM
//! inside an emulator at hundreds of millions, but an interpreter at only a few million.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const CACHE_FILE: &str = "kvm-probe.json";

const MIN_INSTRUCTIONS_PER_SECOND: f64 = 40e6;
const LOOPS: u32 = 300_000;
const INSTRUCTIONS_PER_LOOP: u32 = 2;
/// The best round counts, since the first also pays for setting the guest up.
const ROUNDS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(20);

/// The last page below 4 GiB, 16 bytes before whose end a processor starts.
const PAGE_ADDRESS: u64 = 0xffff_f000;
const RESET_OFFSET: usize = 0xff0;

/// The verdict on this host's KVM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kvm {
    Works,
    Unusable { reason: String },
}

#[derive(Serialize, Deserialize)]
struct Cached {
    boot_id: String,
    verdict: Kvm,
}

/// Blocks, for milliseconds where KVM works and a second or so where it does not. What a guest showed is kept in `cache_dir`, if that can be
/// written, until the host reboots. A failure to run one is not, since it may be only this user's.
pub fn probe_kvm(cache_dir: &Path) -> Kvm {
    let kvm = match File::options().read(true).write(true).open("/dev/kvm") {
        Ok(kvm) => kvm,
        Err(error) => return Kvm::Unusable { reason: format!("/dev/kvm does not open: {error}") },
    };
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let cache = cache_dir.join(CACHE_FILE);
    let cached = fs::read(&cache).ok().and_then(|json| serde_json::from_slice::<Cached>(&json).ok());
    if let Some(cached) = cached.filter(|cached| cached.boot_id == boot_id) {
        return cached.verdict;
    }

    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(measure(&kvm)));
    let verdict = match receiver
        .recv_timeout(PATIENCE)
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
    {
        Err(error) => return Kvm::Unusable { reason: format!("/dev/kvm opens, but runs no guest: {error}") },
        Ok(speed) if speed >= MIN_INSTRUCTIONS_PER_SECOND => Kvm::Works,
        Ok(speed) => Kvm::Unusable {
            reason: format!(
                "/dev/kvm opens, but runs a guest's kernel at only {:.1} million instructions a second",
                speed / 1e6
            ),
        },
    };
    if let Ok(json) = serde_json::to_vec(&Cached { boot_id, verdict: verdict.clone() }) {
        // A file that is missing or torn only means another probe.
        let _ = fs::create_dir_all(cache_dir).and_then(|()| fs::write(cache, json));
    }
    verdict
}

#[repr(C, align(4096))]
struct Page([u8; 4096]);

/// The guest's only memory.
static PROGRAM: Page = {
    let [a, b, c, d] = LOOPS.to_le_bytes();
    let code = [
        0x66, 0xb9, a, b, c, d, // start: mov ecx, LOOPS
        0x66, 0x49, //             again: dec ecx
        0x75, 0xfc, //                    jnz again
        0xe6, 0x10, //                    out 0x10, al
        0xeb, 0xf2, //                    jmp start
    ];
    let mut page = [0; 4096];
    page.split_at_mut(RESET_OFFSET).1.split_at_mut(code.len()).0.copy_from_slice(&code);
    Page(page)
};

/// `struct kvm_userspace_memory_region`.
#[repr(C)]
pub struct MemoryRegion {
    slot: u32,
    flags: u32,
    guest_address: u64,
    bytes: u64,
    host_address: u64,
}

const KVMIO: u8 = 0xae;
nix::ioctl_write_int_bad!(create_vm, nix::request_code_none!(KVMIO, 0x01));
nix::ioctl_write_int_bad!(create_vcpu, nix::request_code_none!(KVMIO, 0x41));
nix::ioctl_write_ptr!(set_memory_region, KVMIO, 0x46, MemoryRegion);
nix::ioctl_write_int_bad!(create_interrupt_controller, nix::request_code_none!(KVMIO, 0x60));
nix::ioctl_write_int_bad!(run, nix::request_code_none!(KVMIO, 0x80));
nix::ioctl_read!(get_registers, KVMIO, 0x81, [u64; 18]);

/// Where `struct kvm_regs` has the registers that show whether the loop ran.
const RCX: usize = 2;
const RIP: usize = 16;

/// Instructions for each second of this thread's CPU time, which a busy host does not lessen.
fn measure(kvm: &File) -> io::Result<f64> {
    // Declared first, so that it outlives the VM.
    let memory = Box::new(Page(PROGRAM.0));
    // SAFETY: the call takes an integer and returns a new descriptor, which nothing else owns.
    let vm = unsafe { File::from_raw_fd(create_vm(kvm.as_raw_fd(), 0)?) };
    let host_address = memory.0.as_ptr() as u64;
    let region = MemoryRegion { slot: 0, flags: 0, guest_address: PAGE_ADDRESS, bytes: 4096, host_address };
    // SAFETY: `region` outlives the call, and the page outlives the VM, whose program never writes to it.
    unsafe { set_memory_region(vm.as_raw_fd(), &raw const region) }?;
    // Both VMMs have one. For a CPU without, KVM patches its own code, which an emulated host may not survive.
    // SAFETY: the call takes no argument.
    unsafe { create_interrupt_controller(vm.as_raw_fd(), 0) }?;
    // SAFETY: the call takes an integer and returns a new descriptor, which nothing else owns.
    let vcpu = unsafe { File::from_raw_fd(create_vcpu(vm.as_raw_fd(), 0)?) };

    let cpu_time = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = cpu_time()?;
        // SAFETY: the call takes no argument.
        while let Err(error) = unsafe { run(vcpu.as_raw_fd(), 0) } {
            if error != nix::Error::EINTR {
                return Err(error.into());
            }
        }
        best = best.min(cpu_time()? - start);

        let mut registers = [0; 18];
        // SAFETY: the array has the size of `struct kvm_regs`, and outlives the call.
        unsafe { get_registers(vcpu.as_raw_fd(), &raw mut registers) }?;
        // KVM stops either on the `out` or after it.
        if registers[RCX] != 0 || !matches!(registers[RIP], 0xfffa | 0xfffc) {
            return Err(io::Error::other(format!("it stopped at {:#x}", registers[RIP])));
        }
    }
    let speed = f64::from(LOOPS * INSTRUCTIONS_PER_LOOP) / best.as_secs_f64();
    tracing::debug!(speed, "measured a KVM guest, in instructions a second");
    Ok(speed)
}
