//! What must differ between guests that were restored from one snapshot.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::time::{ClockId, clock_settime};

use super::root::read_hosts;
use super::{Step, StepError, own_file};

/// Ends the lines of the hosts file that are envd's to replace.
const HOSTS_MARK: &str = "# set by envd";

/// `struct rand_pool_info` of random(4).
#[repr(C)]
pub struct Entropy {
    bits: libc::c_int,
    length: libc::c_int,
    bytes: [u8; 32],
}

nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), Entropy);
nix::ioctl_none!(reseed_generator, b'R', 7);

pub fn set_clock(now: SystemTime) -> Result<(), StepError> {
    let since_epoch = now.duration_since(UNIX_EPOCH).unwrap_or_default();
    clock_settime(ClockId::CLOCK_REALTIME, since_epoch.into()).step("set the clock")
}

/// The kernel's generator. It is opened at boot, since the guest may delete its name.
pub struct Random(File);

impl Random {
    pub fn open() -> Result<Self, StepError> {
        File::open("/dev/urandom").map(Self).step("open /dev/urandom")
    }

    /// New entropy alone would not show in the kernel's output until its next reseed, up to a minute later.
    pub fn reseed(&self, bytes: [u8; 32]) -> Result<(), StepError> {
        let entropy = Entropy { bits: 256, length: 32, bytes };
        // SAFETY: the kernel reads the header and `length` bytes after it, all of which `entropy` holds.
        unsafe { add_entropy(self.0.as_raw_fd(), &raw const entropy) }.step("add entropy")?;
        // SAFETY: RNDRESEEDCRNG takes no argument.
        unsafe { reseed_generator(self.0.as_raw_fd()) }.step("reseed the random generator")?;
        Ok(())
    }
}

/// The kernel's own boot ID can never change, so a file of ours covers it.
pub fn renew_boot_id() -> Result<(), StepError> {
    fs::read("/proc/sys/kernel/random/uuid")
        .and_then(|uuid| fs::write(own_file("boot_id"), uuid))
        .step("renew the boot ID")
}

pub fn set_hostname(name: &str) -> Result<(), StepError> {
    nix::unistd::sethostname(name).step("set the host name")?;
    fs::write(own_file("hostname"), format!("{name}\n")).step("write /etc/hostname")?;
    let hosts = read_hosts(&own_file("hosts"));
    fs::write(own_file("hosts"), hosts_with(name, &String::from_utf8_lossy(&hosts))).step("write /etc/hosts")
}

/// Puts our lines first and keeps everyone else's.
fn hosts_with(name: &str, old: &str) -> String {
    let ours =
        [("127.0.0.1", "localhost"), ("::1", "localhost ip6-localhost ip6-loopback"), ("127.0.1.1", name)]
            .map(|(address, names)| format!("{address}\t{names} {HOSTS_MARK}\n"));
    let theirs = old.lines().filter(|line| !line.ends_with(HOSTS_MARK)).map(|line| format!("{line}\n"));
    ours.into_iter().chain(theirs).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fork_loses_its_parents_name_and_keeps_other_lines() {
        let parent = hosts_with("parent", "10.0.0.1 image") + "10.0.0.2 added\n";
        assert_eq!(
            hosts_with("child", &parent),
            hosts_with("child", "") + "10.0.0.1 image\n10.0.0.2 added\n"
        );
    }
}
