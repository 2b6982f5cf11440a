//! The boot, up to the state that is saved as the blank.
//!
//! It runs once for any number of sandboxes, so all that does not depend on the image is done here.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::process::Command;

use aenv_envd_control::{GUEST_ADDRESS, HOST_ADDRESS, HOST_MAC, NETMASK};
use aenv_link::Interface;
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::{Mode, umask};

use super::{LINK, Step, StepError, bind, devices, make_read_only, modules, own_file};

/// The kernel's own ceiling, `fs.nr_open`.
const OPEN_FILES: u64 = 1 << 20;

pub fn prepare() -> Result<(), StepError> {
    umask(Mode::from_bits_truncate(0o022));
    mount_kernel_filesystems()?;
    modules::prepare()?;
    configure_network().step("configure the network")?;
    keep_shell()?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES).step("raise the limit on open files")?;
    // As in a container, any user may ping and may listen on a low port.
    for (name, value) in [("ping_group_range", "0 2147483647"), ("ip_unprivileged_port_start", "0")] {
        fs::write(format!("/proc/sys/net/ipv4/{name}"), value).step(format_args!("set {name}"))?;
    }
    // envd writes these later, in place. As mount points they cannot be deleted.
    for path in ["boot_id", "hostname", "hosts", "login.bash"].map(own_file) {
        fs::write(&path, "").step(format_args!("make {path}"))?;
        bind(&path, &path)?;
    }
    cover_boot_id()
}

pub fn cover_boot_id() -> Result<(), StepError> {
    bind(&own_file("boot_id"), "/proc/sys/kernel/random/boot_id")
}

fn mount_kernel_filesystems() -> Result<(), StepError> {
    let inert = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    for (kind, target, flags, options) in [
        ("proc", "/proc", inert, ""),
        ("sysfs", "/sys", inert, ""),
        // Without the option, each command would wait for an RCU grace period to join its cgroup.
        ("cgroup2", "/sys/fs/cgroup", inert, "favordynmods"),
        ("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755"),
        ("devpts", "/dev/pts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=1777"),
        ("mqueue", "/dev/mqueue", inert, ""),
    ] {
        fs::create_dir_all(target).step(format_args!("make {target}"))?;
        mount(Some(kind), target, Some(kind), flags, Some(options)).step(format_args!("mount {target}"))?;
    }
    devices::ensure_standard().step("fill /dev")
}

fn configure_network() -> io::Result<()> {
    Interface::open("lo")?.bring_up()?;
    let link = Interface::open(LINK)?;
    link.disable_ipv6()?;
    link.set_address(GUEST_ADDRESS, NETMASK)?;
    link.bring_up()?;
    link.add_neighbour(HOST_ADDRESS, HOST_MAC)?;
    link.add_default_route(HOST_ADDRESS)
}

/// Keeps the static bash and BusyBox within reach of images that have no shell.
fn keep_shell() -> Result<(), StepError> {
    let bin = own_file("bin");
    fs::create_dir_all(&bin).step(format_args!("make {bin}"))?;
    bind("/bin", &bin)?;
    let applets = Command::new("/bin/busybox").arg("--list").output().step("list BusyBox's commands")?;
    for applet in String::from_utf8_lossy(&applets.stdout).lines() {
        match symlink("busybox", format!("{bin}/{applet}")) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => result.step(format_args!("link {applet}"))?,
        }
    }
    make_read_only(&bin)
}
