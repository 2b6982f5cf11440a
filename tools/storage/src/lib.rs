//! What `aenv-image` and `aenv-cache` share: how they start, print and fail.
//!
//! A command returns a [`Report`], which has both its JSON and its text, and [`run`] prints the one that was asked for.
//! `aenv-image` works on the store itself, and `aenv-cache` asks blockd, or a server over HTTP.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use aenv_registry_cache::describe;
use aenv_settings::{Settings, SettingsArgs};
use anyhow::Result;
use bytesize::ByteSize;
use comfy_table::{Table, presets};
use serde_json::Value;

/// The flags that every subcommand takes.
#[derive(clap::Args)]
pub struct Common {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

/// A command's result, for programs and for people.
#[derive(Debug)]
pub struct Report {
    pub json: Value,
    pub text: Text,
}

impl Report {
    /// For a command that has printed its own output.
    pub fn printed() -> Self {
        Self { json: Value::Null, text: Text::Nothing }
    }
}

/// A failure that still has a report to print.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct PartlyDone {
    pub report: Report,
    pub problem: String,
}

#[derive(Debug)]
pub enum Text {
    Nothing,
    Line(String),
    /// A label and a value on each line.
    Fields(Vec<(&'static str, String)>),
    /// Aligned under its heading on a terminal. A pipe gets tabs and no heading.
    Table {
        heading: &'static [&'static str],
        rows: Vec<Vec<String>>,
    },
}

/// Runs a command and prints its report, or else its error with all the causes.
pub async fn run(
    program: &str,
    common: Common,
    command: impl AsyncFnOnce(Settings) -> Result<Report>,
) -> ExitCode {
    run_as_is(program, common.json, async { command(common.settings.resolve()?).await }).await
}

/// The same, for a command that may need no settings.
pub async fn run_as_is(program: &str, json: bool, command: impl Future<Output = Result<Report>>) -> ExitCode {
    aenv_telemetry::init_logging("warn", aenv_settings::LogFormat::Text);
    aenv_settings::share_files_with_group();
    let outcome = async {
        let report = command.await?;
        match print(&report, json) {
            // The reader has what it wanted, as `head` does.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            printed => anyhow::Ok(printed?),
        }
    };
    match outcome.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if let Some(PartlyDone { report, .. }) = error.downcast_ref() {
                _ = print(report, json);
            }
            eprintln!("{program}: {}", describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

fn print(report: &Report, json: bool) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if json && !report.json.is_null() {
        return writeln!(stdout, "{:#}", report.json);
    }
    match &report.text {
        Text::Nothing => Ok(()),
        Text::Line(line) => writeln!(stdout, "{line}"),
        Text::Fields(fields) => {
            let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
            fields.iter().try_for_each(|(label, value)| writeln!(stdout, "{label:width$}  {value}"))
        }
        Text::Table { heading, rows } if stdout.is_terminal() => {
            let mut table = Table::new();
            table.load_style(presets::NOTHING).set_header(*heading).add_rows(rows);
            table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
            writeln!(stdout, "{}", table.trim_fmt())
        }
        Text::Table { rows, .. } => rows.iter().try_for_each(|row| writeln!(stdout, "{}", row.join("\t"))),
    }
}
