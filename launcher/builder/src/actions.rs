//! Doing one step in a running guest.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use aenv_recipe::words::{self, Syntax};
use aenv_recipe::{Action, Owner, Source};
use aenv_registry_cache::{Built, Catalogue, ContextId, LogLevel, RunConfig, describe};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, Channel, Command, End, Event, Events};
use crate::error::Failure;
use crate::log::{Log, Transcript, printable};

const SCRIPT: &str = include_str!("guest.bash");
/// These three are as in the script.
const OWN_BIN: &str = "/dev/.aenv/bin";
const STAGING: &str = "/.aenv-build";
const BAD_ARCHIVE: i32 = 65;
const EXPORT: &str = "/.aenv-export.tar";
/// For a folder's name, or an environment.
const MAX_ANSWER: usize = 4 << 20;
const TOOLS_PATIENCE: Duration = Duration::from_secs(600);
/// E2B's figures.
const READY_PATIENCE: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_secs(2);
const DEFAULT_READY_COMMAND: &str = "sleep 20";

/// A guest, as one step finds it.
pub struct Bench<'a> {
    pub agent: Agent,
    pub config: &'a RunConfig,
    pub log: &'a Log,
}

/// The run configuration after an action that needs no guest.
pub fn without_guest(action: &Action, config: &RunConfig) -> Result<Option<RunConfig>, Failure> {
    let mut config = config.clone();
    match action {
        Action::Env { values, expand: false } => config.env.extend(values.clone()),
        Action::Env { values, expand: true } => {
            let is_complete = std::cell::Cell::new(true);
            let lookup = |name: &str| {
                is_complete.set(is_complete.get() && config.env.contains_key(name));
                config.env.get(name).cloned()
            };
            let values = expanded(values, &lookup);
            if !is_complete.get() {
                return Ok(None);
            }
            config.env.extend(values?);
        }
        Action::Workdir(path) if path == "/" => config.workdir = Some(path.clone()),
        Action::User { name, create } if !create || name == "root" || config.user.as_ref() == Some(name) => {
            config.user = Some(name.clone());
        }
        Action::Command { entrypoint, cmd } => {
            config.entrypoint = entrypoint.clone().unwrap_or(config.entrypoint);
            config.cmd = cmd.clone().unwrap_or(config.cmd);
        }
        _ => return Ok(None),
    }
    Ok(Some(config))
}

fn expanded(
    values: &BTreeMap<String, String>,
    lookup: words::Lookup,
) -> Result<Vec<(String, String)>, Failure> {
    values
        .iter()
        .map(|(name, value)| Ok((name.clone(), words::expand(value, Syntax::PLAIN, lookup)?)))
        .collect()
}

/// The sources of an action, each with the number under which the guest looks for it.
pub fn numbered_sources(action: &Action) -> Vec<(usize, &Source)> {
    match action {
        Action::Run { mounts, .. } => {
            mounts.iter().enumerate().filter_map(|(number, it)| Some((number, it.source.as_ref()?))).collect()
        }
        _ => action.sources().into_iter().enumerate().collect(),
    }
}

pub fn context_id(hash: &str) -> ContextId {
    hash.parse().expect("the recipe has been checked")
}

/// Whether the guest could not unpack what it was sent.
pub fn is_bad_archive(action: &Action, failure: &Failure) -> bool {
    matches!((action, failure), (Action::Copy { .. }, Failure::Exit { code: BAD_ARCHIVE, .. }))
}

impl Bench<'_> {
    pub async fn receive_context(
        &self,
        number: usize,
        catalogue: &Catalogue,
        id: ContextId,
    ) -> Result<(), Failure> {
        let context = catalogue.use_context(id).await?.ok_or(Failure::NoContext)?;
        let (report, mut problem) = tokio::sync::mpsc::channel(1);
        let contents = catalogue.read_context(&context).map_err(move |error| {
            _ = report.try_send(error);
            io::ErrorKind::Other.into()
        });
        let sent = self.agent.upload(&format!("{STAGING}/{number}.tar"), contents.boxed()).await;
        match problem.try_recv() {
            Ok(error) if error.is_damage() => {
                catalogue.forget_context(id).await.map(|()| Err(Failure::NoContext))?
            }
            Ok(error) => Err(error.into()),
            Err(_) => Ok(sent?),
        }
    }

    pub async fn receive_from(
        &self,
        number: usize,
        other: &Bench<'_>,
        patterns: &[String],
        parents: bool,
    ) -> Result<(), Failure> {
        let start = ["export_items", EXPORT, if parents { "yes" } else { "" }].into_iter();
        other.script(&start.chain(patterns.iter().map(|it| &**it)).collect::<Vec<_>>()).await?;
        Ok(self.agent.upload(&format!("{STAGING}/{number}.tar"), other.agent.download(EXPORT).await?).await?)
    }

    /// Its sources must have been received. Returns the run configuration that it leaves.
    pub async fn perform(&self, action: &Action) -> Result<RunConfig, Failure> {
        let mut config = self.config.clone();
        match action {
            Action::Run { command, user, env, mounts } => {
                for (number, mount) in mounts.iter().enumerate() {
                    self.script(&["attach", &number.to_string(), &mount.target]).await?;
                }
                let (cmd, args, user, envs) =
                    (command[0].clone(), command[1..].into(), user.clone(), env.clone());
                self.run(&Command { cmd, args, envs, user, cwd: None }, LogLevel::Info).await?;
                if !mounts.is_empty() {
                    self.script(&["detach_all"]).await?;
                }
            }
            Action::Copy { source, destination, owner, mode } => {
                let owner = match owner {
                    Owner::Kept => "",
                    Owner::CurrentUser => self.user(),
                    Owner::Named(name) => name,
                };
                let mut words = vec!["copy", destination, owner, mode.as_deref().unwrap_or_default()];
                if let Source::Context { path: Some(path), .. } = source {
                    words.push(path);
                }
                self.script(&words).await?;
            }
            Action::Env { values, .. } => {
                let args = vec!["/proc/self/environ".into()];
                let all =
                    self.ask(&Command { cmd: format!("{OWN_BIN}/cat"), args, ..Command::default() }).await?;
                let all: BTreeMap<_, _> = all.split('\0').filter_map(|pair| pair.split_once('=')).collect();
                config.env.extend(expanded(values, &|name| all.get(name).map(|&value| value.into()))?);
            }
            Action::Workdir(path) => {
                let found = self.ask(&self.call(&["set_workdir", path])).await?;
                config.workdir = Some(found.replace('\0', ""));
            }
            Action::User { name, .. } => {
                self.script(&["add_user", name]).await?;
                config.user = Some(name.clone());
            }
            Action::AddAccount { as_default } => {
                self.script(&["add_account"]).await?;
                if *as_default {
                    (config.user, config.workdir) = (Some("user".into()), None);
                }
            }
            Action::AddTools => {
                let added = timeout(TOOLS_PATIENCE, self.script(&["add_tools"])).await;
                added.unwrap_or(Err(Failure::Overdue(TOOLS_PATIENCE)))?;
            }
            Action::Command { .. } => unreachable!("it needs no guest"),
        }
        Ok(config)
    }

    /// Brings the guest to the state in which its sandboxes start.
    pub async fn finish(&self, built: &Built, min_free_mib: Option<u64>) -> Result<(), Failure> {
        if let Some(mib) = min_free_mib.filter(|&mib| mib > 0) {
            self.script(&["require_free", &mib.min(u32::MAX.into()).to_string()]).await?;
        }
        let Some(start) = &built.start_command else {
            let Some(ready) = &built.ready_command else { return Ok(()) };
            return self.await_ready(ready).await;
        };
        self.log.info(format!("Starting: {start}"));
        let mut transcript = Transcript::new(self.log, LogLevel::Info);
        let mut events = self.agent.start(&in_login_shell(start)).await?;
        let early_end = async {
            match follow(&mut events, &mut transcript).await {
                Ok(End { exit_code: 0, .. }) => std::future::pending().await,
                ended => ended,
            }
        };
        let outcome = tokio::select! {
            ready = self.await_ready(built.ready_command.as_deref().unwrap_or(DEFAULT_READY_COMMAND)) => Ok(ready),
            ended = early_end => Err(ended),
        };
        let output = transcript.finish();
        outcome.unwrap_or_else(|ended| Err(Failure::Start(exit(ended?, output).into())))?;
        // For whoever starts it from its disk alone.
        self.script(&["sync"]).await
    }

    async fn await_ready(&self, command: &str) -> Result<(), Failure> {
        self.log.info(format!("Waiting until this succeeds: {command}"));
        let (command, mut last) = (in_login_shell(command), String::new());
        let attempts = async {
            loop {
                let failure = match self.run(&command, LogLevel::Debug).await {
                    Err(failure @ Failure::Exit { .. }) => format!(": {}", describe(&failure)),
                    outcome => return outcome,
                };
                if failure != last {
                    self.log.add_output(LogLevel::Info, &format!("Not ready yet{failure}"));
                }
                last = failure;
                sleep(READY_INTERVAL).await;
            }
        };
        let outcome = timeout(READY_PATIENCE, attempts).await;
        outcome.unwrap_or(Err(Failure::NotReady(READY_PATIENCE, last)))
    }

    /// Calls one of the script's functions, or of BusyBox's commands.
    pub async fn script(&self, words: &[&str]) -> Result<(), Failure> {
        self.run(&self.call(words), LogLevel::Info).await
    }

    fn call(&self, words: &[&str]) -> Command {
        let workdir = self.config.workdir.as_deref().unwrap_or_default();
        // With -p, no variable of the image's changes what bash does.
        let start = ["-p", "-c", SCRIPT, "aenv", self.user(), workdir];
        Command {
            cmd: format!("{OWN_BIN}/bash"),
            args: start.iter().chain(words).map(|&word| word.into()).collect(),
            envs: [("LC_ALL".into(), "C".into())].into(),
            cwd: Some("/".into()),
            user: Some("root".into()),
        }
    }

    fn user(&self) -> &str {
        self.config.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("root")
    }

    async fn run(&self, command: &Command, level: LogLevel) -> Result<(), Failure> {
        let mut transcript = Transcript::new(self.log, level);
        let end = follow(&mut self.agent.start(command).await?, &mut transcript).await;
        match (transcript.finish(), end?) {
            (_, End { exit_code: 0, .. }) => Ok(()),
            (output, end) => Err(exit(end, output)),
        }
    }

    /// Returns its standard output.
    async fn ask(&self, command: &Command) -> Result<String, Failure> {
        let mut events = self.agent.start(command).await?;
        let (mut answer, mut transcript) = (Vec::new(), Transcript::new(self.log, LogLevel::Info));
        loop {
            match events.next().await? {
                Event::Output(Channel::Stdout, bytes) if answer.len() < MAX_ANSWER => answer.extend(bytes),
                Event::Output(channel, bytes) => transcript.write(channel, &bytes),
                Event::End(End { exit_code: 0, .. }) => return Ok(String::from_utf8_lossy(&answer).into()),
                Event::End(end) => return Err(exit(end, transcript.finish())),
            }
        }
    }
}

async fn follow(events: &mut Events, transcript: &mut Transcript<'_>) -> Result<End, Failure> {
    loop {
        match events.next().await? {
            Event::Output(channel, bytes) => transcript.write(channel, &bytes),
            Event::End(end) => return Ok(end),
        }
    }
}

fn exit(End { exit_code, status }: End, output: String) -> Failure {
    Failure::Exit { code: exit_code, status: format!("{:.100}", printable(&status)), output }
}

/// As E2B's clients run a command.
fn in_login_shell(script: &str) -> Command {
    Command {
        cmd: "/bin/bash".into(),
        args: ["-l", "-c", script].map(Into::into).into(),
        ..Command::default()
    }
}
