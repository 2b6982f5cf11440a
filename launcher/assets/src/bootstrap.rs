//! Runs mmdebstrap, which fetches Debian's packages with signature checks and installs nothing on the host.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::error::{During, Error, Result};

const SUITE: &str = "bookworm";
const LOG_LINES_SHOWN: usize = 15;

/// Builds `target`, a folder or a `.tar` file, with temporary files in `scratch`.
pub(crate) fn mmdebstrap(options: &[&str], target: &Path, mirrors: &[String], scratch: &Path) -> Result<()> {
    let mut command = Command::new("mmdebstrap");
    command.arg("--architectures=amd64").args(options).arg(SUITE).arg(target).args(mirrors);
    command.env("TMPDIR", scratch).stdin(Stdio::null());

    let output = match run_with_private_mounts(command) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::NoMmdebstrap),
        result => result.during("run", Path::new("mmdebstrap"))?,
    };
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = log.lines().collect();
    let log = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
    Err(Error::Bootstrap { status: output.status, log })
}

/// mmdebstrap mounts `/dev`, `/proc` and `/sys` inside its tree. If it were killed with those visible to
/// us, clearing the staging folder would descend into them. A mount namespace belongs to a thread, so a
/// short-lived one confines the child without affecting the caller.
fn run_with_private_mounts(mut command: Command) -> io::Result<Output> {
    let thread = std::thread::spawn(move || {
        // Whoever may not unshare may not mount either.
        if unshare(CloneFlags::CLONE_NEWNS).is_ok() {
            mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        }
        command.output()
    });
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
