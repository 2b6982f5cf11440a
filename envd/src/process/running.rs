//! The commands that are running, from their starts to their ends.
//!
//! Output goes to the `history`, which keeps only the last of it, and to the followers, for whom the command
//! waits. So envd stays small whatever is printed.
//!
//! A command ends when its own process exits, even if something that it left behind holds its output open.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::brake::Brake;
use super::disks::Disks;
use super::ending::{Circumstances, End, Reason, TIMED_OUT};
use super::family::{Family, Reach};
use super::history::{History, Record};
use super::launch::{self, Streams};
use super::messages::{self, Channel, Info, Input, Selector, Size, Start};
use super::pipe::Pipe;
use super::reaper::{Child, Reaper};
use super::shell::Shell;
use crate::agent::Context;
use crate::error::{Code, Error, Result};
use crate::events::Events;
use crate::guest::{Cgroup, Cgroups, devices};
use crate::rpc::{self, Frame};

/// What a pipe holds by default.
const READ_BYTES: usize = 64 << 10;
/// The most that a pipe can be made to hold, and so the most that a command can leave unread as it exits.
const MAX_PIPE_BYTES: usize = 1 << 20;
/// Frames that may wait for each follower.
const FOLLOWER_FRAMES: usize = 4;
/// How long output may stay open after the exit, for the sake of filters such as `exec > >(tee log)`.
const STRAGGLER_GRACE: Duration = Duration::from_millis(200);
/// Leftovers that are looked at after each command. More than one, so that the dead cannot pile up.
const LEFTOVERS_CHECKED: usize = 4;
/// The least time between two searches for a fork bomb.
const BRAKE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Processes {
    pub reaper: Arc<Reaper>,
    pub events: Events,
    pub history: History,
    pub disks: Disks,
    shell: Shell,
    /// Absent outside a guest.
    cgroups: Option<Cgroups>,
    /// Opened ahead, since the guest may delete its name.
    null: File,
    /// By the IDs that envd knows them by.
    table: Mutex<BTreeMap<i32, Arc<Process>>>,
    /// Ended commands of which some process may still live.
    leftovers: Mutex<VecDeque<(Arc<Record>, Family)>>,
}

pub struct Process {
    info: Info,
    family: Family,
    record: Arc<Record>,
    terminal: Option<Arc<Pipe>>,
    /// Also held while writing to a terminal, so that two inputs never mix.
    stdin: tokio::sync::Mutex<Option<Pipe>>,
    signal_sent: Mutex<Option<Signal>>,
    has_seen_full_disk: AtomicBool,
    exited: CancellationToken,
}

type Output = (Channel, Arc<Pipe>);

impl Processes {
    pub fn new(own_dir: &Path, cgroups: Option<Cgroups>) -> io::Result<Self> {
        let (events, history, disks, table, leftovers) = Default::default();
        let (reaper, shell, null) = (Reaper::start()?, Shell::install(own_dir)?, File::open("/dev/null")?);
        Ok(Self { reaper, events, history, disks, shell, cgroups, null, table, leftovers })
    }

    /// Starts a command, with the caller as its first follower. Blocks.
    pub fn start(
        self: Arc<Self>,
        context: &Context,
        request: Start,
        deadline: Option<Instant>,
    ) -> Result<mpsc::Receiver<Frame>> {
        let tag = request.tag()?;
        let (Child { pid, own_pid, exit }, streams, cgroup) = self.spawn(context, &request)?;
        let (terminal, stdin, outputs) = match streams {
            Streams::Terminal(terminal) => (Some(terminal.clone()), None, vec![(Channel::Pty, terminal)]),
            Streams::Pipes { stdin, stdout, stderr } => {
                (None, stdin, vec![(Channel::Stdout, stdout.into()), (Channel::Stderr, stderr.into())])
            }
        };
        let info = Info { pid: own_pid, tag, config: request.process };
        let record = self.history.begin(&info);
        self.events.add(own_pid, ["started", &record.heading.command]);
        if let Err(error) = &cgroup {
            self.events.add(own_pid, ["has no limits: cannot make its cgroup:", &error.to_string()]);
        }
        let process = Arc::new(Process {
            info,
            family: Family {
                leader: Pid::from_raw(pid),
                is_on_terminal: terminal.is_some(),
                cgroup: cgroup.unwrap_or_default(),
                brake: Brake::default(),
            },
            record,
            terminal,
            stdin: stdin.into(),
            signal_sent: Mutex::default(),
            has_seen_full_disk: AtomicBool::new(false),
            exited: CancellationToken::new(),
        });
        let frames = process.follow();
        self.table.lock().insert(pid, process.clone());
        tokio::spawn(self.supervise(process, outputs, exit, deadline));
        Ok(frames)
    }

    /// A command runs even if it can have no cgroup, since it may be the one that repairs the guest.
    fn spawn(
        &self,
        context: &Context,
        request: &Start,
    ) -> Result<(Child, Streams, io::Result<Option<Cgroup>>)> {
        // What took the shell may have emptied `/dev` too. With the shell in place, `/dev` is the guest's affair.
        if self.cgroups.is_some() && Shell::image_has_none() {
            let _ = devices::ensure_standard();
        }
        let (mut command, streams) = launch::prepare(context, &self.shell, &self.null, request)?;
        let confine = |cgroups: &Cgroups| {
            let (cgroup, entrance) = cgroups.create()?;
            launch::confine(&mut command, entrance);
            Ok(cgroup)
        };
        let cgroup = self.cgroups.as_ref().map(confine).transpose();
        let child = self.reaper.spawn(command).map_err(|error| {
            cgroup.iter().flatten().for_each(Cgroup::remove);
            let is_shortage = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory);
            let code = if is_shortage { Code::Internal } else { Code::InvalidArgument };
            Error::new(code, format_args!("cannot start '{}': {error}", request.process.cmd))
        })?;
        Ok((child, streams, cgroup))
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

    pub fn signal(&self, selector: &Selector, signal: Signal, reach: Reach) -> Result<()> {
        let process = self.find(selector);
        if let Ok(process) = &process {
            *process.signal_sent.lock() = Some(signal);
            process.family.signal(signal, reach);
            return Ok(());
        }
        let leftovers = self.leftovers.lock();
        let named = leftovers.iter().filter(|(record, _)| record.matches(selector));
        match named.filter(|(_, family)| family.signal_leftovers(signal, reach)).count() {
            0 => process.map(drop),
            _ => Ok(()),
        }
    }

    /// How many of a command's processes live.
    pub fn family_size(&self, wanted: &Arc<Record>) -> usize {
        let mut size = 0;
        self.for_each_family(|record, family| {
            if Arc::ptr_eq(record, wanted) {
                size = family.processes().len();
            }
        });
        size
    }

    /// Runs for ever in a guest, and sleeps while no fork is refused.
    pub async fn brake_fork_bombs(self: Arc<Self>) {
        let Some(cgroups) = &self.cgroups else { return };
        let mut seen = 0;
        loop {
            // It fails while the guest has removed the cgroups, which the next command makes again.
            seen = cgroups.await_refusal(seen).await.unwrap_or(0);
            self.for_each_family(|record, family| {
                if family.cgroup.as_ref().is_some_and(|cgroup| family.brake.apply_if_due(cgroup)) {
                    self.events
                        .add(record.heading.pid, ["frozen for a while: it keeps forking at its limit"]);
                }
            });
            tokio::time::sleep(BRAKE_INTERVAL).await;
        }
    }

    fn for_each_family(&self, mut visit: impl FnMut(&Arc<Record>, &Family)) {
        self.table.lock().values().for_each(|process| visit(&process.record, &process.family));
        self.leftovers.lock().iter().for_each(|(record, family)| visit(record, family));
    }

    async fn supervise(
        self: Arc<Self>,
        process: Arc<Process>,
        outputs: Vec<Output>,
        exit: oneshot::Receiver<ExitStatus>,
        deadline: Option<Instant>,
    ) {
        let pumps = join_all(outputs.into_iter().map(|output| self.pump(&process, output)));
        let (end, _) = tokio::join!(self.await_exit(&process, exit, deadline), pumps);
        // E2B's clients know a timeout by this error.
        let last = match end.reason {
            Reason::Timeout => Frame::end(Err(Error::new(Code::DeadlineExceeded, TIMED_OUT))),
            _ => messages::end_event(&end),
        };
        self.history.conclude(&process.record, end);
        process.record.followers.publish(last).await;
        process.record.followers.dismiss();
        self.clear_leftovers();
    }

    async fn await_exit(
        &self,
        process: &Process,
        mut exit: oneshot::Receiver<ExitStatus>,
        deadline: Option<Instant>,
    ) -> End {
        let (status, is_overdue) = tokio::select! {
            biased;
            status = &mut exit => (status, false),
            () = rpc::expiry(deadline) => {
                process.family.signal(Signal::SIGKILL, Reach::SparingDetached);
                (exit.await, true)
            }
        };
        let mut troubles = process.family.troubles();
        troubles.disk_full = self.check_disks(process);
        let signal_sent = *process.signal_sent.lock();
        let status = status.expect("the reaper answers for every child");
        let end = End::new(status, Circumstances { is_overdue, signal_sent, troubles });
        self.table.lock().remove(&process.family.leader.as_raw());
        self.leftovers.lock().push_back((process.record.clone(), process.family.clone()));
        self.events.add(process.info.pid, ["ended:", end.describe()]);
        process.exited.cancel();
        end
    }

    /// Removes the cgroups of some that have died out.
    fn clear_leftovers(&self) {
        let (mut leftovers, mut empty) = (self.leftovers.lock(), Vec::new());
        for _ in 0..leftovers.len().min(LEFTOVERS_CHECKED) {
            match leftovers.pop_front() {
                Some(leftover) if leftover.1.is_alive() => leftovers.push_back(leftover),
                dead => empty.extend(dead.and_then(|(_, family)| family.cgroup)),
            }
        }
        if !empty.is_empty() {
            tokio::task::spawn_blocking(move || empty.iter().for_each(Cgroup::remove));
        }
    }

    /// Returns whether a disk has been full at any check for this command.
    fn check_disks(&self, process: &Process) -> bool {
        let was_full = process.has_seen_full_disk.load(Ordering::Relaxed) || self.disks.is_any_full();
        process.has_seen_full_disk.store(was_full, Ordering::Relaxed);
        was_full
    }

    /// Forwards one output until all that the command itself wrote has been sent.
    async fn pump(&self, process: &Process, (channel, pipe): Output) {
        let mut buffer = vec![0; READ_BYTES];
        let mut overdue = std::pin::pin!(async {
            process.exited.cancelled().await;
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
            self.forward(process, channel, &buffer[..length]).await;
            // Reading spends none of the task's budget, so a flood could keep the only thread to itself.
            tokio::task::yield_now().await;
        }
        let mut drained = 0;
        while drained < MAX_PIPE_BYTES {
            let length = pipe.read_now(&mut buffer);
            if length == 0 {
                break;
            }
            self.forward(process, channel, &buffer[..length]).await;
            drained += length;
        }
        // Closing the pipe would kill what is left behind with SIGPIPE, the next time it printed.
        tokio::spawn(async move {
            while pipe.read(&mut buffer).await > 0 {
                tokio::task::yield_now().await;
            }
        });
    }

    async fn forward(&self, process: &Process, channel: Channel, data: &[u8]) {
        // A command that meets a full disk often complains, and then makes room before it exits.
        self.check_disks(process);
        self.history.append(&process.record, channel, data);
        if !process.record.followers.is_empty() {
            process.record.followers.publish(messages::data_event(channel, data)).await;
        }
    }
}

fn select<'a>(table: &'a BTreeMap<i32, Arc<Process>>, selector: &Selector) -> Result<&'a Arc<Process>> {
    let mut matching = table.values().filter(|process| process.record.matches(selector));
    match selector {
        Selector::Pid(_) => matching.next_back(),
        Selector::Tag(_) => matching.next(),
    }
    .ok_or_else(|| Error::new(Code::NotFound, format_args!("no process has {selector}")))
}

impl Process {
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
        self.record.followers.add(FOLLOWER_FRAMES, Some(messages::start_event(self.info.pid)))
    }
}

fn lacks(what: &str) -> Error {
    Error::new(Code::FailedPrecondition, format_args!("the process has no {what}"))
}
