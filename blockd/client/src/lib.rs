//! The protocol of `aenv-blockd`, and its client.
//!
//! The client starts the daemon when none answers, and asks again when it dies mid-request, so callers see
//! a restart of blockd as a slow reply.

pub mod cache;
mod image;
pub mod protocol;
pub mod unit;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::SnapshotId;
use aenv_settings::{Settings, SocketPath};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::Instant;

use cache::Progress;
pub use protocol::{
    Attach, Attached, AttachedMemory, Capture, Fault, GuestProcess, Holding, MachineState, MemoryCapture,
    MemorySource, OnFault, Refusal, RefusalKind, Sharing, Status, Subject,
};
use protocol::{Envelope, Interim, Reply, Request};

/// Long enough for a daemon to take over thousands of devices.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const ATTEMPTS: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("aenv-blockd is not running for {0}; `aenv-server` starts it")]
    NotRunning(PathBuf),
    #[error("only root may use aenv-blockd of {0}; run this with sudo")]
    NotPermitted(PathBuf),
    #[error("cannot start aenv-blockd: {0}")]
    Start(String),
    #[error("cannot talk to aenv-blockd")]
    Connection(#[source] io::Error),
    #[error("{0} is not a disk that `aenv-image attach` made")]
    NotAttached(PathBuf),
    #[error("{0} is read-only, so there is nothing to commit; attach with --writable")]
    ReadOnly(PathBuf),
    #[error("{path} is still in use by {by}; unmount it first, so that all of its writes are in the image")]
    InUse { path: PathBuf, by: String },
    #[error("cannot open {path}")]
    Open { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
}

#[derive(Clone, Debug)]
pub struct Client {
    settings: Settings,
    /// Held while the daemon is being started. `None` in a client that never starts it.
    starting: Option<Arc<Mutex<()>>>,
}

impl Client {
    /// A client that starts blockd, detached, whenever none is running.
    pub fn new(settings: &Settings) -> Self {
        Self { settings: settings.clone(), starting: Some(Arc::default()) }
    }

    /// A client that fails with [`Error::NotRunning`] instead.
    pub fn without_starting(settings: &Settings) -> Self {
        Self { settings: settings.clone(), starting: None }
    }

    pub async fn attach(&self, attach: Attach) -> Result<Attached, Error> {
        self.call(Request::Attach(attach)).await
    }

    /// Removes an owner's devices, with whatever was written since its last capture. Held requests fail.
    pub async fn detach(&self, owner: &str) -> Result<(), Error> {
        self.call(Request::Detach { owner: owner.into() }).await
    }

    pub async fn capture(&self, capture: Capture) -> Result<(), Error> {
        self.call(Request::Capture(capture.into())).await
    }

    /// Hurries a capture's upload and waits for it. It fails if an attempt does; the attempts go on.
    pub async fn await_durable(&self, snapshot: SnapshotId) -> Result<(), Error> {
        self.call(Request::AwaitDurable { snapshot, hurry: true }).await
    }

    /// The same, but the upload takes its own time.
    pub async fn follow_upload(&self, snapshot: SnapshotId) -> Result<(), Error> {
        self.call(Request::AwaitDurable { snapshot, hurry: false }).await
    }

    /// Waits until the captures that are not durable are within their bound, and fails if that takes long.
    pub async fn await_room(&self) -> Result<(), Error> {
        self.call(Request::AwaitRoom).await
    }

    /// Stops keeping, and uploading, a snapshot that was captured here. Devices that were attached from it
    /// are not affected, and it stays in the store if a name or a deed leads to it.
    pub async fn release(&self, snapshot: SnapshotId) -> Result<(), Error> {
        self.call(Request::Release { snapshot }).await
    }

    /// Waits until the storage faults are no longer those in `known`, and returns them all.
    pub async fn await_faults(&self, known: Vec<Fault>) -> Result<Vec<Fault>, Error> {
        self.call(Request::AwaitFaults { known }).await
    }

    /// For how long, since its attach, at least one of an owner's requests has waited for the store or for failing
    /// storage. It is zero once the owner has detached.
    ///
    /// `process` is the one that maps its memory file, and is remembered. Until one is given, the page faults of all
    /// who share that file count.
    pub async fn stalled(&self, owner: &str, process: Option<u32>) -> Result<Duration, Error> {
        self.call(Request::Stalled { owner: owner.into(), process }).await
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.call(Request::Status).await
    }

    /// In Prometheus's text format.
    pub async fn metrics(&self) -> Result<String, Error> {
        self.call(Request::Metrics).await
    }

    /// Has the daemon ask the store whether this node was given up, and returns its [`Status::life`] after that.
    pub async fn confirm(&self) -> Result<u64, Error> {
        self.call(Request::Confirm).await
    }

    /// Waits until [`Status::life`] is another.
    pub async fn await_life(&self, known: u64) -> Result<(), Error> {
        self.call(Request::AwaitLife { known }).await
    }

    /// Repeat it every few seconds, since a new daemon knows nothing of it. Returns the layers that were last used.
    pub async fn share(&self, sharing: Sharing) -> Result<Vec<Holding>, Error> {
        self.call(Request::Share(sharing)).await
    }

    /// Ends the daemon. Its devices stall until another takes over.
    pub async fn exit(&self) -> Result<(), Error> {
        self.call(Request::Exit).await
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        self.call_with_progress(request, drop).await
    }

    async fn call_with_progress<T: DeserializeOwned>(
        &self,
        request: Request,
        mut report: impl FnMut(Progress),
    ) -> Result<T, Error> {
        let envelope = Envelope { version: protocol::VERSION, store: self.settings.store.clone(), request };
        let mut line = serde_json::to_vec(&envelope).map_err(|error| Error::Connection(error.into()))?;
        line.push(b'\n');
        let mut attempt = 1;
        loop {
            match exchange::<T>(self.connect().await?, &line, &mut report).await {
                Ok(reply) => return Ok(reply?),
                Err(error) if attempt == ATTEMPTS => return Err(Error::Connection(error)),
                Err(_) => attempt += 1,
            }
        }
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        if let Some(stream) = self.try_connect().await? {
            return Ok(stream);
        }
        let starting =
            self.starting.as_ref().ok_or_else(|| Error::NotRunning(self.settings.home.root().into()))?;
        let _only_starter = starting.lock().await;
        match self.try_connect().await? {
            Some(stream) => Ok(stream),
            None => self.start().await,
        }
    }

    /// `None` if nothing is listening.
    async fn try_connect(&self) -> Result<Option<UnixStream>, Error> {
        let connect = async {
            UnixStream::connect(&SocketPath::new(&self.settings.home.blockd(), protocol::SOCKET)?).await
        };
        connect.await.map(Some).or_else(|error| match error.kind() {
            // A reset is from a daemon that died just as the connection was made.
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => {
                Ok(None)
            }
            io::ErrorKind::PermissionDenied => Err(Error::NotPermitted(self.settings.home.root().into())),
            _ => Err(Error::Connection(error)),
        })
    }

    /// `None` if systemd does not start it.
    async fn start_unit(&self) -> Result<Option<UnixStream>, Error> {
        let attempts = async {
            // For a moment, systemd takes a daemon that was killed for one that runs.
            while unit::start(&self.settings.home).await {
                if let Some(stream) = self.try_connect().await? {
                    return Ok(Some(stream));
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Ok(None)
        };
        let late = |_| Err(Error::Start("its unit does not come up; see `journalctl -u aenv-blockd`".into()));
        tokio::time::timeout(START_TIMEOUT, attempts).await.unwrap_or_else(late)
    }

    async fn start(&self) -> Result<UnixStream, Error> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Error::NotPermitted(self.settings.home.root().into()));
        }
        if let Some(stream) = self.start_unit().await? {
            return Ok(stream);
        }
        let log_path = self.settings.home.blockd().join("log");
        let spawn = || {
            self.settings.home.create_private(&self.settings.home.blockd())?;
            let log = File::options().create(true).append(true).open(&log_path)?;
            let mut command = tokio::process::Command::from(self.settings.command("aenv-blockd")?);
            // Its own process group, so that Ctrl-C in the caller's terminal does not reach it.
            command
                .process_group(0)
                .current_dir("/")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(log)
                .spawn()
        };
        let mut child = spawn().map_err(|error: io::Error| Error::Start(error.to_string()))?;
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let ended = child.try_wait().is_ok_and(|status| status.is_some());
            // Even if ours ended, it may have given way to one that another program started.
            if let Some(stream) = self.try_connect().await? {
                tokio::spawn(async move { child.wait().await });
                return Ok(stream);
            }
            if ended || Instant::now() > deadline {
                let log = fs::read(&log_path).unwrap_or_default();
                let last =
                    String::from_utf8_lossy(&log).lines().last().unwrap_or("it said nothing").to_owned();
                return Err(Error::Start(format!("{last} (see {})", log_path.display())));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn exchange<T: DeserializeOwned>(
    mut stream: UnixStream,
    request: &[u8],
    mut report: impl FnMut(Progress),
) -> io::Result<Reply<T>> {
    stream.write_all(request).await?;
    let mut reader = BufReader::with_capacity(protocol::BUFFER_SIZE, stream);
    loop {
        let mut line = Vec::new();
        (&mut reader).take(protocol::MAX_MESSAGE).read_until(b'\n', &mut line).await?;
        match serde_json::from_slice(&line) {
            Ok(Interim::Progress(progress)) => report(progress),
            Err(_) => return Ok(serde_json::from_slice(&line)?),
        }
    }
}
