//! `aenv-cache`: this node's cache of the store, which blockd owns; or over HTTP, those of a cluster.

mod caches;
mod job;
mod list;
mod remote;
mod status;

use std::num::{NonZeroU32, NonZeroU64};
use std::process::ExitCode;

use aenv_blockd_client::cache::Action;
use aenv_registry_cache::prefetch::Extent;
use aenv_settings::{parse_cache_size, parse_rate};
use aenv_storage_tools::{Common, Report};
use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};
use reqwest::Url;

use caches::Caches;
use job::{ProgressMode, Selection};
use remote::Remote;

/// Look at this node's cache of the store, or a cluster's caches, and decide what is kept.
#[derive(Parser)]
#[command(name = "aenv-cache", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Ask this gateway or server, with the key in AENV_API_KEY, instead of this node's aenv-blockd
    #[arg(long, global = true, value_parser = remote::parse_url)]
    url: Option<Url>,
    /// Only this one of a gateway's nodes; may be repeated
    #[arg(long = "node", global = true, value_name = "NAME_OR_ID")]
    nodes: Vec<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Show how full the cache is and with what, and the traffic since aenv-blockd started
    Status,
    /// Fetch images before they are started. Guests' reads go first
    Warm {
        /// Only what a start is expected to read
        #[arg(long)]
        startup: bool,
        #[command(flatten)]
        fetch: Fetch,
    },
    /// Fetch images and keep them, also across restarts
    Pin(Fetch),
    /// Let pinned images be evicted again
    Unpin(Selection),
    /// Drop images from the cache, with what they share with others that are not pinned
    Evict {
        /// Everything that is not pinned
        #[arg(long, group = "which", conflicts_with_all = ["names", "prefix", "from_file"])]
        all: bool,
        #[command(flatten)]
        selection: Selection,
    },
    /// Change the bound, keeping what fits. It lasts until aenv-blockd starts with another AENV_CACHE_SIZE
    Resize {
        /// Such as 64MiB or 2TiB
        size: String,
    },
}

#[derive(Args)]
struct Fetch {
    #[command(flatten)]
    selection: Selection,
    /// The most to fetch in a second, such as 50MiB
    #[arg(long, value_parser = parse_rate)]
    rate: Option<NonZeroU64>,
    /// Give each image to only so many of a gateway's nodes
    #[arg(long, value_name = "N")]
    copies: Option<NonZeroU32>,
    /// How to show progress
    #[arg(long, default_value = "bar")]
    progress: ProgressMode,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    aenv_storage_tools::run_as_is("aenv-cache", cli.common.json, run(cli)).await
}

async fn run(Cli { command, url, nodes, common }: Cli) -> Result<Report> {
    let has_copies =
        matches!(&command, Command::Warm { fetch, .. } | Command::Pin(fetch) if fetch.copies.is_some());
    ensure!(url.is_some() || (nodes.is_empty() && !has_copies), "--node and --copies need a gateway's --url");
    ensure!(nodes.iter().all(|node| !node.is_empty()), "--node needs a name or an ID");
    let caches = match url {
        Some(url) => Caches::Remote(Remote::new(url, nodes)?),
        None => Caches::Local(common.settings.resolve()?),
    };
    let fetch = async |action, Fetch { selection, rate, copies, progress }| {
        job::run(&caches, action, selection, rate, copies, progress).await
    };
    let quietly =
        async |action, selection| job::run(&caches, action, selection, None, None, ProgressMode::None).await;
    match command {
        Command::Status => status::full(caches.status().await?),
        Command::Warm { startup: true, fetch: what } => fetch(Action::Warm(Extent::Startup), what).await,
        Command::Warm { startup: false, fetch: what } => fetch(Action::Warm(Extent::Whole), what).await,
        Command::Pin(what) => fetch(Action::Pin, what).await,
        Command::Unpin(selection) => quietly(Action::Unpin, selection).await,
        Command::Evict { all: false, selection } => quietly(Action::Evict, selection).await,
        Command::Evict { all: true, .. } => status::brief(caches.evict_all().await?),
        Command::Resize { size } => status::brief(caches.resize(parse_cache_size(size)?).await?),
    }
}
