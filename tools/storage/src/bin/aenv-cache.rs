//! `aenv-cache`: this node's cache of the store, which blockd owns.

use std::process::ExitCode;

use aenv_blockd_client::Client;
use aenv_settings::Settings;
use aenv_storage_tools::{Common, Report, Text, size};
use anyhow::Result;
use clap::{Parser, Subcommand};

/// Look at this node's cache of the store.
#[derive(Parser)]
#[command(name = "aenv-cache", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Show how full the cache is, and the traffic since aenv-blockd started
    Status,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command: Command::Status, common } = Cli::parse();
    aenv_storage_tools::run("aenv-cache", common, status).await
}

async fn status(settings: Settings) -> Result<Report> {
    // Looking must not leave a daemon behind.
    let status = Client::without_starting(&settings).status().await?;
    let (cache, store) = (status.cache, status.store);
    let uploads = status.pending_snapshots.len();
    let fields = vec![
        ("cache", format!("{} of {}", size(cache.used_bytes), size(cache.bound_bytes))),
        ("hits", cache.hits.to_string()),
        ("misses", cache.misses.to_string()),
        ("evictions", cache.evictions.to_string()),
        ("store", status.store_url.clone()),
        ("requests", store.requests.to_string()),
        ("fetched", size(store.bytes_fetched)),
        ("stored", size(store.bytes_stored)),
        ("not durable", format!("{} (snapshots to upload: {uploads})", size(status.not_durable_bytes))),
        ("attachments", status.attachments.len().to_string()),
        ("front end", format!("{} ({})", status.front_end, status.front_end_reason)),
    ];
    Ok(Report { json: serde_json::to_value(status)?, text: Text::Fields(fields) })
}
