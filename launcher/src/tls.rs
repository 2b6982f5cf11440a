//! Listening with TLS, for clients that know only a domain.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::describe;
use aenv_settings::Tls;
use anyhow::Context;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const CONCURRENT_HANDSHAKES: usize = 1024;
const RELOAD_INTERVAL: Duration = Duration::from_secs(60);

/// An extension of the requests that came this way.
#[derive(Clone)]
pub struct OverTls;

pub struct TlsListener {
    settings: Tls,
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    loaded_at: Instant,
    /// Apart, so that a slow client holds no other up.
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl TlsListener {
    pub fn bind(settings: Tls) -> anyhow::Result<Self> {
        let (acceptor, address) = (load(&settings)?, settings.address);
        let tcp = crate::host::listen(address)?;
        tracing::info!("listening on https://{}", tcp.local_addr()?);
        Ok(Self { settings, tcp, acceptor, loaded_at: Instant::now(), handshakes: JoinSet::new() })
    }

    fn begin_handshake(&mut self, stream: TcpStream, peer: SocketAddr) {
        if self.loaded_at.elapsed() > RELOAD_INTERVAL {
            self.loaded_at = Instant::now();
            match load(&self.settings) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => {
                    tracing::warn!(error = describe(&*error), "the earlier certificate stays in use")
                }
            }
        }
        _ = stream.set_nodelay(true);
        let handshake = timeout(HANDSHAKE_PATIENCE, self.acceptor.accept(stream));
        self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, peer)) });
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < CONCURRENT_HANDSHAKES;
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.tcp), if has_room => {
                    self.begin_handshake(stream, peer);
                }
                Some(done) = self.handshakes.join_next() => if let Ok(Some(client)) = done {
                    return client;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    rustls::crypto::ring::default_provider().into()
}

fn load(Tls { certificate, key, .. }: &Tls) -> anyhow::Result<TlsAcceptor> {
    let read = |path: &std::path::Path| {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read(certificate)?).flatten().collect();
    anyhow::ensure!(!chain.is_empty(), "{} holds no certificate in PEM", certificate.display());
    let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
        .with_context(|| format!("{} holds no unencrypted private key in PEM", key.display()))?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = (builder.with_no_client_auth().with_single_cert(chain, secret))
        .with_context(|| format!("{} cannot be used with {}", certificate.display(), key.display()))?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
