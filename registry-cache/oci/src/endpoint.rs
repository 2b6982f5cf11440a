//! One repository on one host, with the login that it has been granted there.

use std::sync::Arc;

use reqwest::header::AUTHORIZATION;
use reqwest::{Method, Request, RequestBuilder, Response, StatusCode, Url};
use tokio::sync::{Mutex, OnceCell};

use crate::auth::{Challenge, Grant, refusal};
use crate::transport::{self, Transport, Trust};
use crate::{Error, Result};

pub(crate) struct Endpoint {
    transport: Arc<Transport>,
    /// The scheme, host and port as they were given.
    given: Url,
    /// The same, once it is known whether an insecure host speaks TLS.
    origin: OnceCell<Url>,
    pub repository: String,
    scope: String,
    /// Held while a token is fetched, so that concurrent requests share one.
    grant: Mutex<Option<Arc<Grant>>>,
}

impl Endpoint {
    /// `actions` is what its tokens are asked to allow, such as `pull,push`.
    pub fn new(transport: Arc<Transport>, given: Url, repository: String, actions: &str) -> Self {
        let scope = format!("repository:{repository}:{actions}");
        Self { transport, given, origin: OnceCell::new(), repository, scope, grant: Mutex::default() }
    }

    pub fn host(&self) -> &str {
        self.given.authority()
    }

    /// The URL of `path` under the repository.
    pub async fn url(&self, path: &str) -> Result<Url> {
        let mut url = self.origin().await?.clone();
        url.set_path(&format!("/v2/{}/{path}", self.repository));
        Ok(url)
    }

    /// Sends a request, logging in if that is asked for, and returns only a success. `finish` may be called
    /// twice, and `what` names the thing asked for in errors.
    pub async fn send(
        &self,
        method: Method,
        url: Url,
        what: &str,
        finish: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
    ) -> Result<Response> {
        let origin = self.origin().await?.origin();
        let mut grant = self.grant.lock().await.clone();
        if let Some(expired) = grant.clone().filter(|grant| grant.is_expired()) {
            grant = Some(self.renew(Some(&expired), expired.challenge.clone()).await?);
        }
        let mut challenged = false;
        loop {
            let mut request = finish(self.transport.request(method.clone(), url.clone())?)?;
            if let Some(grant) = grant.as_ref().filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, grant.header.clone());
            }
            let response = self.transport.send(request).await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            // A challenge from blob storage is not answered: it could name any token service.
            if !matches!(status.as_u16(), 401 | 403) || response.url().origin() != origin {
                return Err(transport::failure(response, what).await);
            }
            // Some registries answer a password that has run out with 403 and no challenge.
            let known = grant.as_ref().map(|grant| grant.challenge.clone());
            match Challenge::find(response.headers()).or(known).filter(|_| !challenged) {
                Some(challenge) => grant = Some(self.renew(grant.as_ref(), challenge).await?),
                None => {
                    let anonymous = grant.is_none_or(|grant| grant.anonymous);
                    return Err(refusal(self.host(), anonymous, response).await);
                }
            }
            challenged = true;
        }
    }

    /// Replaces `stale`, unless another request has done so meanwhile.
    async fn renew(&self, stale: Option<&Arc<Grant>>, challenge: Challenge) -> Result<Arc<Grant>> {
        let mut current = self.grant.lock().await;
        if let Some(newer) =
            current.as_ref().filter(|&held| stale.is_none_or(|stale| !Arc::ptr_eq(held, stale)))
        {
            return Ok(newer.clone());
        }
        let grant = challenge.answer(&self.transport, self.host(), &self.scope).await?;
        Ok(current.insert(Arc::new(grant)).clone())
    }

    async fn origin(&self) -> Result<&Url> {
        self.origin.get_or_try_init(|| self.probe()).await
    }

    /// A host that may use plain HTTP is asked whether it does. A TLS port answers 400 or hangs up.
    /// Beyond loopback TLS goes first, since port 80 or a proxy may answer for something else, and so that a
    /// login is not sent in the clear needlessly.
    async fn probe(&self) -> Result<Url> {
        let trust = self.transport.trust(&self.given);
        if self.given.scheme() == "http" || trust == Trust::Verified {
            return Ok(self.given.clone());
        }
        let ping = async |scheme: &str| {
            let url: Url = (format!("{scheme}://{}/v2/", self.host()).parse())
                .map_err(|_| Error::protocol(self.host(), "is not a host"))?;
            let response = self.transport.send_once(Request::new(Method::GET, url.clone())).await?;
            Ok::<_, Error>((url, response.status()))
        };
        if trust == Trust::Insecure
            && let Ok((url, status)) = ping("https").await
            && status != StatusCode::NOT_FOUND
        {
            return Ok(url);
        }
        match ping("http").await {
            // From a proxy that could not reach the host either. That must not settle the scheme.
            Ok((_, status)) if trust == Trust::Insecure && status.is_server_error() => {
                let (host, what) = (self.host().into(), "/v2/".into());
                Err(Error::Status { host, what, status, retry_after: None, detail: String::new() })
            }
            Ok((url, status)) if status != StatusCode::BAD_REQUEST && !status.is_redirection() => Ok(url),
            _ => Ok(ping("https").await?.0),
        }
    }
}
