//! `aenv job`: all sandboxes and snapshots that have some metadata, at once.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use crate::api::{Api, Wait};
use crate::start::{pair, seconds};
use crate::text::printable;

#[derive(Args)]
pub struct Members {
    /// All of these must be in their metadata
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Pause its sandboxes
    Pause {
        #[command(flatten)]
        members: Members,
        /// Return only when they are this safe
        #[arg(long, value_name = "STATE", default_value = "captured")]
        wait: Wait,
    },
    /// Resume its sandboxes
    Resume {
        #[command(flatten)]
        members: Members,
        /// They live at least this long, such as 300 or 2h
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        timeout: Option<u32>,
    },
    /// Let its running sandboxes, or its snapshots that expire, live longer
    Extend {
        #[command(flatten)]
        members: Members,
        /// Sandboxes live at least this long, such as 300 or 2h
        #[arg(long, value_name = "TIME", value_parser = seconds, required_unless_present = "expires")]
        timeout: Option<u32>,
        /// So do snapshots
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        expires: Option<u32>,
    },
    /// Delete its sandboxes and its snapshots
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        members: Members,
        /// Delete only the snapshots
        #[arg(long, conflicts_with = "keep_snapshots")]
        keep_sandboxes: bool,
        /// Delete only the sandboxes
        #[arg(long)]
        keep_snapshots: bool,
    },
}

/// Prints the IDs of those that it was done to.
pub async fn run(api: &Api, command: Command, json: bool) -> Result<ExitCode> {
    let (action, members, wait, mut body) = match command {
        Command::Pause { members, wait } => ("pause", members, Some(wait), json!({})),
        Command::Resume { members, timeout } => ("resume", members, None, json!({ "timeout": timeout })),
        Command::Extend { members, timeout, expires } => {
            ("extend", members, None, json!({ "timeout": timeout, "expiresInSeconds": expires }))
        }
        Command::Delete { members, keep_sandboxes, keep_snapshots } => {
            ("delete", members, None, json!({ "sandboxes": !keep_sandboxes, "snapshots": !keep_snapshots }))
        }
    };
    let metadata: BTreeMap<_, _> = members.metadata.iter().cloned().collect();
    // Or only the last would count, and more would match than was meant.
    anyhow::ensure!(metadata.len() == members.metadata.len(), "a key is given twice");
    body["metadata"] = json!(metadata);
    let request = api.unhurried(Method::POST, &format!("/jobs/{action}")).query(&[("wait", wait)]);
    let report: Value = api.parse(api.send(request.json(&body)).await?).await?;
    if json {
        writeln!(io::stdout(), "{report:#}")?;
    }
    for item in
        ["sandboxes", "snapshots", "nodes"].iter().filter_map(|kind| report[kind].as_array()).flatten()
    {
        let id = item["id"].as_str().unwrap_or_default();
        match item["error"]["message"].as_str() {
            Some(message) => eprintln!("aenv: {id}: {}", printable(message)),
            None if json => {}
            None => writeln!(io::stdout(), "{id}")?,
        }
    }
    Ok(if report["failed"] == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
