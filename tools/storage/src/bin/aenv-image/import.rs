//! `aenv-image import`.

use std::path::PathBuf;

use aenv_importer::{Finished, ImportOptions, Imported, Importer, Source};
use aenv_registry_cache::{BLOCK_SIZE, Name};
use aenv_settings::Settings;
use aenv_storage_tools::{Report, Text, size};
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use crate::from_file::{self, List};
use crate::progress::{self, Display, Mode};
use crate::registries::Registries;

#[derive(clap::Args)]
pub struct Arguments {
    /// REF, docker://REF, oci:DIR[:TAG], oci-archive:FILE[:TAG], docker-archive:FILE[:REF], rootfs:TAR or
    /// overlaybd:LOWEST,…,TOP
    #[arg(required_unless_present = "from_file")]
    source: Option<String>,
    /// The name to start it by [default: the reference, or the name of the folder or file]
    #[arg(long)]
    name: Option<Name>,
    /// Import a list with one `SOURCE [NAME]` a line; `-` is standard input
    #[arg(long, value_name = "LIST", conflicts_with_all = ["source", "name"])]
    from_file: Option<PathBuf>,
    /// How many entries of the list to import at once
    #[arg(long, short, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Also look at the entries that an earlier run finished, in case their tags have moved
    #[arg(long, conflicts_with = "source")]
    refresh: bool,
    /// The user that commands run as [default: the image's]
    #[arg(long)]
    user: Option<String>,
    /// The directory that commands run in [default: the image's]
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// The size of the filesystem; empty space takes none in the store
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(aenv_importer::DEFAULT_DISK_SIZE))]
    disk_size: ByteSize,
    /// How to show progress
    #[arg(long, value_name = "HOW", default_value = "bar")]
    progress: Mode,
    /// Take every source for a registry reference, and never for a file on this machine
    #[arg(long)]
    registry_only: bool,
    #[command(flatten)]
    registries: Registries,
}

pub async fn run(settings: &Settings, arguments: Arguments) -> Result<Report> {
    let parse_source = if arguments.registry_only { Source::parse_reference } else { str::parse };
    let options = ImportOptions {
        // So that a size in decimal units, such as 10GB, works too.
        disk_size: arguments.disk_size.0 - arguments.disk_size.0 % BLOCK_SIZE,
        user: arguments.user,
        workdir: arguments.workdir,
        client: arguments.registries.client()?,
    };
    let mode = arguments.progress;
    let open = async || anyhow::Ok(Importer::new(crate::open_patiently(settings).await?, options.clone()));
    if let Some(path) = arguments.from_file {
        let finished = if arguments.refresh { Finished::Refresh } else { Finished::Skip };
        let list =
            List { lines: from_file::read(&path, parse_source)?, jobs: arguments.jobs.into(), finished };
        let importer = open().await?;
        let outcome = from_file::run(&importer, list, mode).await;
        importer.finish().await;
        return outcome;
    }

    let text = arguments.source.unwrap_or_default();
    let source = parse_source(&text)?;
    let on_progress = if mode == Mode::Json { progress::events() } else { Display::new(mode).image(&text) };
    let importer = open().await?;
    let outcome = importer.import(&source, arguments.name.as_ref(), on_progress).await;
    importer.finish().await;
    let imported = outcome?;
    if mode != Mode::Json {
        return Ok(report(&imported));
    }
    progress::emit(&json!({
        "event": "done",
        "name": imported.name,
        "snapshot": imported.snapshot.id,
        "bytes_stored": imported.stats().bytes_stored,
    }));
    Ok(Report::printed())
}

fn report(imported: &Imported) -> Report {
    let Imported { name, snapshot, layers } = imported;
    let stats = imported.stats();
    let converted = layers.iter().filter(|layer| layer.converted.is_some()).count();
    let described = layers.iter().map(|layer| {
        json!({
            "id": layer.stored.id(),
            "diff_id": layer.diff_id,
            "reused": layer.converted.is_none(),
            "bytes_stored": layer.converted.unwrap_or_default().bytes_stored,
        })
    });
    Report {
        json: json!({
            "name": name,
            "snapshot": snapshot.id,
            "disk_size": snapshot.disks[0].size,
            "layers": described.collect::<Vec<_>>(),
            "bytes_written": stats.bytes_written,
            "bytes_deduplicated": stats.bytes_deduplicated,
            "bytes_stored": stats.bytes_stored,
            "new_chunks": stats.new_chunks,
        }),
        text: Text::Fields(vec![
            ("name", name.to_string()),
            ("snapshot", snapshot.id.to_string()),
            ("layers", format!("{converted} converted, {} reused", layers.len() - converted)),
            ("written", size(stats.bytes_written)),
            ("deduplicated", size(stats.bytes_deduplicated)),
            ("stored", size(stats.bytes_stored)),
        ]),
    }
}
