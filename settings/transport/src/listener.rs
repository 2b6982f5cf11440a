//! Accepting connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_settings::Tls;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::pem::{self, Renewed};
use crate::{Error, Stream};

/// A trainer opens thousands of connections at once, and one that finds no room waits a second or more.
const BACKLOG: u32 = 8192;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const CONCURRENT_HANDSHAKES: usize = 1024;

pub struct Listener {
    tcp: TcpListener,
    address: SocketAddr,
    tls: Option<Arc<Renewed<ServerConfig>>>,
    /// Apart, so that a slow client holds no other up.
    handshakes: JoinSet<Option<(Stream, SocketAddr)>>,
}

impl Listener {
    pub fn plain(address: SocketAddr) -> Result<Self, Error> {
        Self::bind(address, None)
    }

    /// For any client.
    pub fn with_tls(Tls { address, pair }: Tls) -> Result<Self, Error> {
        Self::bind(address, Some(Renewed::new(move || pem::server(&pair, None))?))
    }

    pub(crate) fn bind(address: SocketAddr, tls: Option<Arc<Renewed<ServerConfig>>>) -> Result<Self, Error> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let tcp = socket.listen(BACKLOG)?;
            Ok(Self { address: tcp.local_addr()?, tcp, tls, handshakes: JoinSet::new() })
        };
        listen().map_err(|source| Error::Listen { address, source })
    }

    /// With the port that it got, if it asked for 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < CONCURRENT_HANDSHAKES;
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.tcp), if has_room => {
                    _ = stream.set_nodelay(true);
                    let Some(tls) = &self.tls else { return (Stream::Left(stream), peer) };
                    let handshake = timeout(HANDSHAKE_PATIENCE, TlsAcceptor::from(tls.get()).accept(stream));
                    self.handshakes.spawn(async move {
                        Some((Stream::Right(Box::new(handshake.await.ok()?.ok()?.into())), peer))
                    });
                }
                Some(done) = self.handshakes.join_next() => if let Ok(Some(client)) = done {
                    return client;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}
