//! What an import costs in memory.

use std::fs::File;
use std::io::BufWriter;
use std::process::Stdio;

use tar::{EntryType, Header};

use crate::rig::Rig;

/// Each of these takes a block on the disk: 470 MiB in all.
#[test]
fn many_directories_and_long_symlinks_take_little_memory() {
    let rig = Rig::new();
    let mut tar = tar::Builder::new(BufWriter::new(File::create(rig.path("modules.tar")).unwrap()));
    for index in 0..60_000 {
        let mut header = Header::new_ustar();
        header.set_entry_type(EntryType::Symlink);
        header.set_size(0);
        tar.append_link(&mut header, format!("{index}/link"), format!("{index:070}")).unwrap();
    }
    drop(tar);

    #[expect(clippy::zombie_processes, reason = "only wait4 gives one child's peak")]
    let child = rig.command("import rootfs:modules.tar").stdout(Stdio::null()).spawn().unwrap();
    let (pid, mut status) = (child.id() as i32, 0);
    // SAFETY: `rusage` is plain numbers, and both pointers are valid for the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::wait4(pid, &mut status, 0, &mut usage), pid);
        usage
    };
    assert_eq!(status, 0);
    assert!(usage.ru_maxrss < 300_000, "{} KiB", usage.ru_maxrss);
}
