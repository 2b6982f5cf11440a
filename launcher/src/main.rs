//! `aenv-server`: the E2B API, the sandboxes' lifecycle, and the proxy to guests' ports.
//!
//! It is a thin launcher over the storage system. It asks the catalogue what a name means, asks blockd for
//! devices and gives their paths to a VMM; it never touches a byte of a disk or of guest memory.
//!
//! `api` turns requests into calls on `sandbox`, where one task owns each sandbox's state. `node` holds what
//! those tasks share, `cluster` is what a node does only among others, and `commands` has what a person runs.

mod api;
mod cluster;
mod collection;
mod commands;
mod error;
mod host;
mod importer;
mod imports;
mod key;
mod ledger;
mod memory;
mod metrics;
mod node;
mod pvm;
mod records;
mod sandbox;
mod uplink;

use std::process::ExitCode;

use aenv_settings::{ServerArgs, SettingsArgs};
use clap::{Parser, Subcommand};

/// Runs sandboxes as microVMs behind the E2B API. With no command, it serves.
#[derive(Parser)]
#[command(name = "aenv-server", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Take any API key. Allowed only on a loopback address
    #[arg(long)]
    dev: bool,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Prepare this host and the home, the `base` template included. Safe to repeat
    Setup(commands::setup::Options),
    /// Check this host and the store, and print the commands that mend what is wrong
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the `export` lines that lead E2B's SDKs and `aenv` to this server
    Env,
    /// Pause every sandbox, wait until that is safe, and then do as `reset` does
    Shutdown,
    /// End every VM, device, mount and daemon of this home. Images and paused sandboxes stay
    Reset,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    aenv_settings::share_files_with_group();
    match run(cli).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-server: {}", aenv_registry_cache::describe(&*error));
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    let (settings, server) = (cli.settings.resolve()?, cli.server.resolve(&cli.settings)?);
    aenv_telemetry::init_logging("info,object_store=warn,aws_config=error", settings.log_format);
    match cli.command {
        None => commands::serve::run(&settings, &server, cli.dev).await,
        Some(Command::Setup(options)) => commands::setup::run(&settings, &server, &options).await,
        Some(Command::Doctor { json }) => commands::doctor::run(&settings, &server, json).await,
        Some(Command::Shutdown) => commands::shutdown::run(&settings, &server).await,
        Some(Command::Env) => commands::env::run(&settings, &server, cli.dev),
        Some(Command::Reset) => commands::reset::run(&settings).await,
    }
}
