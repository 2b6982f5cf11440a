//! Running `aenv-image gc` on a schedule.
//!
//! Every node may do so: the store knows when the last collection finished, and a run is skipped if that was
//! within the interval.

use std::process::Stdio;
use std::time::Duration;

use aenv_settings::Settings;
use anyhow::ensure;

/// The schedule is looked at this often in each interval, so it holds across restarts and nodes.
const LOOKS_PER_INTERVAL: f64 = 10.0;

pub async fn on_schedule(settings: Settings, interval: Duration) {
    loop {
        // At random, so that nodes which start together do not all find one due.
        let wait = interval.div_f64(LOOKS_PER_INTERVAL).mul_f64(rand::random_range(0.5..1.5));
        tokio::time::sleep(wait.max(Duration::from_secs(1))).await;
        match run(&settings, interval).await {
            Ok(Some(bytes_freed)) => tracing::info!(bytes_freed, "collected the store's garbage"),
            Ok(None) => {}
            Err(error) => tracing::warn!("garbage collection failed: {error:#}"),
        }
    }
}

/// `None` if none was due.
async fn run(settings: &Settings, interval: Duration) -> anyhow::Result<Option<u64>> {
    let mut command = tokio::process::Command::from(settings.command("aenv-image")?);
    command.args(["gc", "--json", "--unless-within", &interval.as_secs().to_string()]).stdin(Stdio::null());
    let output = command.output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(serde_json::from_slice::<serde_json::Value>(&output.stdout)?["bytes_freed"].as_u64())
}
