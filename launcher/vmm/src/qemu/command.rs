//! QEMU's command line, and the ways in which it differs from version 7.2 to version 10.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde_json::json;

use super::holes;
use crate::jail::{Jail, SOCKET, STATE};
use crate::machine::{self, DRIVES};
use crate::slot::TAP;
use crate::{Accelerator, Identity, Limits, Shape};

/// All that the emulator offers, less what slows it down: five-level paging, and the promise that copying
/// byte by byte is fast.
const EMULATED_CPU: &str = "max,la57=off,erms=off,fsrm=off";

pub enum Start<'a> {
    Boot { kernel: &'a Path, initramfs: &'a Path },
    Restore { drives: &'a [PathBuf], limits: Limits },
}

#[derive(Clone)]
pub struct Launcher {
    program: PathBuf,
    accelerator: Accelerator,
    /// Major and minor.
    version: (u32, u32),
}

impl Launcher {
    pub fn new(program: PathBuf, identity: &Identity) -> Self {
        let mut numbers = identity.version.split('.').map(|number| number.parse().unwrap_or(0));
        let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        Self { program, accelerator: identity.accelerator, version }
    }

    /// The VM starts frozen. Blocks.
    pub fn command(
        &self,
        jail: &Jail,
        shape: Shape,
        memory_file: &Path,
        start: Start,
    ) -> io::Result<Command> {
        let Shape { cpus, memory_mib } = shape;
        let mut command = Command::new(&self.program);
        command.current_dir(&jail.root).args(["-nodefaults", "-no-user-config", "-no-reboot", "-S"]);
        holes::forbid(&mut command);
        let mut option = |name: &str, value: &str| _ = command.args([name, value]);

        // The kernel finds its devices only through ACPI. A description after the state would upset the load.
        option(
            "-machine",
            "microvm,memory-backend=ram,acpi=on,suppress-vmdesc=on,dump-guest-core=off,mem-merge=off",
        );
        option("-smp", &cpus.to_string());
        option("-m", &format!("{memory_mib}M"));
        let memory_file = escaped(memory_file)?;
        option(
            "-object",
            &format!("memory-backend-file,id=ram,size={memory_mib}M,share=off,mem-path={memory_file}"),
        );
        let (accelerator, cpu) = match self.accelerator {
            Accelerator::Kvm => ("kvm", "host"),
            // By default each VM could fill a gigabyte with translated code.
            Accelerator::Tcg => ("tcg,tb-size=128", EMULATED_CPU),
        };
        option("-accel", accelerator);
        option("-cpu", cpu);
        option("-display", "none");
        option("-serial", "stdio");
        option("-qmp", &format!("unix:{SOCKET},server=on,wait=off"));
        option("-global", "virtio-mmio.force-legacy=off");

        // Devices take the free transports in the order in which the kernel will find them.
        for (position, name) in DRIVES.into_iter().enumerate() {
            // As with Firecracker, a guest's flush does not wait for the host.
            let common = "locking=off,cache.no-flush=on";
            match start {
                Start::Restore { drives, limits } if position < drives.len() => {
                    let is_device = fs::metadata(&drives[position])?.file_type().is_block_device();
                    let driver = if is_device { "host_device" } else { "file" };
                    let path = escaped(&drives[position])?;
                    option(
                        "-blockdev",
                        &format!("driver={driver},filename={path},node-name={name}-file,{common}"),
                    );
                    let [bytes, operations] =
                        [limits.disk_bytes, limits.disk_operations].map(|it| it.map_or(0, u64::from));
                    let rates = json!({ "bps-total": bytes, "iops-total": operations });
                    let group = json!({ "qom-type": "throttle-group", "id": format!("{name}-rates"), "limits": rates });
                    option("-object", &group.to_string());
                    let filter = format!("driver=throttle,throttle-group={name}-rates,file={name}-file");
                    option("-blockdev", &format!("{filter},node-name={name},cache.no-flush=on"));
                }
                _ => option("-blockdev", &format!("driver=file,filename={name},node-name={name},{common}")),
            }
            // If a drive's server is lost for good, the guest must stop and not carry on after an error.
            let on_error = "werror=stop,rerror=stop";
            // Both would be lost: see `holes`.
            option(
                "-device",
                &format!("virtio-blk-device,drive={name},{on_error},discard=off,write-zeroes=off"),
            );
        }
        option("-netdev", &format!("tap,id=eth0,ifname={TAP},script=no,downscript=no"));
        let mac = machine::guest_mac();
        // With announcements, a restored QEMU 7.2 crashes when its guest resets the device, as any that shuts down does.
        option("-device", &format!("virtio-net-device,netdev=eth0,mac={mac},guest_announce=off"));
        option("-device", "virtio-balloon-device,free-page-reporting=on");

        // `elevateprivileges=deny` would also forbid giving them up.
        option("-sandbox", "on,obsolete=deny,spawn=deny,resourcecontrol=deny");
        command.args(self.confinement(jail.uid));
        match start {
            Start::Boot { kernel, initramfs } => {
                command.arg("-kernel").arg(absolute(kernel)?).arg("-initrd").arg(absolute(initramfs)?);
                command.arg("-append").arg(self.kernel_arguments(shape));
            }
            // The state has no configuration section, and there is no switch to announce the guest to.
            Start::Restore { .. } => {
                command.args(["-incoming", "defer", "-global", "migration.send-configuration=off"]);
                command.args(["-global", "migration.announce-rounds=0"]);
            }
        }
        Ok(command)
    }

    /// Lets QEMU read the state in its jail, and returns the URI to load it from.
    pub fn offer_state(&self, jail: &Jail, command: &mut Command) -> io::Result<String> {
        if self.version >= (8, 2) {
            return Ok(format!("file:{STATE}"));
        }
        let state = File::open(jail.root.join(STATE))?;
        let uri = format!("fd:{}", state.as_raw_fd());
        // SAFETY: the closure makes one system call: it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(fcntl(&state, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)) };
        Ok(uri)
    }

    fn confinement(&self, uid: u32) -> Vec<String> {
        let text = match self.version {
            version if version >= (9, 1) => format!("-run-with chroot=.,user={uid}:{uid}"),
            version if version >= (8, 1) => format!("-run-with chroot=. -runas {uid}:{uid}"),
            _ => format!("-chroot . -runas {uid}:{uid}"),
        };
        text.split(' ').map(str::to_owned).collect()
    }

    fn kernel_arguments(&self, shape: Shape) -> String {
        let common = machine::kernel_arguments(shape);
        match self.accelerator {
            Accelerator::Kvm => format!("{common} reboot=t"),
            // An emulated guest reads the host's time stamp counter, and on a busy host fails to calibrate it.
            // Its defences against speculation would only slow the emulator.
            Accelerator::Tcg => {
                // Before 8.0, `cmpxchg16b` can leave garbage in the flags. The kernel's allocator uses it all the
                // time, and now and then panics on that. Programs still find the instruction.
                let quirk = if self.version < (8, 0) { " clearcpuid=cx16" } else { "" };
                format!("{common} reboot=t mitigations=off{quirk} tsc_early_khz={}", tsc_khz())
            }
        }
    }
}

/// In a list of options, a comma is written twice.
fn escaped(path: &Path) -> io::Result<String> {
    let path = absolute(path)?;
    let text = path.to_str().ok_or_else(|| io::Error::other(format!("{} is not UTF-8", path.display())))?;
    Ok(text.replace(',', ",,"))
}

/// Measures the rate of the host's time stamp counter.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has this instruction.
    let counter = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings of both clocks, the quickest is the one that was not interrupted.
    let sample = || {
        let readings = [(); 8].map(|()| (counter(), Instant::now(), counter()));
        readings
            .into_iter()
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .expect("there are eight")
    };
    let (first, start, _) = sample();
    std::thread::sleep(Duration::from_millis(50));
    let (last, end, _) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
