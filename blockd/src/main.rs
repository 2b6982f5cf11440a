//! `aenv-blockd`: owns the cache and the writable layers, and serves devices.
//!
//! A client *attaches* a snapshot and gets devices: disks on ublk or FUSE, and guest memory as a FUSE file.
//! It *captures* them into a new snapshot, which blockd uploads in the background. blockd knows nothing of
//! sandboxes or VMMs.
//!
//! On SIGTERM it finishes nothing but its count of stalls, since it must survive `kill -9` anyway. Each attachment and capture has a
//! record on disk before it has any effect, the kernel keeps ublk devices, and `aenv-keeper` keeps the FUSE
//! connection. The next blockd takes all of them over, and requests that were in flight are sent again.

mod attach;
mod attachment;
mod cache;
mod capture;
mod changes;
mod cooling;
mod daemon;
mod device;
mod early_pages;
mod error;
mod folder;
mod fuse;
mod heap;
mod lingering;
mod membership;
mod metrics;
mod recovery;
mod serve;
mod sharing;
mod stalls;
mod succession;
mod syncing;
mod thread;
mod ublk;
mod upload;
mod upload_lanes;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Client;
use aenv_settings::{Settings, SettingsArgs};
use anyhow::{Context, bail};
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::{Daemon, FrontEnd};
use crate::folder::Folder;

/// A disk that hangs must not hold up a successor.
const LAST_SAVE_PATIENCE: Duration = Duration::from_secs(1);

/// Serves aenv's disks and guest memory, in the foreground. aenv-server starts it when none runs.
#[derive(Parser)]
#[command(name = "aenv-blockd", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    settings: SettingsArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Say which front end would serve disks here, and why
    Probe,
    /// End the daemon and remove every device and mount of this home. Captures and the cache stay
    Reset,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    aenv_settings::share_files_with_group();
    match run(cli).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-blockd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    let settings = cli.settings.resolve()?;
    aenv_telemetry::init_logging("info,object_store=warn,aws_config=warn", settings.log_format);
    if !nix::unistd::geteuid().is_root() {
        bail!("serving devices needs root; run it with sudo");
    }
    match cli.command {
        Some(Command::Probe) => {
            let front_end = FrontEnd::choose(settings.front_end)?;
            println!("{}: {}", front_end.name(), front_end.reason);
            Ok(())
        }
        Some(Command::Reset) => reset(&settings).await,
        None => {
            aenv_blockd_client::unit::take_over(&settings).await.context("cannot record its unit")?;
            if Client::without_starting(&settings).status().await.is_ok() {
                bail!("another one already serves {}", settings.home.root().display());
            }
            heap::fix_thresholds();
            // Each delta, device and cache segment is an open file.
            aenv_transport::allow_most_files()?;
            let folder = Folder::lock(&settings.home).await?;
            let daemon = recovery::start(settings, folder).await?;
            serve_until_ended(daemon).await
        }
    }
}

async fn serve_until_ended(daemon: Arc<Daemon>) -> anyhow::Result<()> {
    let (mut terminate, counting) = (signal(SignalKind::terminate())?, daemon.clone().keep_stall_times());
    let counting = tokio::spawn(counting);
    tokio::select! {
        served = serve::run(daemon.clone()) => served.context("cannot serve the socket")?,
        _ = terminate.recv() => daemon.ending.cancel(),
        () = daemon.ending.cancelled() => {}
    }
    let _ = tokio::time::timeout(LAST_SAVE_PATIENCE, counting).await;
    tracing::info!("aenv-blockd ends; its devices wait for the next one");
    // At once: a runtime that shut down would fail the requests that the next daemon is to answer.
    std::process::exit(0)
}

async fn reset(settings: &Settings) -> anyhow::Result<()> {
    if !settings.home.blockd().exists() {
        return Ok(());
    }
    aenv_blockd_client::unit::forget(&settings.home).context("cannot forget its unit")?;
    // If one runs and ignores this, taking the lock fails and says so.
    let _ = Client::without_starting(settings).exit().await;
    let folder = Folder::lock(&settings.home).await?;
    ublk::remove_others(folder.ublk_tag(), Vec::new()).await?;
    fuse::shut_down(&folder)?;
    folder.clear_attachments()?;
    if let Err(error) = membership::rest(settings, &folder).await {
        eprintln!(
            "aenv-blockd: garbage collection will wait for this node until a reset reaches the store: {error:#}"
        );
    }
    Ok(())
}
