//! How the parts of a cluster know each other.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_settings::Credentials;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::pem::{self, Renewed};
use crate::{Error, Listener, Stream, same_secret};

/// Every part's certificate is for this name, so none has to be made for an address.
const NAME: &str = "aenv.internal";
/// Time for one lost packet.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// A quiet stream from a host that has lost its power must not stay open for ever.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBES: u32 = 6;

#[derive(Clone)]
pub struct Trust {
    secrets: Arc<[String]>,
    server: Option<Arc<Renewed<ServerConfig>>>,
    client: Option<Arc<Renewed<ClientConfig>>>,
}

impl Trust {
    /// Where a request has the secret.
    pub const HEADER: &str = "x-aenv-cluster";

    pub fn load(Credentials { secrets, tls }: &Credentials) -> Result<Self, Error> {
        let server =
            tls.clone().map(|(authority, pair)| Renewed::new(move || pem::server(&pair, Some(&authority))));
        let client =
            tls.clone().map(|(authority, pair)| Renewed::new(move || pem::client(&pair, &authority)));
        Ok(Self { secrets: secrets.clone().into(), server: server.transpose()?, client: client.transpose()? })
    }

    /// The one to show.
    pub fn secret(&self) -> &str {
        self.secrets.first().map_or("", String::as_str)
    }

    pub fn accepts(&self, offered: &[u8]) -> bool {
        self.secrets.iter().fold(false, |found, secret| found | same_secret(secret.as_bytes(), offered))
    }

    /// Whoever serves it must still ask each request for the secret.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        Listener::bind(address, self.server.clone())
    }

    /// `address` is a host and a port.
    pub async fn connect(&self, address: &str) -> io::Result<Stream> {
        let connect = async {
            let tcp = TcpStream::connect(address).await?;
            tcp.set_nodelay(true)?;
            let probes = TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL);
            SockRef::from(&tcp).set_tcp_keepalive(&probes.with_retries(PROBES))?;
            let Some(tls) = &self.client else { return Ok(Stream::Left(tcp)) };
            let name = ServerName::try_from(NAME).expect("it is a name");
            Ok(Stream::Right(Box::new(TlsConnector::from(tls.get()).connect(name, tcp).await?.into())))
        };
        tokio::time::timeout(CONNECT_PATIENCE, connect).await?
    }
}
