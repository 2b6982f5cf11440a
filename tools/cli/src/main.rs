//! `aenv`: starts, enters, pauses and deletes sandboxes through the server's HTTP API.
//!
//! It knows nothing of the host that it runs on or of the store. `api` speaks the control plane and `envd` a guest's
//! agent; each other module is one command, or how lists and terminals are handled.

mod api;
mod auth;
mod build;
mod credentials;
mod envd;
mod forward;
mod job;
mod key;
mod lineage;
mod list;
mod logs;
mod node;
mod outcome;
mod output;
mod pull;
mod session;
mod snapshot;
mod start;
mod template;
mod terminal;
mod text;
mod transfer;
mod watch;

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use serde_json::{Value, json};

use api::{Api, Once, Wait};
use credentials::Credentials;

/// The status of `exec` and of a shell when aenv failed, rather than the command. Docker uses it too.
const FAILED_TO_RUN: u8 = 125;

/// Work with sandboxes on an aenv server.
///
/// The server and its key are what `aenv auth` saved, unless AENV_URL and AENV_API_KEY say otherwise.
/// The start of a sandbox's ID will do, if no other starts so.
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
        /// Such as http://127.0.0.1:8000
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
        #[command(flatten)]
        finish: template::Finish,
    },
    /// Build a template from a Dockerfile, and print its name
    Build(build::Arguments),
    /// List and delete templates
    #[command(subcommand)]
    Template(template::Command),
    /// Start a sandbox from a template, image or snapshot, and open a shell in it. It pauses at its timeout
    Start {
        #[command(flatten)]
        wish: start::Wish,
        /// Print the sandbox's ID in place of opening a shell
        #[arg(short, long)]
        detach: bool,
        #[command(flatten)]
        once: Once,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Open a shell in a sandbox, resuming it if need be
    Connect {
        id: String,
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
    /// Let a running sandbox live this long from now
    Timeout { id: String, seconds: u32 },
    /// Show a sandbox's changes of state, and the starts and ends of its commands
    Logs {
        id: String,
        /// Go on until the sandbox ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Print a command's recent output again and exit with its status, or list the recent commands
    Output(output::Arguments),
    /// Copy a file or a folder into a sandbox
    Upload {
        id: String,
        /// `-` is standard input
        local: PathBuf,
        /// A relative path starts at the user's home
        #[arg(default_value = "~")]
        remote: String,
    },
    /// Copy a file or a folder out of a sandbox
    Download {
        id: String,
        /// A relative path starts at the user's home
        remote: String,
        /// `-` is standard output
        #[arg(default_value = ".")]
        local: PathBuf,
    },
    /// Make local TCP ports lead to a sandbox's, until interrupted
    PortForward {
        id: String,
        /// With nothing before the colon, any free port is taken
        #[arg(required = true, value_name = "[LOCAL:]PORT")]
        ports: Vec<forward::Ports>,
        /// Where to listen
        #[arg(long, default_value = "127.0.0.1")]
        address: IpAddr,
    },
    /// Start copies of a sandbox as it is now, and print their IDs
    Fork {
        id: String,
        /// How many
        #[arg(long, short = 'n', default_value_t = 1)]
        count: u32,
        #[command(flatten)]
        once: Once,
    },
    /// Take, list, draw, compare and delete snapshots of sandboxes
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
    List {
        /// Go on showing them, with the CPU and memory that each uses, until interrupted
        #[arg(short, long)]
        watch: bool,
        /// How often to look. A guest is measured at most every 5 seconds
        #[arg(long, requires = "watch", default_value_t = 2, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
        interval: u32,
    },
    /// End sandboxes and discard their state
    #[command(visible_alias = "rm")]
    Delete(Ids),
    /// Say why sandboxes ended, and whether the platform was at fault
    Outcome(outcome::Arguments),
    /// Act on all sandboxes and snapshots that have some metadata
    #[command(subcommand)]
    Job(job::Command),
    /// Add, list and revoke API keys, with the server's own
    #[command(subcommand)]
    Key(key::Command),
    /// List a cluster's nodes, and drain them
    #[command(subcommand)]
    Node(node::Command),
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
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
    /// How long the sandbox lives; time in its shell does not count
    #[arg(long, default_value_t = 300, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    let failure = match cli.command {
        Command::Exec { .. } | Command::Connect { .. } | Command::Start { detach: false, .. } => {
            ExitCode::from(FAILED_TO_RUN)
        }
        Command::Output(_) => ExitCode::from(FAILED_TO_RUN),
        _ => ExitCode::FAILURE,
    };
    run(cli).await.unwrap_or_else(|error| {
        // The reader has gone, as `head` does; that is not worth a message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("aenv: {}", text::printable_lines(&format!("{error:#}")));
        }
        failure
    })
}

impl Command {
    /// The one sandbox that it is about.
    fn sandbox(&mut self) -> Option<&mut String> {
        match self {
            Self::Connect { id, .. }
            | Self::Timeout { id, .. }
            | Self::Logs { id, .. }
            | Self::Upload { id, .. }
            | Self::Download { id, .. }
            | Self::PortForward { id, .. }
            | Self::Fork { id, .. }
            | Self::Rollback { id, .. }
            | Self::Snapshot(snapshot::Command::Create { sandbox: id, .. }) => Some(id),
            Self::Snapshot(snapshot::Command::List(filter) | snapshot::Command::Tree { filter, .. }) => {
                filter.sandbox.as_mut()
            }
            Self::Exec { words } => words.first_mut(),
            _ => None,
        }
    }
}

async fn run(Cli { json, mut command }: Cli) -> Result<ExitCode> {
    let api = || Api::new(Credentials::load()?);
    if let Some(id) = command.sandbox() {
        *id = api()?.whole_id(id).await?;
    }
    match command {
        Command::Auth { url, api_key } => auth::run(url, api_key).await?,
        Command::Pull { reference, name, finish } => {
            pull::run(&api()?, &reference, name.as_deref(), &finish, json).await?
        }
        Command::Build(arguments) => build::run(&api()?, arguments, json).await?,
        Command::Template(template::Command::List { name }) => {
            template::list(&api()?, name.as_deref(), json).await?
        }
        Command::Template(template::Command::Delete { names: ids }) => {
            return for_each(&api()?, Ids { ids }, template::delete).await;
        }
        Command::Start { wish, detach, once, source, lifetime } => {
            let (api, cold) = (api()?, wish.cold);
            let spinner = indicatif::ProgressBar::new_spinner().with_message("Starting");
            spinner.enable_steady_tick(Duration::from_millis(100));
            let sandbox = api.create(&wish.into_body(lifetime.timeout, !source.from_disk), cold, &once).await;
            spinner.finish_and_clear();
            let sandbox = sandbox?;
            if !detach {
                eprintln!("Started sandbox {}", sandbox.id);
                return session::shell(&api, &sandbox, lifetime.timeout).await;
            }
            let line = if json { json!({ "sandboxID": sandbox.id }).to_string() } else { sandbox.id };
            writeln!(io::stdout(), "{line}")?;
        }
        Command::Connect { id, lifetime } => {
            let api = api()?;
            return session::shell(&api, &api.resume(&id, lifetime.timeout, true).await?, lifetime.timeout)
                .await;
        }
        Command::Timeout { id, seconds } => api()?.set_timeout(&id, seconds).await?,
        Command::Logs { id, follow } => logs::run(&api()?, &id, follow, json).await?,
        Command::Output(arguments) => return output::run(&api()?, arguments, json).await,
        Command::Upload { id, local, remote } => {
            let api = api()?;
            transfer::upload(&api, &api.running(&id).await?, &local, &remote).await?
        }
        Command::Download { id, remote, local } => {
            let api = api()?;
            transfer::download(&api, &api.running(&id).await?, &remote, &local).await?
        }
        Command::PortForward { id, ports, address } => {
            forward::run(&api()?, &id, address, &ports, json).await?
        }
        Command::Completions { shell } => {
            io::stdout().write_all(&aenv_manual::completions(Cli::command(), shell))?
        }
        Command::Exec { words } => {
            let api = api()?;
            let command = words[1..].strip_prefix(&["--".to_owned()]).unwrap_or(&words[1..]);
            anyhow::ensure!(!command.is_empty(), "no command was given");
            return session::exec(&api, &api.running(&words[0]).await?, command).await;
        }
        Command::Pause { ids, disk_only, wait } => {
            return for_each_sandbox(&api()?, ids, async |api, id| api.pause(id, !disk_only, wait).await)
                .await;
        }
        Command::Resume { ids, source, lifetime } => {
            let resume = async |api: &Api, id: &str| {
                api.resume(id, lifetime.timeout, !source.from_disk).await.map(drop)
            };
            return for_each_sandbox(&api()?, ids, resume).await;
        }
        Command::Fork { id, count, once } => {
            return print_children(&api()?.fork(&id, count, &once).await?, json);
        }
        Command::Snapshot(command) => return snapshot::run(&api()?, command, json).await,
        Command::Outcome(arguments) => outcome::run(&api()?, arguments, json).await?,
        Command::Job(command) => return job::run(&api()?, command, json).await,
        Command::Node(command) => node::run(&api()?, command, json).await?,
        Command::Key(command) => key::run(&api()?, command, json).await?,
        Command::Rollback { id, snapshot, source } => {
            api()?.roll_back(&id, &snapshot, !source.from_disk).await?
        }
        Command::Delete(ids) => {
            return for_each_sandbox(&api()?, ids, async |api, id| api.delete(id).await).await;
        }
        Command::List { watch: true, interval } => {
            watch::run(&api()?, Duration::from_secs(interval.into()), json).await?
        }
        Command::List { watch: false, .. } => list::print(&api()?.list().await?, json)?,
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

async fn for_each_sandbox(
    api: &Api,
    ids: Ids,
    action: impl AsyncFn(&Api, &str) -> Result<()>,
) -> Result<ExitCode> {
    for_each(api, ids, async |api, start| action(api, &api.whole_id(start).await?).await).await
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
            eprintln!("aenv: {}", text::printable_lines(&format!("{id}: {error:#}")));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
