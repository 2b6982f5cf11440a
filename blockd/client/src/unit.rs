//! A blockd that belongs to a systemd unit.
//!
//! A client starts the daemon when none answers. While the unit restarts, that would leave a blockd which systemd
//! knows nothing of, with the client's environment. So the unit's daemon leaves a link from the unit's name to its
//! home, and a client that finds one asks systemd instead.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use aenv_settings::{Home, Settings};

use crate::Client;

/// The unit sets it to its own name.
const VARIABLE: &str = "AENV_BLOCKD_UNIT";
const LINKS: &str = "/run/aenv/units";

/// If this process is a unit's, makes that the home's way to start blockd, and ends one that was started otherwise.
pub async fn take_over(settings: &Settings) -> io::Result<()> {
    let Some(unit) = std::env::var_os(VARIABLE) else { return Ok(()) };
    let link = Path::new(LINKS).join(unit);
    if !leads_to(&link, &settings.home) {
        fs::create_dir_all(LINKS)?;
        let _ = fs::remove_file(&link);
        symlink(settings.home.root(), link)?;
    }
    // Usually none runs. One that ignores this keeps the home's lock, and taking that then fails.
    let _ = Client::without_starting(settings).exit().await;
    Ok(())
}

/// Lets clients start this home's daemon themselves again.
pub fn forget(home: &Home) -> io::Result<()> {
    link_to(home).map_or(Ok(()), fs::remove_file)
}

/// False if the home has no unit, or if systemd does not start it, as when the host is shutting down.
pub(crate) async fn start(home: &Home) -> bool {
    let Some(link) = link_to(home) else { return false };
    let mut command = tokio::process::Command::new("systemctl");
    command.args(["start", "--"]).args(link.file_name()).env_remove("NOTIFY_SOCKET").kill_on_drop(true);
    command.stdin(Stdio::null()).status().await.is_ok_and(|status| status.success())
}

fn link_to(home: &Home) -> Option<PathBuf> {
    fs::read_dir(LINKS).ok()?.flatten().map(|entry| entry.path()).find(|link| leads_to(link, home))
}

fn leads_to(link: &Path, home: &Home) -> bool {
    fs::read_link(link).is_ok_and(|target| target == home.root())
}
