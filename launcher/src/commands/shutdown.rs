//! `aenv-server shutdown`: pauses every sandbox, and then ends all that runs.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_settings::{ServerSettings, Settings};
use anyhow::ensure;

use crate::sandbox::Sandboxes;

const SYSTEMD_PATIENCE: Duration = Duration::from_secs(2);

/// It takes the server's place, so it needs no key, and works if none is running.
pub async fn run(settings: &Settings, server: &ServerSettings) -> anyhow::Result<()> {
    crate::host::require_root("pausing VMs")?;
    if !settings.home.server().exists() {
        return super::reset::run(settings).await;
    }
    let _lock = super::reset::end_server(settings).await?;
    let node = Arc::new(super::serve::open_node(settings, server).await?);
    let tally = Sandboxes::open(node, &settings.home.server()).await?.pause_all().await;
    println!("Sandboxes {tally}.");
    ensure!(
        tally.failed == 0,
        "their VMs stay; mend the cause and run this again, or end them with `aenv-server reset`"
    );
    // In a new image of this process, since the tasks of this one would start blockd again.
    let mut reset = settings.command("aenv-server")?;
    Err(std::os::unix::process::CommandExt::exec(reset.arg("reset")).into())
}

/// A service manager sends the same signal for a restart, through which sandboxes should run on.
pub async fn is_host_stopping() -> bool {
    let mut ask = tokio::process::Command::new("systemctl");
    let answer = ask.arg("is-system-running").stdin(Stdio::null()).kill_on_drop(true).output();
    matches!(tokio::time::timeout(SYSTEMD_PATIENCE, answer).await, Ok(Ok(it)) if it.stdout.trim_ascii() == b"stopping")
}
