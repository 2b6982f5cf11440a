//! `aenv snapshot`.

use std::io::{self, Write};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use jiff::Timestamp;
use serde_json::Value;

use crate::api::{Api, Wait};
use crate::list;

const COLUMNS: [&str; 8] = ["ID", "NAME", "SANDBOX", "PARENT", "HOLDS", "EXCLUSIVE", "STATE", "AGE"];

#[derive(Subcommand)]
pub enum Command {
    /// Take a snapshot of a running sandbox, and print its ID. It can be started at once
    Create {
        #[arg(value_name = "ID")]
        sandbox: String,
        #[arg(long)]
        name: Option<String>,
        /// Keep a clean filesystem, and no memory
        #[arg(long)]
        disk_only: bool,
        /// Return only when it is this safe
        #[arg(long, value_name = "STATE", default_value = "captured")]
        wait: Wait,
    },
    /// List snapshots, oldest first for each sandbox
    #[command(visible_alias = "ls")]
    List {
        /// Only this sandbox's
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
    },
    /// Delete snapshots, by name or ID. What was started from them goes on
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

pub fn print_taken(snapshot: &Value, json: bool) -> Result<()> {
    let line =
        if json { snapshot.to_string() } else { snapshot["snapshotID"].as_str().unwrap_or_default().into() };
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub async fn list(api: &Api, sandbox: Option<&str>, json: bool) -> Result<()> {
    list::print_table(&api.snapshots(sandbox).await?, json, COLUMNS, row)
}

fn row(snapshot: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let text = |value: &Value| value.as_str().map(String::from);
    let taken = text(&snapshot["createdAt"]).and_then(|at| at.parse::<Timestamp>().ok());
    [
        text(&snapshot["snapshotID"]),
        text(&snapshot["names"][0]),
        text(&snapshot["sandboxID"]),
        text(&snapshot["parentID"]),
        Some(if snapshot["memory"] == true { "disk+memory" } else { "disk" }.into()),
        snapshot["exclusiveBytes"].as_u64().map(|bytes| ByteSize(bytes).display().iec().to_string()),
        text(&snapshot["durability"]),
        taken.map(|at| list::brief(now.duration_since(at))),
    ]
}
