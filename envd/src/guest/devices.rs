//! Brings back what the guest has deleted from `/dev`. The kernel makes each node only once.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::Path;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

/// Names with their major and minor numbers.
const CHARACTER_DEVICES: [(&str, u64, u64); 7] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
    ("/dev/ptmx", 5, 2),
];

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Makes those that a shell takes for granted. A file that a redirection left in place of one is replaced.
pub fn ensure_standard() -> io::Result<()> {
    for (path, major, minor) in CHARACTER_DEVICES {
        if !fs::metadata(path).is_ok_and(|found| found.file_type().is_char_device()) {
            let _ = fs::remove_file(path);
            mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
            fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
        }
    }
    for (path, target) in LINKS {
        if !Path::new(path).is_symlink() {
            let _ = fs::remove_file(path);
            symlink(target, path)?;
        }
    }
    Ok(())
}

/// Returns its path.
pub fn ensure_drive(name: &str) -> io::Result<String> {
    let path = format!("/dev/{name}");
    if !Path::new(&path).exists() {
        let numbers = fs::read_to_string(format!("/sys/block/{name}/dev"))?;
        let parse = |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
        let device = numbers.trim().split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidData)?;
        mknod(&*path, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, device)?;
    }
    Ok(path)
}
