//! The commands that are running, and the clients that follow them.
//!
//! Output is never stored. With no follower it is thrown away; with followers, the slowest sets the pace
//! and the command waits for it. So envd stays small whatever is printed, and a follower misses nothing.
//!
//! A command ends when its own process exits, even if something that it left behind holds its output open.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::launch::{self, Streams};
use super::messages::{self, Info, Input, Selector, Size, Start};
use super::pipe::Pipe;
use super::reaper::{Child, Reaper};
use super::shell::Shell;
use crate::agent::Context;
use crate::error::{Code, Error, Result};
use crate::events::Events;
use crate::rpc::{self, Frame};

/// What a pipe holds by default.
const READ_BYTES: usize = 64 << 10;
/// The most that a pipe can be made to hold, and so the most that a command can leave unread as it exits.
const MAX_PIPE_BYTES: usize = 1 << 20;
/// Frames that may wait for each follower.
const FOLLOWER_FRAMES: usize = 4;
/// How long output may stay open after the exit, for the sake of filters such as `exec > >(tee log)`.
const STRAGGLER_GRACE: Duration = Duration::from_millis(200);

pub struct Processes {
    pub reaper: Arc<Reaper>,
    pub events: Events,
    shell: Shell,
    /// By the IDs that envd knows them by.
    table: Mutex<BTreeMap<i32, Arc<Process>>>,
}

pub struct Process {
    info: Info,
    group: i32,
    terminal: Option<Arc<Pipe>>,
    /// Also held while writing to a terminal, so that two inputs never mix.
    stdin: tokio::sync::Mutex<Option<Pipe>>,
    followers: Mutex<Vec<mpsc::Sender<Frame>>>,
    exited: CancellationToken,
}

/// A source of output, and its name in events.
type Output = (&'static str, Arc<Pipe>);

impl Processes {
    pub fn new(own_dir: &Path) -> io::Result<Self> {
        let (events, table) = Default::default();
        Ok(Self { reaper: Reaper::start()?, events, shell: Shell::install(own_dir)?, table })
    }

    /// Starts a command, with the caller as its first follower. Blocks.
    pub fn start(
        self: Arc<Self>,
        context: &Context,
        request: Start,
        deadline: Option<Instant>,
    ) -> Result<mpsc::Receiver<Frame>> {
        let (command, streams) = launch::prepare(context, &self.shell, &request)?;
        let Child { pid, own_pid, exit } = self.reaper.spawn(command).map_err(|error| {
            Error::invalid(format_args!("cannot start '{}': {error}", request.process.cmd))
        })?;
        let (terminal, stdin, outputs) = match streams {
            Streams::Terminal(terminal) => (Some(terminal.clone()), None, vec![("pty", terminal)]),
            Streams::Pipes { stdin, stdout, stderr } => {
                (None, stdin, vec![("stdout", stdout.into()), ("stderr", stderr.into())])
            }
        };
        let arguments = request.process.args.iter().map(String::as_str);
        self.events.add(own_pid, ["started", &request.process.cmd].into_iter().chain(arguments));
        let process = Arc::new(Process {
            group: pid,
            info: Info { pid: own_pid, tag: request.tag, config: request.process },
            terminal,
            stdin: stdin.into(),
            followers: Mutex::default(),
            exited: CancellationToken::new(),
        });
        let frames = process.follow();
        self.table.lock().insert(pid, process.clone());
        tokio::spawn(self.supervise(process, outputs, exit, deadline));
        Ok(frames)
    }

    pub fn count(&self) -> usize {
        self.table.lock().len()
    }

    pub fn list(&self) -> Vec<Info> {
        self.table.lock().values().map(|process| process.info.clone()).collect()
    }

    pub fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        select(&self.table.lock(), selector).cloned()
    }

    /// Subscribes under the table's lock, so that a command that was found has yet to send its end.
    pub fn follow(&self, selector: &Selector) -> Result<mpsc::Receiver<Frame>> {
        Ok(select(&self.table.lock(), selector)?.follow())
    }

    async fn supervise(
        self: Arc<Self>,
        process: Arc<Process>,
        outputs: Vec<Output>,
        mut exit: oneshot::Receiver<ExitStatus>,
        deadline: Option<Instant>,
    ) {
        let lifetime = async {
            let status = tokio::select! {
                biased;
                status = &mut exit => status.ok(),
                () = rpc::expiry(deadline) => {
                    process.signal(Signal::SIGKILL);
                    let _ = exit.await;
                    None
                }
            };
            self.table.lock().remove(&process.group);
            let how = status.map_or_else(|| "timed out".into(), |status| status.to_string());
            self.events.add(process.info.pid, ["ended:", &how]);
            process.exited.cancel();
            status
        };
        let (status, _) =
            tokio::join!(lifetime, join_all(outputs.into_iter().map(|output| process.pump(output))));
        let last = match status {
            Some(status) => messages::end_event(status),
            None => {
                Frame::end(Err(Error::new(Code::DeadlineExceeded, "the command timed out and was killed")))
            }
        };
        process.publish(last).await;
        process.followers.lock().clear();
    }
}

fn select<'a>(table: &'a BTreeMap<i32, Arc<Process>>, selector: &Selector) -> Result<&'a Arc<Process>> {
    match selector {
        Selector::Pid(pid) => table
            .values()
            .rfind(|process| process.info.pid == pid.cast_signed())
            .ok_or_else(|| format!("pid {pid}")),
        Selector::Tag(tag) => table
            .values()
            .find(|process| process.info.tag.as_ref() == Some(tag))
            .ok_or_else(|| format!("tag {tag}")),
    }
    .map_err(|wanted| Error::new(Code::NotFound, format_args!("no process has {wanted}")))
}

impl Process {
    /// Signals the command's process group, which spares jobs that have moved to a session of their own.
    pub fn signal(&self, signal: Signal) {
        // The only possible failure is that all have just exited.
        let _ = killpg(Pid::from_raw(self.group), signal);
    }

    pub async fn write(&self, input: Input) -> Result<()> {
        let stdin = self.stdin.lock().await;
        let (pipe, data) = match &input {
            Input::Stdin(data) => (stdin.as_ref().ok_or_else(|| lacks("open stdin"))?, data),
            Input::Pty(data) => (self.terminal.as_deref().ok_or_else(|| lacks("terminal"))?, data),
        };
        let written = self.exited.run_until_cancelled(pipe.write_all(data)).await;
        written
            .ok_or_else(|| Error::new(Code::NotFound, "the process has exited"))?
            .map_err(|error| Error::io("write to the process", error))
    }

    pub async fn close_stdin(&self) -> Result<()> {
        if self.terminal.is_some() {
            return Err(Error::new(
                Code::FailedPrecondition,
                "a terminal has no stdin to close; send it Ctrl-D",
            ));
        }
        self.stdin.lock().await.take();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let terminal = self.terminal.as_ref().ok_or_else(|| lacks("terminal"))?;
        terminal.resize(size).map_err(|error| Error::io("resize the terminal", error))
    }

    fn follow(&self) -> mpsc::Receiver<Frame> {
        let (sender, receiver) = mpsc::channel(FOLLOWER_FRAMES);
        let _ = sender.try_send(messages::start_event(self.info.pid));
        let mut followers = self.followers.lock();
        followers.retain(|follower| !follower.is_closed());
        followers.push(sender);
        receiver
    }

    async fn publish(&self, frame: Frame) {
        let followers = self.followers.lock().clone();
        join_all(followers.iter().map(|follower| follower.send(frame.clone()))).await;
    }

    async fn publish_output(&self, name: &str, data: &[u8]) {
        if self.followers.lock().iter().any(|follower| !follower.is_closed()) {
            self.publish(messages::data_event(name, data)).await;
        }
    }

    /// Forwards one output until all that the command itself wrote has been sent.
    async fn pump(&self, (name, pipe): Output) {
        let mut buffer = vec![0; READ_BYTES];
        let mut overdue = std::pin::pin!(async {
            self.exited.cancelled().await;
            tokio::time::sleep(STRAGGLER_GRACE).await;
        });
        loop {
            let length = tokio::select! {
                biased;
                () = &mut overdue => break,
                length = pipe.read(&mut buffer) => length,
            };
            if length == 0 {
                return;
            }
            self.publish_output(name, &buffer[..length]).await;
            // Reading spends none of the task's budget, so a flood could keep the only thread to itself.
            tokio::task::yield_now().await;
        }
        let mut drained = 0;
        while drained < MAX_PIPE_BYTES {
            let length = pipe.read_now(&mut buffer);
            if length == 0 {
                break;
            }
            self.publish_output(name, &buffer[..length]).await;
            drained += length;
        }
        // Closing the pipe would kill what is left behind with SIGPIPE, the next time it printed.
        tokio::spawn(async move {
            while pipe.read(&mut buffer).await > 0 {
                tokio::task::yield_now().await;
            }
        });
    }
}

fn lacks(what: &str) -> Error {
    Error::new(Code::FailedPrecondition, format_args!("the process has no {what}"))
}
