//! `aenv node`.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::api::{Api, Refusal};
use crate::list;
use crate::start::seconds;
use crate::text::printable;

const COLUMNS: [&str; 10] =
    ["NAME", "ID", "STATE", "RUNNING", "PAUSED", "CPU", "MEMORY", "ROOM", "VERSION", "ADDRESS"];
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes. ROOM is how many more sandboxes one could start
    #[command(visible_alias = "ls")]
    List,
    /// Move a node's sandboxes to others, and give it no more. It stays so through restarts
    Drain {
        /// Its name or ID
        node: String,
        /// Fail if it is not empty after this long, such as 10m. The drain goes on
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        timeout: Option<u32>,
        /// Return at once
        #[arg(long, conflicts_with = "timeout")]
        detach: bool,
    },
    /// Let a drained node take sandboxes again
    Undrain {
        /// Its name or ID
        node: String,
    },
}

pub async fn run(api: &Api, command: Command, json: bool) -> Result<()> {
    match command {
        Command::List => list::print_table(&api.all_pages("/nodes", &[]).await?, json, COLUMNS, row),
        Command::Undrain { node } => set_draining(api, &node, Method::DELETE).await,
        Command::Drain { node, timeout, detach } => {
            set_draining(api, &node, Method::POST).await?;
            let limit = timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
            if !detach
                && tokio::time::timeout(limit, await_empty(api, &node)).await.ok().transpose()?.is_none()
            {
                bail!("it is not empty yet, and goes on draining; its log says what holds it up");
            }
            Ok(())
        }
    }
}

fn path(node: &str) -> String {
    format!("/nodes/{}", utf8_percent_encode(node, NON_ALPHANUMERIC))
}

async fn set_draining(api: &Api, node: &str, method: Method) -> Result<()> {
    match api.send(api.control(method, &format!("{}/drain", path(node)))).await {
        Err(error)
            if error.downcast_ref().is_some_and(|it: &Refusal| it.status == StatusCode::NOT_IMPLEMENTED) =>
        {
            bail!("only a cluster's gateway can drain a node; a server on its own has `aenv-server shutdown`")
        }
        sent => sent.map(drop),
    }
}

async fn await_empty(api: &Api, node: &str) -> Result<()> {
    let mut last_news = String::new();
    loop {
        let found: Value = api.parse(api.send(api.control(Method::GET, &path(node))).await?).await?;
        let (state, status) = (found["state"].as_str().unwrap_or_default(), &found["status"]);
        let news = match (state, found["error"].as_str()) {
            _ if status["drained"] == true => return Ok(()),
            ("ready", _) => bail!("someone has ended the drain"),
            ("lost", _) => {
                bail!("it has been given up; its durable paused sandboxes have moved, and the rest are lost")
            }
            (_, Some(error)) => format!("it does not answer: {}", printable(error)),
            _ => format!("{} running and {} paused are left", status["running"], status["paused"]),
        };
        if news != last_news {
            eprintln!("{news}");
        }
        last_news = news;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn row(node: &Value, _: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let (text, status) = (|key: &str| node[key].as_str().map(String::from), &node["status"]);
    let count = |key: &str| status[key].as_u64().map(|count| count.to_string());
    let share = |key: &str| status[key].as_f64().map(|share| format!("{:.0}%", share * 100.0));
    let state = if status["drained"] == true { Some("drained".into()) } else { text("state") };
    [
        text("name"),
        text("nodeID"),
        state,
        count("running"),
        count("paused"),
        share("cpuUsed"),
        share("memoryUsed"),
        count("room"),
        text("version"),
        text("address"),
    ]
}
