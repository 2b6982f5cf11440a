//! `aenv-cache`: this node's cache of the store, which blockd owns.

mod job;
mod list;
mod status;

use std::num::NonZeroU64;
use std::process::ExitCode;

use aenv_blockd_client::Client;
use aenv_blockd_client::cache::Action;
use aenv_registry_cache::prefetch::Extent;
use aenv_settings::{Settings, parse_cache_size, parse_rate};
use aenv_storage_tools::{Common, Report};
use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use job::{ProgressMode, Selection};

/// Look at this node's cache of the store, and decide what is in it.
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
    /// How to show progress
    #[arg(long, default_value = "bar")]
    progress: ProgressMode,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    aenv_storage_tools::run("aenv-cache", common, async |settings| run(command, &settings).await).await
}

async fn run(command: Command, settings: &Settings) -> Result<Report> {
    let client = Client::new(settings);
    let fetch = async |action, Fetch { selection, rate, progress }| {
        job::run(&client, action, selection, rate, progress).await
    };
    let quietly =
        async |action, selection| job::run(&client, action, selection, None, ProgressMode::None).await;
    match command {
        // Looking must not leave a daemon behind.
        Command::Status => status::full(&Client::without_starting(settings)).await,
        Command::Warm { startup: true, fetch: what } => fetch(Action::Warm(Extent::Startup), what).await,
        Command::Warm { startup: false, fetch: what } => fetch(Action::Warm(Extent::Whole), what).await,
        Command::Pin(what) => fetch(Action::Pin, what).await,
        Command::Unpin(selection) => quietly(Action::Unpin, selection).await,
        Command::Evict { all: false, selection } => quietly(Action::Evict, selection).await,
        Command::Evict { all: true, .. } => {
            client.evict_all().await?;
            status::brief(&client).await
        }
        Command::Resize { size } => {
            client.resize_cache(parse_cache_size(size)?).await?;
            status::brief(&client).await
        }
    }
}
