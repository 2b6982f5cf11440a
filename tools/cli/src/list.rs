//! `aenv list`, and how lists are printed.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use bytesize::ByteSize;
use comfy_table::{Table, presets};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::text::printable;

const COLUMNS: [&str; 8] = ["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "AGE", "ENDS IN", "SAVED"];

pub fn print(sandboxes: &[Value], json: bool) -> Result<()> {
    print_table(sandboxes, json, COLUMNS, row)
}

/// JSON, a table for a terminal, or for a pipe, the same rows with tabs and no heading.
pub fn print_table<const N: usize>(
    items: &[Value],
    json: bool,
    columns: [&str; N],
    row: fn(&Value, Timestamp) -> [Option<String>; N],
) -> Result<()> {
    let (mut stdout, now) = (io::stdout(), Timestamp::now());
    let mut rows = items.iter().map(|item| cells(row(item, now)));
    if json {
        writeln!(stdout, "{}", serde_json::to_string_pretty(items)?)?;
    } else if stdout.is_terminal() {
        writeln!(stdout, "{}", aligned(columns, rows))?;
    } else {
        rows.try_for_each(|row| writeln!(stdout, "{}", row.join("\t")))?;
    }
    Ok(())
}

pub fn cells<const N: usize>(row: [Option<String>; N]) -> [String; N] {
    row.map(|cell| cell.map_or_else(|| "-".into(), |text| printable(&text)))
}

pub fn aligned<const N: usize>(columns: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn row(sandbox: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let text = |key: &str| sandbox[key].as_str();
    let from_now = |key: &str| Some(text(key)?.parse::<Timestamp>().ok()?.duration_since(now));
    let end = if text("state") == Some("paused") { "expiresAt" } else { "endAt" };
    [
        text("sandboxID").map(String::from),
        text("alias").or(text("templateID")).map(String::from),
        text("state").map(String::from),
        sandbox["cpuCount"].as_u64().map(|count| count.to_string()),
        sandbox["memoryMB"].as_u64().map(|size| format!("{size} MiB")),
        from_now("startedAt").map(|until_start| brief(-until_start)),
        from_now(end).map(brief),
        text("durability").or((sandbox["parked"] == true).then_some("parked")).map(String::from),
    ]
}

pub fn brief(duration: SignedDuration) -> String {
    match duration.as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
