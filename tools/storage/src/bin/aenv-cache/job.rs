//! Doing one thing to each of a list of images.

use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use aenv_blockd_client::cache::{Action, Job, Progress};
use aenv_registry_cache::Name;
use aenv_storage_tools::{PartlyDone, Report, Text, size};
use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use crate::caches::Caches;
use crate::list;

const BAR: &str = "{msg} {wide_bar} {bytes:>10}/{total_bytes:10} {bytes_per_sec}";

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true).multiple(true))]
pub struct Selection {
    /// Names or snapshot IDs
    #[arg(group = "which", value_name = "NAME")]
    names: Vec<String>,
    /// Every name that starts with this; may be repeated
    #[arg(long, group = "which")]
    prefix: Vec<String>,
    /// A file with one name a line, or - for standard input; # starts a comment
    #[arg(long, group = "which", value_name = "LIST")]
    from_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ProgressMode {
    /// A bar on standard error, if that is a terminal
    Bar,
    /// One JSON object a line on standard output
    Json,
    None,
}

pub async fn run(
    caches: &Caches,
    action: Action,
    Selection { mut names, prefix: prefixes, from_file }: Selection,
    bytes_per_second: Option<NonZeroU64>,
    copies: Option<NonZeroU32>,
    mode: ProgressMode,
) -> Result<Report> {
    names.iter().try_for_each(|name| name.parse::<Name>().map(drop))?;
    names.extend(from_file.as_deref().map(list::read).transpose()?.into_iter().flatten());
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));

    let bar = if mode == ProgressMode::Bar { ProgressBar::new(0) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template(BAR)?);
    let show = |progress: Progress| {
        bar.set_length(progress.bytes_planned);
        bar.set_position(progress.bytes_fetched);
        bar.set_message(format!("{}/{} images", progress.done + progress.failed, progress.found));
        if mode == ProgressMode::Json {
            emit("progress", progress);
        }
    };
    let outcome = caches.run_job(Job { action, names, prefixes, bytes_per_second }, copies, show).await;
    bar.finish_and_clear();
    let (outcome, problem) = outcome?;

    outcome["warning"].as_str().inspect(|warning| eprintln!("aenv-cache: {warning}"));
    let [done, bytes_fetched] = ["done", "bytes_fetched"].map(|count| outcome[count].as_u64().unwrap_or(0));
    let mut images = counted(done, "image");
    if let Some(nodes) = outcome["nodes"].as_array() {
        images = format!("{images} in all on {}", counted(nodes.len() as u64, "node"));
    }
    let line = match action {
        Action::Warm(_) => format!("warmed {images}; fetched {}", size(bytes_fetched)),
        Action::Pin => format!("pinned {images}; fetched {}", size(bytes_fetched)),
        Action::Unpin => format!("unpinned {images}"),
        Action::Evict => format!("evicted {images}"),
    };
    let report = if mode == ProgressMode::Json {
        emit(if problem.is_none() { "done" } else { "error" }, outcome);
        Report::printed()
    } else {
        Report { json: outcome, text: if done > 0 { Text::Line(line) } else { Text::Nothing } }
    };
    match problem {
        Some(problem) => Err(PartlyDone { report, problem }.into()),
        None => Ok(report),
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn emit(event: &str, fields: impl Serialize) {
    let mut line = json!(fields);
    line["event"] = event.into();
    // A reader that has gone is no reason to stop.
    let _ = writeln!(io::stdout(), "{line}");
}
