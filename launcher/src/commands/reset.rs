//! `aenv-server reset`: ends everything of one home that runs, and keeps all that is stored.

use std::time::Duration;

use aenv_settings::Settings;
use aenv_vmm::SlotPool;
use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};

use super::lock::{self, Attempt, ServerLock};

const SERVER_EXIT_POLLS: usize = 200;

pub async fn run(settings: &Settings) -> anyhow::Result<()> {
    crate::host::require_root("ending VMs")?;
    let home = &settings.home;
    if !home.root().exists() {
        return Ok(());
    }
    let _lock = end_server(settings).await?;

    // VMs go first, so that no guest sees its disk fail. One that is stuck on a device ends only after it.
    let own = home.clone();
    let remove_rules = move |node| {
        if let Err(error) = crate::uplink::close(&own, node) {
            tracing::warn!("the firewall rules stay: {error:#}");
        }
    };
    let vms = tokio::spawn(SlotPool::reset(super::slots_folder(home), remove_rules));
    let mut vms = std::pin::pin!(vms);
    let ended = tokio::time::timeout(Duration::from_secs(3), &mut vms).await;
    let blockd =
        tokio::process::Command::from(settings.command("aenv-blockd")?).arg("reset").status().await?;
    match ended {
        Ok(ended) => ended??,
        Err(_) => vms.await??,
    }
    ensure!(blockd.success(), "the devices could not be removed");
    println!("Nothing of {} is running.", home.root().display());
    Ok(())
}

pub(super) async fn end_server(settings: &Settings) -> anyhow::Result<ServerLock> {
    for poll in 0..SERVER_EXIT_POLLS {
        match lock::try_take(&settings.home).context("cannot lock the home")? {
            Attempt::Taken(lock) => return Ok(lock),
            Attempt::HeldBy(pid) => {
                // For a process outside our PID namespace the kernel says 0, which `kill` takes for our group.
                ensure!(pid.as_raw() > 0, "a server in another container uses this home; stop it there");
                let _ =
                    kill(pid, if poll < SERVER_EXIT_POLLS / 2 { Signal::SIGTERM } else { Signal::SIGKILL });
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    anyhow::bail!("the server does not end")
}
