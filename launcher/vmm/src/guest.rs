//! The host's way to a guest: connections to its ports, and envd's control protocol.
//!
//! All that a guest says is hostile, so every answer is bounded in size and in time.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use aenv_envd_control::{
    Activity, CONTROL_PORT, Call, Failure, GUEST_ADDRESS, Init, Layout, MAX_REPLY_BYTES, Reply, Report,
    Request, VERSION,
};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::console::printable;
use crate::slot::Namespace;

/// The first wait for an answer to a control connection. Each further wait is twice as long, up to the last.
const FIRST_REDIAL: Duration = Duration::from_millis(10);
const LAST_REDIAL: Duration = Duration::from_millis(320);
/// Older attempts are given up, since by then TCP has repeated their first packet itself.
const MAX_DIALS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum GuestError {
    #[error("envd did not answer within {0:?}")]
    TimedOut(Duration),
    #[error("cannot talk to envd: {0}")]
    Link(#[from] io::Error),
    #[error("envd's answer is malformed")]
    Malformed,
    #[error("in the guest: {0}")]
    Failed(Failure),
}

/// Reaches whichever VM runs in one slot, until the slot is released. Cheap to clone.
#[derive(Clone)]
pub struct Guest(Arc<Shared>);

struct Shared {
    /// Absent once the slot has been released.
    link: Mutex<Option<Link>>,
    released: CancellationToken,
    layout: Mutex<Option<Layout>>,
}

struct Link {
    namespace: Arc<Namespace>,
    /// Each is open, since a [`Connection`] takes itself out before it closes.
    connections: HashSet<RawFd>,
}

impl Guest {
    pub(crate) fn new(namespace: Arc<Namespace>) -> Self {
        let link = Link { namespace, connections: HashSet::new() };
        let (released, layout) = Default::default();
        Self(Arc::new(Shared { link: Some(link).into(), released, layout }))
    }

    /// A guest that has been killed sends no resets, so they are made up here.
    pub(crate) fn close(&self) {
        self.0.released.cancel();
        let mut link = self.0.link.lock();
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as libc::sa_family_t, sa_data: [0; 14] };
        for fd in link.take().into_iter().flat_map(|link| link.connections) {
            // SAFETY: the address outlives the call, and the lock keeps the descriptor open.
            unsafe { libc::connect(fd, &raw const nowhere, size_of_val(&nowhere) as libc::socklen_t) };
        }
    }

    /// Connects to a port of the guest.
    ///
    /// Fails with `ConnectionRefused` if nothing listens there, and for envd's control port; and with
    /// `NotConnected` once the slot is released. To a frozen guest it waits for as long as TCP does.
    pub async fn connect(&self, port: u16) -> io::Result<Connection> {
        if port == CONTROL_PORT {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        self.dial(port).await
    }

    /// Connects to a port that the guest has bound only to its loopback, by way of envd.
    pub async fn connect_loopback(&self, port: u16) -> io::Result<Connection> {
        if port == CONTROL_PORT {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let mut connection = self.dial(CONTROL_PORT).await?;
        let mut line = serde_json::to_vec(&Request { version: VERSION, call: Call::Tunnel { port } })?;
        line.push(b'\n');
        connection.write_all(&line).await?;
        line.clear();
        // Byte by byte, since what follows the line is the port's own.
        while !line.ends_with(b"\n") && (line.len() as u64) < MAX_REPLY_BYTES {
            line.push(connection.read_u8().await?);
        }
        match serde_json::from_slice::<Reply>(&line)?.failure {
            None => Ok(connection),
            Some(_) => Err(io::ErrorKind::ConnectionRefused.into()),
        }
    }

    /// What the guest uses, and the next of its events, which it then forgets.
    pub async fn report(&self, patience: Duration) -> Result<Report, GuestError> {
        self.call(patience, || Call::Report).await?.report.ok_or(GuestError::Malformed)
    }

    /// Waits for a booting guest's envd.
    pub async fn wait_ready(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::Ping).await.map(drop)
    }

    /// Gives a restored guest the time, fresh randomness and its identity. It must follow every restore, before
    /// any other connection is made. Repeating it does no harm, except to open connections.
    pub async fn init(&self, init: &Init, patience: Duration) -> Result<(), GuestError> {
        let call =
            || Call::Init { now: SystemTime::now(), entropy: rand::random(), sandbox: init.clone().into() };
        self.call(patience, call).await.map(drop)
    }

    /// Corrects the clock of a guest that was frozen and thawed in place. Connections are kept.
    pub async fn set_clock(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::SetClock { now: SystemTime::now() }).await.map(drop)
    }

    /// Makes the root drive a clean ext4 that holds all that the guest has written, and keeps it so: commands
    /// that write wait until [`Self::thaw_disk`], [`Self::set_clock`] or [`Self::init`]. Safe to repeat.
    /// Thaw after an error too, since a freeze that timed out still goes on.
    pub async fn freeze_disk(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::FreezeDisk).await.map(drop)
    }

    /// Returns once the drives hold all that the guest wrote before the call, some of it in their journals.
    pub async fn sync_disk(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::SyncDisk).await.map(drop)
    }

    /// Does nothing unless the disk is frozen.
    pub async fn thaw_disk(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::ThawDisk).await.map(drop)
    }

    pub async fn activity(&self, patience: Duration) -> Result<Activity, GuestError> {
        self.call(patience, || Call::Activity).await?.activity.ok_or(GuestError::Malformed)
    }

    /// Makes the guest write out and free all page cache that no process maps. The balloon then hands that to
    /// the host, starting two seconds later, at 128 MiB a second or more.
    pub async fn reclaim(&self, patience: Duration) -> Result<(), GuestError> {
        self.call(patience, || Call::Reclaim).await.map(drop)
    }

    /// What it takes to find the guest's free pages, as of envd's latest answer to any call.
    pub fn layout(&self) -> Option<Layout> {
        *self.0.layout.lock()
    }

    /// The call is made only once the guest listens, so that the time in it is fresh.
    async fn call(&self, patience: Duration, call: impl FnOnce() -> Call) -> Result<Reply, GuestError> {
        let exchange = async {
            let mut connection = self.dial_control().await?;
            let mut line = serde_json::to_vec(&Request { version: VERSION, call: call() })?;
            line.push(b'\n');
            connection.write_all(&line).await?;
            line.clear();
            BufReader::new(connection.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut line).await?;
            io::Result::Ok(line)
        };
        let line = timeout(patience, exchange).await.map_err(|_| GuestError::TimedOut(patience))??;
        let reply = serde_json::from_slice::<Reply>(&line).map_err(|_| GuestError::Malformed)?;
        *self.0.layout.lock() = reply.layout;
        match reply.failure {
            None => Ok(reply),
            Some(Failure { kind, message }) => {
                Err(GuestError::Failed(Failure { kind, message: printable(&message) }))
            }
        }
    }

    /// The first packets to a new VM can be lost while its link comes up, and TCP would wait a second before
    /// it tried again. So attempts overlap, and the first to succeed is used.
    async fn dial_control(&self) -> io::Result<Connection> {
        let mut dials = FuturesUnordered::new();
        let mut delay = FIRST_REDIAL;
        loop {
            dials.push(timeout(LAST_REDIAL * MAX_DIALS as u32, self.dial(CONTROL_PORT)));
            let mut redial = std::pin::pin!(sleep(delay));
            loop {
                tokio::select! {
                    Some(outcome) = dials.next() => match outcome {
                        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                        Ok(result) => return result,
                        Err(_elapsed) => {}
                    },
                    () = &mut redial => break,
                }
            }
            delay = LAST_REDIAL.min(delay * 2);
        }
    }

    async fn dial(&self, port: u16) -> io::Result<Connection> {
        let released = || io::Error::new(io::ErrorKind::NotConnected, "the VM has ended");
        let namespace = self.0.link.lock().as_ref().ok_or_else(released)?.namespace.clone();
        let connecting = namespace.visit(TcpSocket::new_v4)?.connect((GUEST_ADDRESS, port).into());
        let stream = self.0.released.run_until_cancelled(connecting).await.ok_or_else(released)??;
        stream.set_nodelay(true)?;
        self.0.link.lock().as_mut().ok_or_else(released)?.connections.insert(stream.as_raw_fd());
        Ok(Connection { stream, guest: self.clone() })
    }
}

/// A TCP connection to a guest. It is reset when the guest's slot is released.
pub struct Connection {
    stream: TcpStream,
    guest: Guest,
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(link) = self.guest.0.link.lock().as_mut() {
            link.connections.remove(&self.stream.as_raw_fd());
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
