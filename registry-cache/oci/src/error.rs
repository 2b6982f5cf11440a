//! Why a registry did not give or take something. No message holds a password, a token or a signed URL.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::StatusCode;
use rustls::{CertificateError, InvalidMessage};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text:?} is not a valid image reference: {reason}")]
    Reference { text: String, reason: &'static str },
    #[error("{0:?} is not a valid mirror; write [REGISTRY=]URL, such as ghcr.io=https://mirror.example")]
    Mirror(String),
    #[error("{0} has no mirror, and only mirrors may be asked")]
    NoMirror(String),
    #[error("cannot get the login for {host} from {origin}: {reason}")]
    Credentials { host: String, origin: String, reason: String },

    #[error("{host} refused the login{detail}; check it, and its rights, with `docker login {host}`")]
    LoginRefused { host: String, detail: String },
    #[error("{host} wants a login, or has no such repository{detail}; run `docker login {host}`")]
    LoginNeeded { host: String, detail: String },
    #[error("{host} has no {what}{detail}")]
    NotFound { host: String, what: String, detail: String },
    #[error(
        "{host} is limiting requests{detail}; try again {}, log in, or use a mirror",
        retry_after.map_or("later".into(), |wait| format!("in {} s", wait.as_secs()))
    )]
    RateLimited { host: String, retry_after: Option<Duration>, detail: String },
    #[error("{host} answered {status} for {what}{detail}")]
    Status { host: String, what: String, status: StatusCode, retry_after: Option<Duration>, detail: String },

    #[error("the connection to {host} failed")]
    Connection { host: String, source: reqwest::Error },
    #[error(
        "the certificate of {host} is not trusted: {reason}; put its authority's certificate in the file that \
         SSL_CERT_FILE names, or allow any with --insecure-registry {host}"
    )]
    Certificate { host: String, reason: String },
    #[error("{0} does not speak TLS; allow plain HTTP with --insecure-registry {0}")]
    NoTls(String),
    #[error("{host} sent only part of {what}")]
    Cut { host: String, what: String },
    #[error("{host} {problem}")]
    Protocol { host: String, problem: String },
    #[error("{0} would be reached by plain HTTP; allow that with --insecure-registry {0}")]
    PlainHttp(String),
    #[error("cannot set up TLS; is the ca-certificates package installed?")]
    Tls(#[source] reqwest::Error),

    #[error("{what} is damaged: its digest is {actual}, not {expected}; get the image again")]
    Digest { what: &'static str, expected: String, actual: String },
    #[error("the digest algorithm {0} is not supported")]
    Algorithm(String),
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
}

impl Error {
    /// Whether the same request may succeed later with nothing changed. The client has already retried.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connection { .. } | Self::Cut { .. } | Self::RateLimited { .. } => true,
            Self::Status { status, .. } => matches!(status.as_u16(), 408 | 500 | 502..=504 | 520..=524),
            _ => false,
        }
    }

    pub(crate) fn connection(host: &str, source: reqwest::Error) -> Self {
        match tls_error(&source) {
            Some(rustls::Error::InvalidCertificate(problem)) => {
                let reason = match problem {
                    CertificateError::UnknownIssuer => "an unknown authority signed it".into(),
                    problem => problem.to_string(),
                };
                Self::Certificate { host: host.into(), reason }
            }
            Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType))
                if source.is_connect() =>
            {
                Self::NoTls(host.into())
            }
            _ => Self::Connection { host: host.into(), source: source.without_url() },
        }
    }

    pub(crate) fn protocol(host: &str, problem: impl Into<String>) -> Self {
        Self::Protocol { host: host.into(), problem: problem.into() }
    }
}

fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    // The source of an `io::Error` is not the error that it wraps, but that one's source.
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref).map(|inner| inner as _);
    error.downcast_ref().or_else(|| tls_error(inner.or(error.source())?))
}
