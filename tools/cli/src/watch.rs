//! `aenv list --watch`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::api::{Api, status_of};
use crate::list::{self, size};
use crate::terminal::Size;
use crate::text::printable;

const COLUMNS: [&str; 9] = ["ID", "TEMPLATE", "STATE", "CPUS", "CPU", "USED", "MEMORY", "AGE", "ENDS IN"];
/// The most that the server takes.
const IDS_A_REQUEST: usize = 100;
const CONCURRENT_REQUESTS: usize = 4;
/// The summary, a gap, the heading, and the cursor's line.
const OTHER_LINES: usize = 4;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Goes on until it is interrupted. Once the server has answered, it outlasts the server's restarts.
pub async fn run(api: &Api, interval: Duration, json: bool) -> Result<()> {
    let is_screen = !json && io::stdout().is_terminal();
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut has_answered = false;
    loop {
        ticks.tick().await;
        let shown = if is_screen {
            usize::from(Size::current().rows).saturating_sub(OTHER_LINES)
        } else {
            usize::MAX
        };
        let sandboxes = match look(api, shown).await {
            Ok(sandboxes) => sandboxes,
            Err(error) if !has_answered || status_of(&error) == Some(StatusCode::UNAUTHORIZED) => {
                return Err(error);
            }
            Err(error) => {
                eprintln!("aenv: {}", printable(&format!("{error:#}")));
                continue;
            }
        };
        has_answered = true;
        let now = Timestamp::now();
        let text = if json {
            format!("{}\n", json!({ "time": format!("{now:.0}"), "sandboxes": sandboxes }))
        } else if is_screen {
            screen(&sandboxes, shown, now)
        } else {
            let line = |it| format!("{now:.0}\t{}\n", list::cells(row(it, now)).join("\t"));
            sandboxes.iter().map(line).collect()
        };
        io::stdout().write_all(text.as_bytes())?;
    }
}

/// Those that run come first. The first `measured` get `metrics`: asking makes a guest work, so no others are asked.
async fn look(api: &Api, measured: usize) -> Result<Vec<Value>> {
    let mut sandboxes = api.list().await?;
    sandboxes.sort_by_key(|sandbox| !has_vm(sandbox));
    let running = sandboxes.iter().take(measured).filter(|sandbox| has_vm(sandbox));
    let ids: Vec<_> = running.filter_map(|sandbox| sandbox["sandboxID"].as_str()).collect();
    let ask = async |ids: &[&str]| {
        let request = api.control(Method::GET, "/sandboxes/metrics").query(&[("sandbox_ids", ids.join(","))]);
        api.parse::<Value>(api.send(request).await?).await
    };
    let answers: Vec<_> =
        stream::iter(ids.chunks(IDS_A_REQUEST)).map(ask).buffered(CONCURRENT_REQUESTS).try_collect().await?;
    for sandbox in sandboxes.iter_mut().filter_map(Value::as_object_mut) {
        let id = sandbox.get("sandboxID").and_then(Value::as_str).unwrap_or_default();
        let metrics = answers.iter().find_map(|answer| answer["sandboxes"].get(id)).cloned();
        sandbox.insert("metrics".into(), metrics.unwrap_or_default());
    }
    Ok(sandboxes)
}

fn has_vm(sandbox: &Value) -> bool {
    sandbox["state"] == "running" && sandbox["parked"] != true
}

fn screen(sandboxes: &[Value], shown: usize, now: Timestamp) -> String {
    let running = sandboxes.iter().filter(|it| has_vm(it)).count();
    let parked = sandboxes.iter().filter(|it| it["parked"] == true).count();
    let paused = sandboxes.len() - running - parked;
    let hidden = sandboxes.len().checked_sub(shown).filter(|&count| count > 0);
    let hidden = hidden.map(|count| format!("; {count} do not fit")).unwrap_or_default();
    let summary =
        format!("{} UTC  {running} running, {parked} parked, {paused} paused{hidden}", now.strftime("%T"));
    let table = list::aligned(COLUMNS, sandboxes.iter().take(shown).map(|it| list::cells(row(it, now))));
    // A line that wrapped would push the top off the screen.
    let width = usize::from(Size::current().cols);
    let lines = [summary.as_str(), ""].into_iter().chain(table.lines());
    lines.fold(CLEAR_SCREEN.into(), |text, line| format!("{text}{line:.width$}\n"))
}

fn row(sandbox: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let ([id, template, state, cpus, memory, age, end, _], metrics) =
        (list::row(sandbox, now), &sandbox["metrics"]);
    let state = if sandbox["parked"] == true { Some("parked".into()) } else { state };
    let cpu = metrics["cpuUsedPct"].as_f64().map(|share| format!("{share:.0}%"));
    [id, template, state, cpus, cpu, metrics["memUsed"].as_u64().map(size), memory, age, end]
}
