//! `aenv-image`: brings images into the store, looks after them there, and gets at their disks.

mod allocator;
mod audit;
mod catalogue;
mod diff;
mod export;
mod from_file;
mod gc;
mod import;
mod progress;
mod registries;
mod rows;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_blockd_client::Client;
use aenv_registry_cache::{Name, Registry, Store, StoreUrl};
use aenv_settings::Settings;
use aenv_storage_tools::{Common, Report, Text};
use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use serde_json::json;

/// Import, export and look after the images that sandboxes start from.
#[derive(Parser)]
#[command(name = "aenv-image", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Convert an image and put it in the store; needs no root and no daemon
    Import(import::Arguments),
    /// Write out the disk of an image or snapshot
    Export(export::Arguments),
    /// List the files that differ between two images or snapshots; nothing is mounted or run
    Diff(diff::Arguments),
    /// Serve the disk of an image or snapshot as a device or file, and print its path; needs root
    Attach {
        name: String,
        /// Allow writes, which last until the disk is detached
        #[arg(long)]
        writable: bool,
    },
    /// Stop serving an attached disk, and discard what was written to it
    Detach {
        path: PathBuf,
        /// Keep what was written, as a new image with this name
        #[arg(long, value_name = "NAME")]
        commit: Option<Name>,
    },
    /// List the names in the store
    #[command(visible_alias = "ls")]
    List(catalogue::List),
    /// Show the layers, sizes and run configuration of an image or snapshot
    Inspect { name: String },
    /// Delete images or snapshots. Sandboxes that were started from them go on, and `gc` frees the space
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Show each image's logical, stored and exclusive bytes
    Du(audit::Du),
    /// Check every record and reference, and name the images that are affected
    Fsck {
        /// Read and check every byte too
        #[arg(long)]
        deep: bool,
    },
    /// Remove what nothing needs. Safe beside imports and running nodes
    Gc(gc::Arguments),
}

#[tokio::main]
async fn main() -> ExitCode {
    allocator::return_large_buffers();
    let Cli { command, common } = aenv_manual::parse();
    let json = common.json;
    let run = async |settings| match command {
        Command::Import(arguments) => import::run(&settings, arguments).await,
        Command::Export(arguments) => export::run(&settings, arguments).await,
        Command::Diff(arguments) => diff::run(&open(&settings).await?, arguments).await,
        Command::Attach { name, writable } => attach(&settings, &name, writable).await,
        Command::Detach { path, commit: None } => detach(&settings, &path).await,
        Command::Detach { path, commit: Some(name) } => commit(&settings, &path, &name).await,
        Command::List(arguments) => catalogue::list(&open(&settings).await?, arguments, json).await,
        Command::Inspect { name } => catalogue::inspect(&open(&settings).await?, &name).await,
        Command::Delete { names } => catalogue::delete(&open(&settings).await?, &names).await,
        Command::Du(arguments) => audit::du(&open_existing(&settings).await?, arguments, json).await,
        Command::Fsck { deep } => audit::fsck(&open_existing(&settings).await?, deep).await,
        Command::Gc(arguments) => gc::run(open_existing(&settings).await?.store(), arguments).await,
    };
    aenv_storage_tools::run("aenv-image", common, run).await
}

async fn attach(settings: &Settings, name: &str, writable: bool) -> Result<Report> {
    let snapshot = open(settings).await?.catalogue().resolve(name).await?;
    ensure!(!snapshot.disks.is_empty(), "{name} has no disk");
    let path = Client::new(settings).attach_image(snapshot.id, writable).await?.display().to_string();
    Ok(Report {
        json: json!({ "path": path, "snapshot": snapshot.id, "writable": writable }),
        text: Text::Line(path),
    })
}

async fn detach(settings: &Settings, path: &Path) -> Result<Report> {
    Client::new(settings).detach_image(path).await?;
    Ok(Report { json: json!({ "detached": path.to_string_lossy() }), text: Text::Nothing })
}

async fn commit(settings: &Settings, path: &Path, name: &Name) -> Result<Report> {
    let snapshot = Client::new(settings).commit_image(path, name, &open(settings).await?.catalogue()).await?;
    Ok(Report {
        json: json!({ "detached": path.to_string_lossy(), "name": name, "snapshot": snapshot }),
        text: Text::Fields(vec![("name", name.to_string()), ("snapshot", snapshot.to_string())]),
    })
}

/// A mistyped folder must not pass for a sound and empty store.
async fn open_existing(settings: &Settings) -> Result<Registry> {
    if let StoreUrl::Folder(path) = settings.store.parse()? {
        ensure!(
            path.try_exists().unwrap_or(true),
            "there is no store at {}; check AENV_STORE",
            path.display()
        );
    }
    open_patiently(settings).await
}

async fn open_patiently(settings: &Settings) -> Result<Registry> {
    Ok(Registry::new(Store::open_patiently(&settings.store).await?, None))
}

/// With no cache: that belongs to blockd.
async fn open(settings: &Settings) -> Result<Registry> {
    Ok(Registry::new(Store::open(&settings.store).await?, None))
}
