//! `aenv outcome`: why sandboxes ended.

use std::io::{self, Write};

use anyhow::Result;
use jiff::Timestamp;
use reqwest::Method;
use serde_json::Value;

use crate::api::{Api, metadata_filter};
use crate::list;
use crate::start::pair;

const COLUMNS: [&str; 7] =
    ["ID", "OUTCOME", "PLATFORM FAULT", "STALLED", "LAST SNAPSHOT", "ENDED", "MESSAGE"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The whole ID of one sandbox, ended or not [default: all that have ended]
    #[arg(conflicts_with_all = ["metadata", "faults"])]
    id: Option<String>,
    /// Only those that had this
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Only those that the platform is to blame for
    #[arg(long)]
    faults: bool,
}

pub async fn run(api: &Api, Arguments { id, metadata, faults }: Arguments, json: bool) -> Result<()> {
    let Some(id) = id else {
        let filter =
            [("metadata", metadata_filter(&metadata)), ("platformFault", faults.then(|| "true".into()))];
        return list::print_table(&api.all_pages("/outcomes", &filter).await?, json, COLUMNS, row);
    };
    let outcome: Value = api.parse(api.send(api.sandbox(Method::GET, &id, "/outcome")?).await?).await?;
    if json {
        Ok(writeln!(io::stdout(), "{outcome:#}")?)
    } else {
        list::print_table(&[outcome], false, COLUMNS, row)
    }
}

fn row(outcome: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let text = |key: &str| outcome[key].as_str().map(String::from);
    let ended = text("endedAt").and_then(|at| at.parse::<Timestamp>().ok());
    [
        text("sandboxID"),
        text("reason").or(text("state")),
        Some(if outcome["platformFault"] == true { "yes" } else { "no" }.into()),
        outcome["storageStallMs"].as_f64().map(|ms| format!("{:.1}s", ms / 1000.0)),
        text("lastSnapshotID"),
        ended.map(|at| format!("{} ago", list::brief(now.duration_since(at)))),
        text("message").and_then(|message| message.lines().next().map(String::from)),
    ]
}
