//! The drives beyond the root, and limits on how much a filesystem holds.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use aenv_envd_control::Drive;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::statvfs;

use super::root::EXT4_OPTIONS;
use super::{Step, StepError, bind, own_file};

nix::ioctl_write_ptr_bad!(set_read_only, nix::request_code_none!(0x12, 93), libc::c_int);

/// `position` counts from the root's, which is 0.
pub fn name(position: usize) -> String {
    format!("vd{}", char::from(b'a' + position as u8))
}

/// Returns the root of its filesystem, if that can be written to.
pub fn mount_drive(name: &str, drive: &Drive, must_fit: bool) -> Result<Option<File>, StepError> {
    let (device, target) = (format!("/dev/{name}"), &drive.mount_path);
    // Mounted out of sight first, so that the target need only ever show a part of it.
    let whole = own_file(name);
    fs::create_dir_all(&whole).step("make a mount point")?;
    let flags = if drive.read_only { MsFlags::MS_RDONLY } else { MsFlags::MS_NOATIME };
    mount(Some(&*device), &*whole, Some("ext4"), flags, Some(EXT4_OPTIONS))
        .step(format_args!("mount {device} as ext4"))?;
    let show = || {
        let sub_path = drive.sub_path.as_deref().unwrap_or_default();
        let part = Path::new(&whole).join(sub_path).canonicalize();
        let part = part.and_then(|part| match part.starts_with(&whole) && part.is_dir() {
            true => Ok(part),
            false => Err(io::Error::other("it is no folder of that drive")),
        });
        let part = part.step(format_args!("find {sub_path:?} in the drive for {target}"))?;
        fs::create_dir_all(target).step(format_args!("make {target}"))?;
        if let Some(limit) = drive.limit_bytes {
            self::limit(name, &whole, limit, must_fit)?;
        }
        bind(&part.to_string_lossy(), target)?;
        if !drive.read_only {
            return File::open(target).map(Some).step(format_args!("open {target}"));
        }
        // Only now, since mounting replays the journal of a disk that was captured while it ran.
        let device = File::open(&device).step(format_args!("open {device}"))?;
        // SAFETY: BLKROSET reads one int, which outlives the call.
        unsafe { set_read_only(device.as_raw_fd(), &1) }.map(|_| None).step("make a drive read-only")
    };
    let shown = show();
    umount2(&*whole, MntFlags::MNT_DETACH).step("remove a mount point").and(shown)
}

/// ext4 cannot shrink while it is mounted, but it can keep space back, from root too.
pub fn limit(name: &str, mount_point: &str, bytes: u64, must_fit: bool) -> Result<(), StepError> {
    let apply = || {
        let usage = statvfs(mount_point)?;
        let (total, allowed) = (usage.blocks(), bytes / usage.fragment_size());
        let used = total - usage.blocks_free();
        if must_fit && used > allowed {
            return Err(io::Error::other(format!(
                "its files take {} MiB",
                (used * usage.fragment_size()) >> 20
            )));
        }
        fs::write(format!("/sys/fs/ext4/{name}/reserved_clusters"), total.saturating_sub(allowed).to_string())
    };
    apply().step(format_args!("limit /dev/{name} to {} MiB", bytes >> 20))
}
