//! Listening and connecting, with or without TLS.
//!
//! A [`Listener`] serves clients, or through [`Trust`] the other parts of a cluster. Those show a shared secret with
//! each request, and with TLS also a certificate, both ways. Renewed certificates are taken up within a minute.

mod listener;
mod pem;
mod trust;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::either::Either;

pub use listener::Listener;
pub use pem::provider;
pub use trust::Trust;

pub type Stream = Either<TcpStream, Box<tokio_rustls::TlsStream<TcpStream>>>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("cannot read {path}")]
    Read { path: PathBuf, source: io::Error },
    #[error("{path} holds no {what} in PEM")]
    Lacks { path: PathBuf, what: &'static str },
    #[error("{certificate} cannot be used with {with}")]
    Unusable { certificate: PathBuf, with: PathBuf, source: Box<dyn std::error::Error + Send + Sync> },
}

/// Hashes are compared, so that not even the length shows.
pub fn same_secret(secret: &[u8], offered: &[u8]) -> bool {
    Sha256::digest(secret)[..].ct_eq(&Sha256::digest(offered)[..]).into()
}

/// Waits for SIGTERM or SIGINT, which by themselves do not end a container's first process.
pub async fn told_to_end() -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}

/// Each connection is an open file, and the usual limit is a thousand.
pub fn allow_most_files() -> io::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
