//! `aenv output`: a sandbox's recent commands, and what they printed.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{ArgGroup, Args};
use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Api;
use crate::envd::{CONNECTION_LOST, End, Envd, MAX_MESSAGE_BYTES};
use crate::text::printable;
use crate::{list, session};

/// `EX_TEMPFAIL` of sysexits(3). Success would pass for the command's.
const STILL_RUNNING: u8 = 75;

const COLUMNS: [&str; 6] = ["PID", "TAG", "AGE", "STATUS", "BYTES", "COMMAND"];

#[derive(Args)]
#[command(group = ArgGroup::new("command").args(["pid", "tag"]))]
pub struct Arguments {
    id: String,
    #[command(flatten)]
    query: Query,
}

#[derive(Args, Serialize)]
struct Query {
    /// The command's process ID; with neither this nor a tag, commands are listed
    pid: Option<u32>,
    /// The latest command with this tag, which the variable AENV_TAG gives it
    #[arg(long)]
    tag: Option<String>,
    /// Skip this much of its standard output
    #[arg(long = "from-stdout", default_value_t = 0, value_name = "BYTES", requires = "command")]
    stdout: u64,
    /// Skip this much of its standard error
    #[arg(long = "from-stderr", default_value_t = 0, value_name = "BYTES", requires = "command")]
    stderr: u64,
    /// Skip this much of what its terminal showed
    #[arg(long = "from-pty", default_value_t = 0, value_name = "BYTES", requires = "command")]
    pty: u64,
    /// Go on until the command ends; otherwise the status is 75 while it runs
    #[arg(short, long, requires = "command")]
    follow: bool,
    /// Cut off its other clients, one of which may have stalled and hold it up
    #[arg(long, requires = "command")]
    takeover: bool,
}

#[derive(Deserialize)]
struct Reading {
    stdout: Piece,
    stderr: Piece,
    pty: Piece,
    end: Option<End>,
}

#[derive(Deserialize)]
struct Piece {
    dropped: u64,
    data: String,
    next: u64,
}

pub async fn run(api: &Api, Arguments { id, query }: Arguments, json: bool) -> Result<ExitCode> {
    let sandbox = api.running(&api.whole_id(&id).await?).await?;
    let envd = Envd { api, sandbox: &sandbox };
    if query.pid.is_none() && query.tag.is_none() {
        let mut lines = Lines::open(api, envd.request(Method::GET, "/commands")).await?;
        let listing: Value = serde_json::from_slice(&lines.next().await?)?;
        let commands = listing["commands"].as_array().context("envd sent no list of commands")?;
        return list::print_table(commands, json, COLUMNS, row).map(|()| ExitCode::SUCCESS);
    }
    let mut lines = Lines::open(api, envd.request(Method::GET, "/commands/output").query(&query)).await?;
    let mut resume = None;
    loop {
        let line = lines.next().await.map_err(|error| match &resume {
            Some(flags) => anyhow!("{error}; go on with {flags}"),
            None => error,
        })?;
        let line: Value = serde_json::from_slice(&line).context(CONNECTION_LOST)?;
        let reading = Reading::deserialize(&line).map_err(|_| anyhow!("envd's answer is malformed"))?;
        if json {
            writeln!(io::stdout(), "{line}")?;
        } else {
            reading.stdout.print("stdout", io::stdout())?;
            reading.pty.print("the terminal", io::stdout())?;
            reading.stderr.print("stderr", io::stderr())?;
        }
        if let Some(end) = &reading.end {
            return Ok(session::report_end(end));
        }
        let flags = resume.insert(reading.flags_to_resume());
        if !query.follow {
            eprintln!("aenv: the command is still running; go on with {flags}");
            return Ok(ExitCode::from(STILL_RUNNING));
        }
    }
}

impl Reading {
    fn flags_to_resume(&self) -> String {
        match self.pty.next {
            0 => format!("--from-stdout {} --from-stderr {}", self.stdout.next, self.stderr.next),
            next => format!("--from-pty {next}"),
        }
    }
}

impl Piece {
    fn print(&self, name: &str, mut output: impl Write) -> Result<()> {
        if self.dropped > 0 {
            eprintln!("aenv: {} bytes of {name} are no longer kept", self.dropped);
        }
        output.write_all(&BASE64_STANDARD.decode(&self.data)?)?;
        Ok(output.flush()?)
    }
}

/// The lines of a reply, each of bounded length. The last needs no line feed.
struct Lines {
    response: Response,
    buffer: Vec<u8>,
}

impl Lines {
    async fn open(api: &Api, request: RequestBuilder) -> Result<Self> {
        let response = api.send(request).await.map_err(|error| anyhow!(printable(&format!("{error:#}"))))?;
        Ok(Self { response, buffer: Vec::new() })
    }

    async fn next(&mut self) -> Result<Vec<u8>> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.buffer[searched..].iter().position(|&byte| byte == b'\n') {
                return Ok(self.buffer.drain(..=searched + at).collect());
            }
            searched = self.buffer.len();
            ensure!(searched <= MAX_MESSAGE_BYTES, "envd's answer is too long");
            match self.response.chunk().await {
                Ok(Some(chunk)) => self.buffer.extend_from_slice(&chunk),
                Ok(None) if searched > 0 => return Ok(std::mem::take(&mut self.buffer)),
                _ => return Err(anyhow!(CONNECTION_LOST)),
            }
        }
    }
}

fn row(command: &Value, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
    let text = |value: &Value| value.as_str().map(String::from);
    let started = command["startedAt"].as_str().and_then(|at| at.parse::<Timestamp>().ok());
    let end = &command["end"];
    let status = match (text(&end["error"]).or(text(&end["status"])), command["processes"].as_u64()) {
        (None, _) => "running".into(),
        (Some(status), Some(left @ 1..)) => format!("{status}; left {left} running"),
        (Some(status), _) => status,
    };
    let sizes = command["bytes"].as_object().map(|sizes| sizes.values().filter_map(Value::as_u64));
    [
        command["pid"].as_u64().map(|pid| pid.to_string()),
        text(&command["tag"]),
        started.map(|at| list::brief(now.duration_since(at))),
        Some(status),
        sizes.map(|sizes| sizes.fold(0, u64::saturating_add).to_string()),
        text(&command["command"]),
    ]
}
