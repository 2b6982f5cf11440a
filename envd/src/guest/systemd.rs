//! Running the image's systemd, for a sandbox that asks for it.
//!
//! It must be process 1, and so must envd. So it gets a PID namespace of its own, which later commands join:
//! it answers no client from outside. All else is shared, `/proc` too.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aenv_envd_control::Init;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::{Step, StepError, boot};
use crate::process::Reaper;

const VARIABLE: &str = "AENV_INIT";
const PROGRAMS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
const SOCKET: &str = "/run/systemd/private";
const PATIENCE: Duration = Duration::from_secs(40);

/// Returns once `systemctl` works. It does nothing unless systemd is wanted and does not run yet.
pub fn start_if_wanted(init: &Init, reaper: &Reaper) -> Result<(), StepError> {
    let wish = init.env.get(VARIABLE).or(init.image_env.get(VARIABLE));
    if wish.is_none_or(|init| init != "systemd") || reaper.has_inner_init() {
        return Ok(());
    }
    let program = PROGRAMS.into_iter().find(|path| Path::new(path).is_file());
    let program = program.ok_or(io::Error::other("the image has none")).step("start systemd")?;
    let inert = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    std::fs::create_dir_all("/run").step("make /run")?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), inert, Some("mode=755")).step("mount /run")?;

    let mut command = Command::new(program);
    // As in a container, it then leaves devices, the root's mount and the console alone.
    command.args(["--system", "--show-status=no"]).env_clear().env("container", "aenv").stdin(Stdio::null());
    let mount_proc = move || Ok(mount(Some(c"proc"), c"/proc", Some(c"proc"), inert, None::<&str>)?);
    // SAFETY: the closure makes only a system call: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(mount_proc) };
    let exit = reaper.spawn_inner_init(command).step("start systemd")?;
    tokio::spawn(async {
        _ = exit.await;
        umount2("/proc", MntFlags::MNT_DETACH)
    });
    boot::cover_boot_id()?;

    let deadline = Instant::now() + PATIENCE;
    while !Path::new(SOCKET).exists() {
        if Instant::now() > deadline || !reaper.has_inner_init() {
            return Err(io::Error::other("it ended, or never began to listen")).step("start systemd");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
