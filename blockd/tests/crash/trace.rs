//! Runs a program with `ptrace`, and stops each of its system calls that changes or syncs something in a folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libc::{c_int, c_long, c_uint, pid_t};

use crate::files::MOUNT;

const AT_SYSTEM_CALL: c_int = libc::SIGTRAP | 0x80;

pub struct Call {
    pub description: String,
    pub effect: Effect,
}

/// With the inode number of the file that it was made on.
pub enum Effect {
    Writes(u64),
    Syncs(u64),
    ChangesNames,
}

/// Returns when the program has ended. `each` gets a call, and a function that makes it and says whether it
/// succeeded. Meanwhile no other thread gets past the start of a system call. The program's children are left alone.
pub fn run(mut command: Command, root: &Path, mut each: impl FnMut(&Call, &mut dyn FnMut() -> bool)) {
    // SAFETY: it makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| {
            request(libc::PTRACE_TRACEME, 0, 0).then_some(()).ok_or_else(io::Error::last_os_error)
        })
    };
    let process = command.spawn().expect("ptrace is allowed").id().cast_signed();
    wait(process);
    let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_EXITKILL;
    assert!(request(libc::PTRACE_SETOPTIONS, process, options) && request(libc::PTRACE_SYSCALL, process, 0));
    while let Some((thread, stop)) = wait(-1) {
        let Some(signal) = stop else { continue };
        if let Some(call) = (signal == AT_SYSTEM_CALL).then(|| starting_call(thread, root)).flatten() {
            each(&call, &mut || {
                request(libc::PTRACE_SYSCALL, thread, 0);
                wait(thread);
                registers(thread).is_none_or(|registers| registers.rax.cast_signed() >= 0)
            });
        }
        let is_tracers = matches!(signal, AT_SYSTEM_CALL | libc::SIGTRAP | libc::SIGSTOP);
        request(libc::PTRACE_SYSCALL, thread, if is_tracers { 0 } else { signal });
    }
}

/// One that is missing here would not go unnoticed: the files are compared before each call and at the end.
fn starting_call(thread: pid_t, root: &Path) -> Option<Call> {
    let registers = registers(thread).filter(|it| it.rax.cast_signed() == -i64::from(libc::ENOSYS))?;
    let libc::user_regs_struct { rdi: first, rsi: second, rdx: third, .. } = registers;
    let is_ours = |path: &PathBuf| path.starts_with(root) && !path.starts_with(root.join(MOUNT));
    let on_file = |name: &str, effect: fn(u64) -> Effect| {
        let link = format!("/proc/{thread}/fd/{first}");
        let path = fs::read_link(&link).ok().filter(is_ours)?;
        let effect = effect(fs::metadata(link).ok()?.ino());
        Some(Call { description: format!("{name} {}", path.display()), effect })
    };
    let on_path = |name: &str, address: u64| {
        let path = string_at(thread, address).filter(is_ours)?;
        Some(Call { description: format!("{name} {}", path.display()), effect: Effect::ChangesNames })
    };
    let creates = |flags: u64| flags as c_int & (libc::O_CREAT | libc::O_TRUNC) != 0;
    match registers.orig_rax as c_long {
        libc::SYS_write | libc::SYS_writev => on_file("write", Effect::Writes),
        libc::SYS_pwrite64 | libc::SYS_pwritev | libc::SYS_pwritev2 => on_file("pwrite", Effect::Writes),
        libc::SYS_ftruncate => on_file("truncate", Effect::Writes),
        libc::SYS_fallocate => on_file("fallocate", Effect::Writes),
        libc::SYS_fsync | libc::SYS_fdatasync => on_file("sync", Effect::Syncs),
        libc::SYS_open if creates(second) => on_path("create", first),
        libc::SYS_openat if creates(third) => on_path("create", second),
        libc::SYS_rename => on_path("rename", first),
        libc::SYS_renameat | libc::SYS_renameat2 => on_path("rename", second),
        libc::SYS_link => on_path("link", first),
        libc::SYS_linkat => on_path("link", second),
        libc::SYS_unlink | libc::SYS_rmdir => on_path("unlink", first),
        libc::SYS_unlinkat => on_path("unlink", second),
        libc::SYS_mkdir => on_path("mkdir", first),
        libc::SYS_mkdirat => on_path("mkdir", second),
        _ => None,
    }
}

fn string_at(thread: pid_t, address: u64) -> Option<PathBuf> {
    let mut bytes = [0; 512];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_at(&mut bytes, address).ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.into())
}

/// False if the thread is gone.
fn request(request: c_uint, thread: pid_t, number: c_int) -> bool {
    // SAFETY: the requests that are made through this take a number, and touch no memory.
    unsafe { libc::ptrace(request, thread, 0usize, c_long::from(number)) == 0 }
}

fn registers(thread: pid_t) -> Option<libc::user_regs_struct> {
    let mut registers = std::mem::MaybeUninit::<libc::user_regs_struct>::uninit();
    // SAFETY: the request fills the whole structure if it succeeds, and only then is that read.
    unsafe {
        (libc::ptrace(libc::PTRACE_GETREGS, thread, 0usize, registers.as_mut_ptr()) == 0)
            .then(|| registers.assume_init())
    }
}

/// A thread that this one traces, with the signal that stopped it unless it has ended. `None` if there is none.
fn wait(thread: pid_t) -> Option<(pid_t, Option<c_int>)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let found = unsafe { libc::waitpid(thread, &mut status, libc::__WALL | libc::__WNOTHREAD) };
    (found > 0).then(|| (found, libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status))))
}
