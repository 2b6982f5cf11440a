//! `aenv template`, and having the server build one.

use std::io::{self, Write};
use std::time::Duration;

use aenv_recipe::Recipe;
use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;
use crate::list;

const COLUMNS: [&str; 7] = ["NAME", "STATUS", "CPUS", "MEMORY", "BUILDS", "BUILD", "AGE"];
const TAG_COLUMNS: [&str; 3] = ["TAG", "BUILD", "AGE"];
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
pub enum Command {
    /// List templates, images and named snapshots, or the tags of one
    #[command(visible_alias = "ls")]
    List { name: Option<String> },
    /// Delete templates with all their tags; NAME:TAG deletes one tag, and NAME:BUILD one build
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

/// What a template's sandboxes start as.
#[derive(Args)]
pub struct Finish {
    /// Run this at the end of the build, so that every sandbox starts with it running
    #[arg(long, value_name = "COMMAND")]
    pub start_cmd: Option<String>,
    /// Try this until it succeeds, before the template is saved [default: sleep 20, with --start-cmd]
    #[arg(long, value_name = "COMMAND")]
    pub ready_cmd: Option<String>,
    /// The CPUs of the build and of its sandboxes [default: 2]
    #[arg(long, value_name = "COUNT")]
    pub cpu: Option<u32>,
    /// Their memory, such as 2GiB; a bare number is MiB [default: 1GiB]
    #[arg(long, visible_alias = "memory", value_name = "SIZE", value_parser = crate::start::mebibytes)]
    pub mem: Option<u64>,
}

impl Finish {
    pub fn is_given(&self) -> bool {
        self.start_cmd.is_some() || self.ready_cmd.is_some() || self.cpu.is_some() || self.mem.is_some()
    }
}

pub struct Order<'a> {
    pub name: &'a str,
    pub recipe: Recipe,
    pub finish: &'a Finish,
    pub force: bool,
}

#[derive(Deserialize)]
struct Requested {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    build: String,
    tags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    status: String,
    log_entries: Vec<Entry>,
    #[serde(default)]
    reason: Value,
}

#[derive(Deserialize)]
struct Entry {
    level: String,
    message: String,
}

/// A request about one template.
pub fn about(api: &Api, method: Method, template: &str, rest: &str) -> Result<RequestBuilder> {
    Ok(api.control(method, &format!("/templates/{}{rest}", escaped(template)?)))
}

fn escaped(template: &str) -> Result<String> {
    // Escaping does not stop a URL from taking these for folders.
    ensure!(!["", ".", ".."].contains(&template), "{template:?} is not a template's name");
    Ok(utf8_percent_encode(template, NON_ALPHANUMERIC).to_string())
}

pub async fn list(api: &Api, name: Option<&str>, json: bool) -> Result<()> {
    let Some(name) = name else {
        return list::print_table(&api.all_pages("/v2/templates", &[]).await?, json, COLUMNS, row);
    };
    let tags: Vec<Value> = api.parse(api.send(about(api, Method::GET, name, "/tags")?).await?).await?;
    list::print_table(&tags, json, TAG_COLUMNS, |tag, now| {
        [text(&tag["tag"]), text(&tag["buildID"]), age(&tag["createdAt"], now)]
    })
}

pub async fn delete(api: &Api, name: &str) -> Result<()> {
    api.send(about(api, Method::DELETE, name, "")?).await.map(drop)
}

/// Shows the log on standard error, and prints the template's name. Ctrl-C stops the build.
pub async fn build(api: &Api, Order { name, recipe, finish, force }: Order<'_>, json: bool) -> Result<()> {
    let body = json!({ "name": name, "cpuCount": finish.cpu, "memoryMB": finish.mem });
    let requested = api.send(api.control(Method::POST, "/v3/templates").json(&body)).await?;
    let Requested { template, build, tags } = api.parse(requested).await?;
    let body = json!({ "recipe": recipe, "force": force, "startCmd": finish.start_cmd, "readyCmd": finish.ready_cmd });
    let start = api.control(Method::POST, &format!("/v2/templates/{}/builds/{build}", escaped(&template)?));
    let this_build = format!("{template}:{build}");
    if let Err(error) = api.send(start.json(&body)).await {
        _ = delete(api, &this_build).await;
        return Err(error);
    }
    tokio::select! {
        followed = follow(api, &template, &build) => followed?,
        Ok(()) = tokio::signal::ctrl_c() => {
            delete(api, &this_build).await?;
            bail!("the build was stopped; its finished steps are cached");
        }
    }
    let name = format!("{template}:{}", tags.first().unwrap_or(&build));
    let line = if json {
        json!({ "name": name, "templateID": template, "buildID": build }).to_string()
    } else {
        name
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}

async fn follow(api: &Api, template: &str, build: &str) -> Result<()> {
    let mut offset = 0;
    loop {
        let request = about(api, Method::GET, template, &format!("/builds/{build}/status"))?;
        let answer = api.send(request.query(&[("logsOffset", offset), ("limit", 1000)])).await?;
        let Progress { status, log_entries, reason } = api.parse(answer).await?;
        offset += log_entries.len();
        for Entry { level, message } in &log_entries {
            match &**level {
                // The reason says the same.
                "error" => {}
                "warn" => eprintln!("warning: {message}"),
                _ => eprintln!("{message}"),
            }
        }
        match &*status {
            _ if !log_entries.is_empty() => {}
            "ready" => return Ok(()),
            "error" => bail!("{}", reason["message"].as_str().unwrap_or("the build failed")),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

fn row(template: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let number = |key: &str| template[key].as_u64();
    [
        text(&template["templateID"]),
        text(&template["buildStatus"]),
        number("cpuCount").map(|count| count.to_string()),
        number("memoryMB").map(|size| format!("{size} MiB")),
        number("buildCount").map(|count| count.to_string()),
        text(&template["buildID"]),
        age(&template["updatedAt"], now),
    ]
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

fn age(time: &Value, now: Timestamp) -> Option<String> {
    Some(list::brief(now.duration_since(time.as_str()?.parse().ok()?)))
}
