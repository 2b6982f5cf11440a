//! Turns a request into a command that is ready to be spawned.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::unistd::{self, Gid, Uid};

use super::messages::{Size, Start};
use super::pipe::Pipe;
use super::shell::Shell;
use crate::agent::Context;
use crate::error::{Error, Result};
use crate::users::User;

/// envd's ends of a command's input and output.
pub enum Streams {
    Pipes { stdin: Option<Pipe>, stdout: Pipe, stderr: Pipe },
    Terminal(Arc<Pipe>),
}

/// `null` is the input of a command that wants none.
pub fn prepare(context: &Context, shell: &Shell, null: &File, request: &Start) -> Result<(Command, Streams)> {
    let config = &request.process;
    let mut environment = context.sandbox.environment(&context.user);
    environment.extend(config.envs.clone());
    let mut command = shell.command(&config.cmd, &config.args, environment);
    command.current_dir(working_directory(context, config.cwd.as_deref().unwrap_or(""))?);
    let streams = match &request.pty {
        Some(pty) => attach_terminal(&mut command, &context.user, pty.size),
        None => attach_pipes(&mut command, &context.user, null, request.stdin.unwrap_or(true)),
    };
    let streams = streams.map_err(|error| Error::io("open the command's input and output", error))?;
    detach_as(&mut command, &context.user, request.pty.is_some());
    Ok((command, streams))
}

/// Has the command join the cgroup whose `cgroup.procs` this is. The right to do so comes with the open file.
pub fn confine(command: &mut Command, mut entrance: File) {
    // SAFETY: the closure makes only a system call: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || entrance.write_all(b"0")) };
}

fn working_directory(context: &Context, asked: &str) -> Result<PathBuf> {
    match context.resolve(asked) {
        path if path.is_dir() => Ok(path),
        // Many system accounts have a home that does not exist.
        _ if asked.is_empty() => Ok("/".into()),
        path => {
            Err(Error::invalid(format_args!("cwd '{}' does not exist or is no directory", path.display())))
        }
    }
}

fn attach_pipes(command: &mut Command, user: &User, null: &File, wants_stdin: bool) -> io::Result<Streams> {
    // A pipe must be the user's own for `/dev/stdout` and its like to open.
    let pipe = || -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = unistd::pipe2(OFlag::O_CLOEXEC)?;
        fchown(&reader, Some(user.uid), None)?;
        Ok((reader, writer))
    };
    let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?);
    command.stdin(null.try_clone()?).stdout(their_stdout).stderr(their_stderr);
    let mut stdin = None;
    if wants_stdin {
        let (theirs, ours) = pipe()?;
        command.stdin(theirs);
        stdin = Some(Pipe::new(ours)?);
    }
    Ok(Streams::Pipes { stdin, stdout: Pipe::new(stdout)?, stderr: Pipe::new(stderr)? })
}

fn attach_terminal(command: &mut Command, user: &User, size: Size) -> io::Result<Streams> {
    let ours = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    unlockpt(&ours)?;
    let theirs =
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
    fchown(&theirs, Some(user.uid), None)?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    let terminal = Pipe::new(ours.into())?;
    terminal.resize(size)?;
    Ok(Streams::Terminal(Arc::new(terminal)))
}

/// Gives the command a session of its own, and the user's identity.
fn detach_as(command: &mut Command, user: &User, has_terminal: bool) {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let in_child = move || {
        unistd::setsid()?;
        // SAFETY: TIOCSCTTY takes an integer.
        if has_terminal && unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
        // Outside a guest the agent may lack privileges, and can then be only who it is.
        if Uid::effective().is_root() {
            unistd::setgroups(&groups)?;
        }
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    };
    // SAFETY: the closure makes only system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(in_child) };
}
