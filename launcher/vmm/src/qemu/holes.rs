//! Keeps QEMU's balloon from punching holes in the memory file.
//!
//! QEMU punches before it drops its own copy of a page, even in a file that it maps privately, and gives up if
//! that fails. But the file is shared with other guests, and even a hole that its server ignores is cut out of
//! the host's page cache under them. So QEMU is told that every `fallocate` succeeded, and none is made.
//! Its drives must therefore never be asked to discard or to write zeros.

use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

const fn instruction(code: u32, k: u32, jf: u8) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf, k }
}

static FILTER: [libc::sock_filter; 4] = [
    instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0), // the call's number
    instruction(BPF_JMP | BPF_JEQ, libc::SYS_fallocate as u32, 1),
    instruction(BPF_RET, libc::SECCOMP_RET_ERRNO, 0), // with error number 0
    instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
];

pub fn forbid(command: &mut Command) {
    let install = || {
        let program = libc::sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads `program` and the filter, which outlive the call.
        let outcome =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        Ok(nix::Error::result(outcome).map(drop)?)
    };
    // SAFETY: the closure makes one system call: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(install) };
}
