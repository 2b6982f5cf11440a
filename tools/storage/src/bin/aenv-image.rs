//! `aenv-image`: brings images into the store, lists them, and gets at their disks.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_blockd_client::Client;
use aenv_importer::{ImportOptions, Source};
use aenv_registry_cache::{Name, Registry, Store};
use aenv_settings::Settings;
use aenv_storage_tools::{Common, Report, Text, size};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand};
use futures::TryStreamExt;
use serde_json::json;

/// Import, export, attach and list the images that sandboxes start from.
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
    Import(Import),
    /// Write out the disk of an image or snapshot
    Export {
        name: String,
        /// raw:FILE, the whole disk as a sparse file
        #[arg(value_parser = parse_destination)]
        destination: PathBuf,
    },
    /// Serve the disk of an image or snapshot as a device or file, and print its path; needs root
    Attach {
        name: String,
        /// Allow writes, which last until the disk is detached
        #[arg(long)]
        writable: bool,
    },
    /// Stop serving an attached disk, and discard what was written to it
    Detach { path: PathBuf },
    /// List the names in the store
    #[command(visible_alias = "ls")]
    List {
        /// Only the names that start with this
        prefix: Option<String>,
    },
}

#[derive(Args)]
struct Import {
    /// oci:DIR[:TAG], an OCI image layout; or rootfs:TAR, which may be compressed with gzip or zstd
    source: String,
    /// The name to start it by [default: that of the folder or file]
    #[arg(long)]
    name: Option<Name>,
    /// The user that commands run as [default: the image's]
    #[arg(long)]
    user: Option<String>,
    /// The directory that commands run in [default: the image's]
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// The size of the filesystem; empty space takes none in the store
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(aenv_importer::DEFAULT_DISK_SIZE))]
    disk_size: ByteSize,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, common } = Cli::parse();
    let run = async |settings| match command {
        Command::Import(arguments) => import(&settings, arguments).await,
        Command::Export { name, destination } => export(&settings, &name, destination).await,
        Command::Attach { name, writable } => attach(&settings, &name, writable).await,
        Command::Detach { path } => detach(&settings, &path).await,
        Command::List { prefix } => list(&settings, &prefix.unwrap_or_default()).await,
    };
    aenv_storage_tools::run("aenv-image", common, run).await
}

async fn import(settings: &Settings, arguments: Import) -> Result<Report> {
    let source: Source = arguments.source.parse()?;
    let name = match arguments.name {
        Some(name) => name,
        None => {
            source.default_name().unwrap_or_default().parse().context("give the image a name with --name")?
        }
    };
    let options = ImportOptions {
        // So that a size in decimal units, such as 10GB, works too.
        disk_size: arguments.disk_size.0 - arguments.disk_size.0 % aenv_registry_cache::BLOCK_SIZE,
        user: arguments.user,
        workdir: arguments.workdir,
    };
    let imported = aenv_importer::import(&open(settings).await?, &source, &name, &options).await?;

    let stats = imported.stats();
    let converted = imported.layers.iter().filter(|layer| layer.converted.is_some()).count();
    let layers = imported.layers.iter().map(|layer| {
        json!({
            "id": layer.id,
            "diff_id": layer.diff_id,
            "reused": layer.converted.is_none(),
            "bytes_stored": layer.converted.unwrap_or_default().bytes_stored,
        })
    });
    Ok(Report {
        json: json!({
            "name": name,
            "snapshot": imported.snapshot.id,
            "disk_size": options.disk_size,
            "layers": layers.collect::<Vec<_>>(),
            "bytes_written": stats.bytes_written,
            "bytes_deduplicated": stats.bytes_deduplicated,
            "bytes_stored": stats.bytes_stored,
            "new_chunks": stats.new_chunks,
        }),
        text: Text::Fields(vec![
            ("name", name.to_string()),
            ("snapshot", imported.snapshot.id.to_string()),
            ("layers", format!("{converted} converted, {} reused", imported.layers.len() - converted)),
            ("written", size(stats.bytes_written)),
            ("deduplicated", size(stats.bytes_deduplicated)),
            ("stored", size(stats.bytes_stored)),
        ]),
    })
}

async fn export(settings: &Settings, name: &str, path: PathBuf) -> Result<Report> {
    let registry = open(settings).await?;
    let snapshot = registry.catalogue().resolve(name).await?;
    let disk = snapshot.disks.first().with_context(|| format!("{name} has no disk"))?;
    let data = aenv_importer::export_raw(&registry, disk, &path).await?;
    Ok(Report {
        json: json!({ "path": path.to_string_lossy(), "disk_size": disk.size, "bytes_written": data }),
        text: Text::Line(format!(
            "{}: {} of data on a disk of {}",
            path.display(),
            size(data),
            size(disk.size)
        )),
    })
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

async fn list(settings: &Settings, prefix: &str) -> Result<Report> {
    let mut names: Vec<_> = open(settings).await?.catalogue().names(prefix).try_collect().await?;
    names.sort_by(|a, b| a.name.cmp(&b.name));
    let rows = names.iter().map(|named| {
        vec![named.name.to_string(), named.snapshot.to_string(), format!("{:.0}", named.set_at)]
    });
    Ok(Report {
        json: json!(names),
        text: Text::Table { heading: &["NAME", "SNAPSHOT", "SET AT"], rows: rows.collect() },
    })
}

/// With no cache: that belongs to blockd.
async fn open(settings: &Settings) -> Result<Registry> {
    Ok(Registry::new(Store::open(&settings.store).await?, None))
}

fn parse_destination(text: &str) -> Result<PathBuf> {
    match text.split_once(':') {
        Some(("raw", path)) if !path.is_empty() => Ok(path.into()),
        Some((kind @ ("overlaybd" | "oci" | "docker"), _)) => {
            bail!("exporting to `{kind}:` is not supported; use raw:FILE")
        }
        _ => bail!("use raw:FILE"),
    }
}
