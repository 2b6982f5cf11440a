//! `aenv`: starts, enters, pauses and deletes sandboxes through the server's HTTP API.

mod api;
mod auth;
mod credentials;
mod envd;
mod list;
mod pull;
mod session;
mod snapshot;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use serde_json::{Value, json};

use api::{Api, Wait};
use credentials::Credentials;

/// The status of `exec` and of a shell when aenv failed, rather than the command. Docker uses it too.
const FAILED_TO_RUN: u8 = 125;

/// Work with sandboxes on an aenv server.
///
/// The server and its key are what `aenv auth` saved, unless AENV_URL and AENV_API_KEY say otherwise.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Cli {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check and save a server's URL and API key; asks for what the flags leave out
    Auth {
        #[arg(long, env = credentials::URL_VARIABLE)]
        url: Option<String>,
        #[arg(long, visible_alias = "key", env = credentials::KEY_VARIABLE, hide_env_values = true)]
        api_key: Option<String>,
    },
    /// Have the server import an image from a registry, and print its name
    Pull {
        /// Such as python:3.12 or registry.example/team/task:1
        reference: String,
        /// What to call it [default: the reference]
        #[arg(long)]
        name: Option<String>,
    },
    /// Start a sandbox from a template, image or snapshot, and open a shell in it
    Start {
        name: String,
        /// Print the sandbox's ID in place of opening a shell
        #[arg(short, long)]
        detach: bool,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Run a program in a sandbox, with this process's input, outputs and exit status
    Exec {
        /// The sandbox, then the program and its arguments, which no shell interprets
        // One list, so that clap takes nothing after the ID for a flag of its own.
        #[arg(required = true, num_args = 2.., trailing_var_arg = true, value_names = ["ID", "COMMAND"])]
        words: Vec<String>,
    },
    /// Save sandboxes, with their memory, and stop their VMs
    Pause {
        #[command(flatten)]
        ids: Ids,
        /// Keep a clean filesystem, and no memory
        #[arg(long)]
        disk_only: bool,
        /// Return only when they are this safe; also for those that are paused already
        #[arg(long, value_name = "STATE", default_value = "captured")]
        wait: Wait,
    },
    /// Continue paused sandboxes
    Resume {
        #[command(flatten)]
        ids: Ids,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Start copies of a sandbox as it is now, and print their IDs
    Fork {
        id: String,
        #[arg(long, short = 'n', default_value_t = 1)]
        count: u32,
    },
    /// Take, list and delete snapshots of sandboxes
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Put a sandbox back to one of its snapshots. It keeps its ID, and all since is lost
    Rollback {
        id: String,
        snapshot: String,
        #[command(flatten)]
        source: Source,
    },
    /// List running and paused sandboxes
    #[command(visible_alias = "ls")]
    List,
    /// End sandboxes and discard their state
    #[command(visible_alias = "rm")]
    Delete(Ids),
}

#[derive(Args)]
struct Ids {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

#[derive(Args)]
struct Source {
    /// Leave the saved memory aside, and start from the disk as after a power cut
    #[arg(long)]
    from_disk: bool,
}

#[derive(Args)]
struct Lifetime {
    /// How long the sandbox lives; time in the shell of `aenv start` does not count
    #[arg(long, default_value_t = 300, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let failure = match cli.command {
        Command::Exec { .. } | Command::Start { detach: false, .. } => ExitCode::from(FAILED_TO_RUN),
        _ => ExitCode::FAILURE,
    };
    run(cli).await.unwrap_or_else(|error| {
        // The reader has gone, as `head` does; that is not worth a message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("aenv: {error:#}");
        }
        failure
    })
}

async fn run(Cli { json, command }: Cli) -> Result<ExitCode> {
    let api = || Api::new(Credentials::load()?);
    match command {
        Command::Auth { url, api_key } => auth::run(url, api_key).await?,
        Command::Pull { reference, name } => pull::run(&api()?, &reference, name.as_deref(), json).await?,
        Command::Start { name, detach, source, lifetime } => {
            let api = api()?;
            let sandbox = api.create(&name, lifetime.timeout, !source.from_disk).await?;
            if !detach {
                return session::shell(&api, &sandbox, lifetime.timeout).await;
            }
            let line = if json { json!({ "sandboxID": sandbox.id }).to_string() } else { sandbox.id };
            writeln!(io::stdout(), "{line}")?;
        }
        Command::Exec { words } => {
            let api = api()?;
            let command = words[1..].strip_prefix(&["--".to_owned()]).unwrap_or(&words[1..]);
            anyhow::ensure!(!command.is_empty(), "no command was given");
            return session::exec(&api, &api.running(&words[0]).await?, command).await;
        }
        Command::Pause { ids, disk_only, wait } => {
            return for_each(&api()?, ids, async |api, id| api.pause(id, !disk_only, wait).await).await;
        }
        Command::Resume { ids, source, lifetime } => {
            let resume =
                async |api: &Api, id: &str| api.resume(id, lifetime.timeout, !source.from_disk).await;
            return for_each(&api()?, ids, resume).await;
        }
        Command::Fork { id, count } => return print_children(&api()?.fork(&id, count).await?, json),
        Command::Snapshot(snapshot::Command::Create { sandbox, name, disk_only, wait }) => {
            snapshot::print_taken(
                &api()?.take_snapshot(&sandbox, name.as_deref(), !disk_only, wait).await?,
                json,
            )?
        }
        Command::Snapshot(snapshot::Command::List { sandbox }) => {
            snapshot::list(&api()?, sandbox.as_deref(), json).await?
        }
        Command::Snapshot(snapshot::Command::Delete { snapshots: ids }) => {
            return for_each(&api()?, Ids { ids }, async |api, id| api.delete_snapshot(id).await).await;
        }
        Command::Rollback { id, snapshot, source } => {
            api()?.roll_back(&id, &snapshot, !source.from_disk).await?
        }
        Command::Delete(ids) => return for_each(&api()?, ids, async |api, id| api.delete(id).await).await,
        Command::List => list::print(&api()?.list().await?, json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print_children(children: &[Value], json: bool) -> Result<ExitCode> {
    let ids: Vec<_> = children.iter().filter_map(|child| child["sandbox"]["sandboxID"].as_str()).collect();
    if json {
        writeln!(io::stdout(), "{}", ids.iter().map(|id| json!({ "sandboxID": id })).collect::<Value>())?;
    } else {
        ids.iter().try_for_each(|id| writeln!(io::stdout(), "{id}"))?;
    }
    for message in children.iter().filter_map(|child| child["error"]["message"].as_str()) {
        eprintln!("aenv: a child did not start: {message}");
    }
    Ok(if ids.len() == children.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Goes on past a failure, as `rm` does.
async fn for_each(
    api: &Api,
    Ids { ids }: Ids,
    action: impl AsyncFn(&Api, &str) -> Result<()>,
) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for id in ids {
        if let Err(error) = action(api, &id).await {
            eprintln!("aenv: {id}: {error:#}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
