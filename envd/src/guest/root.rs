//! Moves from the initramfs into the image.
//!
//! Like a container runtime, this writes to the sandbox's disk only to make mount points and folders that
//! the image lacks.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use aenv_envd_control::HOST_ADDRESS;
use nix::mount::{MsFlags, mount};
use nix::unistd::{chdir, chroot};

use super::{Step, StepError, bind, devices, own_file};

const DRIVE: &str = "/dev/vda";
const NEW_ROOT: &str = "/image";

/// The new size comes by an interrupt and no I/O, so only a very busy host makes it take long.
const DRIVE_PATIENCE: Duration = Duration::from_secs(20);

/// Left to itself, ext4 would zero inode tables and read every block bitmap in the background, which
/// dirties and fetches blocks that nobody asked for.
pub const EXT4_OPTIONS: &str = "noinit_itable,no_prefetch_block_bitmaps";

/// A longer hosts file is cut off, since it is kept in memory.
const MAX_HOSTS_BYTES: u64 = 1 << 20;

nix::ioctl_none!(flush_block_buffers, 0x12, 97);

/// Waits until the real drive has replaced the placeholder.
pub fn await_drive(name: &str, size_bytes: u64) -> Result<(), StepError> {
    let mut drive = devices::ensure_drive(name).and_then(File::open).step("open a drive")?;
    let deadline = Instant::now() + DRIVE_PATIENCE;
    loop {
        let size = drive.seek(SeekFrom::End(0)).step("measure a drive")?;
        if size == size_bytes {
            break;
        }
        if Instant::now() > deadline {
            let cause = format!("it has {size} bytes, not {size_bytes}");
            return Err(io::Error::other(cause)).step(format_args!("find the drive {name}"));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: BLKFLSBUF takes no argument.
    unsafe { flush_block_buffers(drive.as_raw_fd()) }.step("forget the placeholder's blocks")?;
    Ok(())
}

/// Makes the drive the root of every thread of envd, and so of all that it starts.
pub fn enter(workdir: Option<&str>) -> Result<(), StepError> {
    fs::create_dir_all(NEW_ROOT).step("make a mount point")?;
    // Without `noatime`, merely reading files would make the next snapshot larger.
    mount(Some(DRIVE), NEW_ROOT, Some("ext4"), MsFlags::MS_NOATIME, Some(EXT4_OPTIONS))
        .step("mount the root drive as ext4")?;
    for folder in ["/dev", "/proc", "/sys"] {
        let target = format!("{NEW_ROOT}{folder}");
        make_mount_point(&target).step(format_args!("make {folder}"))?;
        move_mount(folder, &target)?;
    }
    // The initramfs cannot be pivoted away from, only covered.
    chdir(NEW_ROOT).step("enter the root")?;
    move_mount(".", "/")?;
    chroot(".").step("change the root")?;

    fs::create_dir_all("/etc").step("make /etc")?;
    cover("hosts", &read_hosts("/etc/hosts"))?;
    cover("hostname", b"")?;
    cover("resolv.conf", format!("nameserver {HOST_ADDRESS}\n").as_bytes())?;
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777)).step("open /tmp to all")?;
    }
    if let Some(workdir) = workdir {
        fs::create_dir_all(workdir).step(format_args!("make the working directory {workdir}"))?;
    }
    Ok(())
}

fn move_mount(source: &str, target: &str) -> Result<(), StepError> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .step(format_args!("move {source} to {target}"))
}

fn make_mount_point(path: &str) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    fs::create_dir(path)
}

pub fn read_hosts(path: &str) -> Vec<u8> {
    let mut text = Vec::new();
    if Path::new(path).is_file() {
        // What cannot be read is as good as missing.
        let _ = File::open(path).and_then(|file| file.take(MAX_HOSTS_BYTES).read_to_end(&mut text));
    }
    text
}

/// Covers a file in `/etc` with a writable one in memory.
fn cover(name: &str, contents: &[u8]) -> Result<(), StepError> {
    let (source, target) = (own_file(name), format!("/etc/{name}"));
    fs::write(&source, contents).step(format_args!("write {source}"))?;
    match fs::symlink_metadata(&target) {
        Ok(found) if found.is_file() => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(&target).and_then(|()| fs::write(&target, "")),
        Ok(_) => fs::remove_file(&target).and_then(|()| fs::write(&target, "")),
        Err(_) => fs::write(&target, ""),
    }
    .step(format_args!("make {target}"))?;
    bind(&source, &target)
}
