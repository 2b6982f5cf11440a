//! Network namespaces, and doing things inside one.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, setns, unshare};

use crate::{Error, Result, during};

/// The guest's device, in its own namespace.
pub const TAP: &str = "tap0";

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Namespace(File);

impl Namespace {
    /// One with nothing in it. Blocks.
    pub fn create() -> io::Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Self::current()
        })
    }

    pub fn current() -> io::Result<Self> {
        Self::open(OWN_NAMESPACE)
    }

    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::open(format!("/proc/{pid}/ns/net"))
    }

    /// Moves the calling thread in.
    pub fn enter(&self) -> io::Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// Does `work` inside, on a thread of its own. Blocks.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        on_own_thread(|| self.enter().and_then(|()| work()))
    }

    /// A socket stays in the namespace that it was made in, so the thread visits for a system call or two.
    pub fn visit<T>(&self, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let home = Self::current()?;
        self.enter()?;
        let made = make();
        if let Err(error) = home.enter() {
            // Any task that ran on this thread from now on would talk to a guest unawares.
            tracing::error!(%error, "cannot leave a network namespace");
            std::process::abort();
        }
        made
    }

    /// How a child of this process can name it.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs a program inside, with `input` as its script. Blocks.
    pub(crate) fn run(&self, program: &'static str, arguments: &[&str], input: &str) -> Result<String> {
        let run = || {
            let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
            let mut command = Command::new(program);
            command.args(arguments).env("PATH", path).env("LC_ALL", "C");
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
            // If it ends early, its complaint says more than the broken pipe.
            _ = child.stdin.take().expect("it is piped").write_all(input.as_bytes());
            child.wait_with_output()
        };
        let output = self.within(run).map_err(during(format!("run `{program}`")))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let complaint = String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default().into();
        Err(Error::Program { program, complaint })
    }

    pub(crate) fn forward_packets(&self) -> Result<()> {
        const SWITCH: &str = "/proc/sys/net/ipv4/ip_forward";
        let turn_on = || if std::fs::read(SWITCH)? == b"1\n" { Ok(()) } else { std::fs::write(SWITCH, "1") };
        self.visit(turn_on).map_err(during("turn on the forwarding of packets"))
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
