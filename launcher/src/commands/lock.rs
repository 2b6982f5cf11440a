//! One server at a time uses a home.

use std::fs::File;
use std::io;

use aenv_settings::Home;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::unistd::Pid;

/// A POSIX lock, since children do not inherit one and the kernel will say who has it.
pub struct ServerLock {
    _file: File,
}

pub enum Attempt {
    Taken(ServerLock),
    HeldBy(Pid),
}

pub fn try_take(home: &Home) -> io::Result<Attempt> {
    home.create_private(&home.server())?;
    let file = File::create(home.server().join("lock"))?;
    loop {
        let mut whole =
            libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        match fcntl(&file, FcntlArg::F_SETLK(&whole)) {
            Ok(_) => return Ok(Attempt::Taken(ServerLock { _file: file })),
            Err(Errno::EAGAIN | Errno::EACCES) => fcntl(&file, FcntlArg::F_GETLK(&mut whole))?,
            Err(errno) => return Err(errno.into()),
        };
        if whole.l_type != libc::F_UNLCK as i16 {
            return Ok(Attempt::HeldBy(Pid::from_raw(whole.l_pid)));
        }
    }
}
