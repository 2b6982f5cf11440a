//! `aenv snapshot`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::{Value, json};

use crate::api::{Api, Once, Wait, metadata_filter};
use crate::start::{pair, seconds};
use crate::{Ids, for_each, lineage, list};

const COLUMNS: [&str; 9] =
    ["ID", "NAME", "SANDBOX", "PARENT", "HOLDS", "EXCLUSIVE", "STATE", "AGE", "ENDS IN"];

#[derive(Subcommand)]
pub enum Command {
    /// Take a snapshot of a running sandbox, and print its ID. It can be started at once
    Create {
        #[arg(value_name = "ID")]
        sandbox: String,
        /// A name by which it can be started too
        #[arg(long)]
        name: Option<String>,
        /// Keep a clean filesystem, and no memory
        #[arg(long)]
        disk_only: bool,
        /// Return only when it is this safe
        #[arg(long, value_name = "STATE", default_value = "captured")]
        wait: Wait,
        /// Have it deleted after this long, such as 2h or 7d
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        expires: Option<u32>,
        /// Do not have the guest write out what it has cached. It then cannot be a drive, or be compared
        #[arg(long, conflicts_with = "disk_only")]
        no_flush: bool,
        #[command(flatten)]
        once: Once,
    },
    /// List snapshots, oldest first for each sandbox
    #[command(visible_alias = "ls")]
    List(Filter),
    /// Draw which snapshot came from which, with the bytes that each added to the store
    Tree {
        /// Only this one, by name or ID, and its descendants
        snapshot: Option<String>,
        #[command(flatten)]
        filter: Filter,
    },
    /// List the files in which a snapshot differs from an earlier one, an image or a template. Nothing of them is run
    Diff {
        snapshot: String,
        /// What to compare it with [default: its parent]
        #[arg(long, value_name = "EARLIER")]
        from: Option<String>,
        /// Only at or below this path
        #[arg(long)]
        path: Option<String>,
        /// With more changes than this, it fails after listing so many [default: 10000]
        #[arg(long)]
        limit: Option<u32>,
    },
    /// Delete snapshots, by name or ID. What was started from them goes on
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

#[derive(Args)]
pub struct Filter {
    /// Only this sandbox's
    #[arg(long, value_name = "ID")]
    pub sandbox: Option<String>,
    /// Only those that have this
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
}

impl Filter {
    async fn list(self, api: &Api) -> Result<Vec<Value>> {
        let filter = [("sandboxID", self.sandbox), ("metadata", metadata_filter(&self.metadata))];
        api.all_pages("/snapshots", &filter).await
    }
}

pub async fn run(api: &Api, command: Command, json: bool) -> Result<ExitCode> {
    match command {
        Command::Create { sandbox, name, disk_only, wait, expires, no_flush, once } => {
            let body = json!({ "name": name, "memory": !disk_only, "flush": !no_flush, "expiresInSeconds": expires });
            let request = api.sandbox(Method::POST, &sandbox, "/snapshots")?.query(&[("wait", wait)]);
            let taken: Value = api.parse(api.send(once.apply(request).json(&body)).await?).await?;
            let line = if json {
                taken.to_string()
            } else {
                taken["snapshotID"].as_str().unwrap_or_default().into()
            };
            writeln!(io::stdout(), "{line}")?;
        }
        Command::List(filter) => list::print_table(&filter.list(api).await?, json, COLUMNS, row)?,
        Command::Tree { snapshot, filter } => {
            let all = filter.list(api).await?;
            let top = match snapshot {
                // An origin, which the server would not show as a snapshot.
                Some(id) if all.iter().any(|it| it["parentID"] == id) => Some(id),
                Some(name) => {
                    let found: Value =
                        api.parse(api.send(api.control(Method::GET, &route(&name)?)).await?).await?;
                    found["snapshotID"].as_str().map(String::from)
                }
                None => None,
            };
            lineage::print(&all, top.as_deref(), json)?;
        }
        Command::Diff { snapshot, from, path, limit } => {
            let request = api.unhurried(Method::GET, &(route(&snapshot)? + "/diff"));
            let request = request.query(&[("from", from), ("path", path)]).query(&[("limit", limit)]);
            let diff: Value = api.parse(api.send(request).await?).await?;
            match diff["changes"].as_array().filter(|_| !json) {
                Some(changes) => {
                    list::print_table(changes, false, ["CHANGE", "TYPE", "WHAT", "PATH"], change_row)?
                }
                None => writeln!(io::stdout(), "{diff:#}")?,
            }
            ensure!(
                diff["truncated"] != true,
                "there are more changes; raise --limit, or narrow it with --path"
            );
        }
        Command::Delete { snapshots: ids } => {
            let delete = async |api: &Api, id: &str| {
                api.send(api.control(Method::DELETE, &route(id)?)).await.map(drop)
            };
            return for_each(api, Ids { ids }, delete).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn route(snapshot: &str) -> Result<String> {
    // Escaping does not stop a URL from taking these for folders.
    ensure!(!["", ".", ".."].contains(&snapshot), "{snapshot:?} is not a snapshot's name or ID");
    Ok(format!("/snapshots/{}", utf8_percent_encode(snapshot, NON_ALPHANUMERIC)))
}

fn change_row(change: &Value, _: Timestamp) -> [Option<String>; 4] {
    let text = |key: &str| change[key].as_str().map(String::from);
    let what = change["what"]
        .as_array()
        .map(|all| all.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(","));
    [text("change"), text("type"), what, text("path")]
}

pub fn row(snapshot: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let text = |value: &Value| value.as_str().map(String::from);
    let time = |key: &str| text(&snapshot[key])?.parse::<Timestamp>().ok();
    [
        text(&snapshot["snapshotID"]),
        text(&snapshot["names"][0]),
        text(&snapshot["sandboxID"]),
        text(&snapshot["parentID"]),
        Some(if snapshot["memory"] == true { "disk+memory" } else { "disk" }.into()),
        snapshot["exclusiveBytes"].as_u64().map(list::size),
        text(&snapshot["durability"]),
        time("createdAt").map(|at| list::brief(now.duration_since(at))),
        time("expiresAt").map(|at| list::brief(at.duration_since(now))),
    ]
}
