//! One HTTP request: which TLS rules hold for it, where it is redirected, and what a failure means.
//!
//! Redirects are followed here and not by the HTTP library, so that each hop gets the rules of its own
//! host, and the login goes only to the origin that it was meant for.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use reqwest::header::{AUTHORIZATION, LOCATION};
use reqwest::{Method, Request, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use crate::retry::retry_after;
use crate::{Error, Result, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent. A pull-through cache can take a while to start on a large blob.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_SIZE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trust {
    Verified,
    Insecure,
    /// As `Insecure`, and never through a proxy.
    Loopback,
}

pub(crate) struct Transport {
    pub settings: Settings,
    /// By trust, then by whether it uploads. Built on first use: loading the system's certificates is slow.
    clients: [[OnceLock<reqwest::Client>; 2]; 3],
}

impl Transport {
    pub fn new(settings: Settings) -> Self {
        Self { settings, clients: Default::default() }
    }

    pub fn trust(&self, url: &Url) -> Trust {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
            Trust::Loopback
        } else if self.settings.is_insecure(url) {
            Trust::Insecure
        } else {
            Trust::Verified
        }
    }

    pub fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        Ok(self.client(&method, &url)?.request(method, url))
    }

    /// Sends a request, and follows no redirect.
    pub async fn send_once(&self, request: Request) -> Result<Response> {
        let host = request.url().authority().to_owned();
        let client = self.client(request.method(), request.url())?;
        client.execute(request).await.map_err(|error| Error::connection(&host, error))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let mut request = request.build().map_err(|error| Error::connection("the registry", error))?;
        let first = request.url().clone();
        for _ in 0..=MAX_REDIRECTS {
            // A body may be a password, so only reads go on to another origin.
            let reads = matches!(*request.method(), Method::GET | Method::HEAD);
            let again = request.try_clone();
            let response = self.send_once(request).await?;
            let next = location(&response).filter(|_| response.status().is_redirection());
            let (Some(next), Some(again)) = (next, again) else { return Ok(response) };
            request = again;
            if next.origin() != first.origin() {
                if !reads {
                    return Ok(response);
                }
                request.headers_mut().remove(AUTHORIZATION);
            }
            *request.url_mut() = next;
        }
        Err(Error::protocol(first.authority(), "redirects in a loop"))
    }

    fn client(&self, method: &Method, url: &Url) -> Result<&reqwest::Client> {
        let (trust, uploads) = (self.trust(url), method == Method::PUT);
        if trust == Trust::Verified && url.scheme() != "https" {
            return Err(Error::PlainHttp(url.authority().into()));
        }
        let slot = &self.clients[trust as usize][usize::from(uploads)];
        if let Some(client) = slot.get() {
            return Ok(client);
        }
        // It fails only if a provider is installed already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .tls_danger_accept_invalid_certs(trust != Trust::Verified);
        if trust == Trust::Loopback {
            builder = builder.no_proxy();
        }
        // This clock also runs while a body is sent, so uploads rely on TCP's keepalive.
        if !uploads {
            builder = builder.read_timeout(SILENCE_TIMEOUT);
        }
        let client = builder.build().map_err(Error::Tls)?;
        Ok(slot.get_or_init(|| client))
    }
}

pub(crate) fn location(response: &Response) -> Option<Url> {
    response.url().join(response.headers().get(LOCATION)?.to_str().ok()?).ok()
}

/// The whole body, or `None` as soon as it is known to be over the limit.
pub(crate) async fn body(mut response: Response, limit: usize) -> Result<Option<Bytes>> {
    if response.content_length().is_some_and(|length| length > limit as u64) {
        return Ok(None);
    }
    let host = response.url().authority().to_owned();
    let mut body = BytesMut::new();
    while let Some(piece) = response.chunk().await.map_err(|error| Error::connection(&host, error))? {
        if body.len() + piece.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&piece);
    }
    Ok(Some(body.freeze()))
}

/// The error for an answer that is neither a success nor about the login.
pub(crate) async fn failure(response: Response, what: &str) -> Error {
    let (host, what) = (response.url().authority().to_owned(), what.to_owned());
    let (status, retry_after) = (response.status(), retry_after(response.headers()));
    let detail = detail(response).await;
    match status {
        StatusCode::NOT_FOUND => Error::NotFound { host, what, detail },
        StatusCode::TOO_MANY_REQUESTS => Error::RateLimited { host, retry_after, detail },
        _ => Error::Status { host, what, status, retry_after, detail },
    }
}

/// The registry's own explanation, in brackets and safe to print; or nothing.
pub(crate) async fn detail(response: Response) -> String {
    #[derive(Deserialize)]
    struct Errors {
        errors: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        message: String,
    }
    let body = body(response, MAX_ERROR_SIZE).await.ok().flatten().unwrap_or_default();
    let first = serde_json::from_slice::<Errors>(&body).ok().and_then(|body| body.errors.into_iter().next());
    first.map_or(String::new(), |first| {
        format!(" ({})", first.message.chars().filter(|c| !c.is_control()).take(300).collect::<String>())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_refused_before_anything_is_sent() {
        let transport =
            Transport::new(Settings { insecure: vec!["a.invalid".into()], ..Settings::default() });
        let request = |url: &str| transport.request(Method::GET, url.parse().unwrap());
        assert!(matches!(request("http://b.invalid"), Err(Error::PlainHttp(_))));
        for url in ["http://a.invalid", "http://127.0.0.9:1", "http://[::1]", "http://localhost"] {
            assert!(request(url).is_ok(), "{url}");
        }
    }
}
