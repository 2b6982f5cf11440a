//! The server's control API, which is E2B's.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::credentials::Credentials;

const ID_LENGTH: usize = 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for a first start under emulation, which boots a kernel.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Api {
    client: Client,
    url: String,
    key: HeaderValue,
}

#[derive(Deserialize)]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "envdAccessToken")]
    pub token: Option<String>,
    state: Option<String>,
}

/// How safe a pause or a snapshot must be.
#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// It survives the death of any process
    Captured,
    /// It is in the store, and survives the loss of the node
    Durable,
}

#[derive(clap::Args)]
pub struct Once {
    /// The same command with the same key gets the first one's answer, and makes nothing more
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<HeaderValue>,
}

impl Once {
    pub fn apply(&self, request: RequestBuilder) -> RequestBuilder {
        self.idempotency_key.iter().fold(request, |request, key| request.header("Idempotency-Key", key))
    }
}

/// An answer that was not a success.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl Api {
    pub fn new(Credentials { url, api_key }: Credentials) -> Result<Self> {
        // This fails only if the process has chosen a provider already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A redirect would take the key to another host.
        let mut client =
            Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if is_loopback(&url) {
            client = client.no_proxy();
        }
        let mut key =
            HeaderValue::try_from(api_key).context("the API key has a character that no key has")?;
        key.set_sensitive(true);
        Ok(Self { client: client.build()?, url, key })
    }

    pub async fn check_key(&self) -> Result<()> {
        let request = self.control(Method::GET, "/v2/sandboxes").query(&[("limit", 1)]);
        self.parse::<Vec<Value>>(self.send(request).await?).await.map(drop)
    }

    /// It has no time limit, since an import may come first.
    pub async fn create(&self, body: &Value, cold: bool, once: &Once) -> Result<Sandbox> {
        let request = self.unhurried(Method::POST, if cold { "/sandboxes-cold" } else { "/v2/sandboxes" });
        self.parse(self.send(once.apply(request).json(body)).await?).await
    }

    /// The ID of the one sandbox whose ID starts so.
    pub async fn whole_id(&self, start: &str) -> Result<String> {
        check_id(start)?;
        if start.len() >= ID_LENGTH {
            return Ok(start.into());
        }
        let all = self.list().await?;
        let ids = all.iter().filter_map(|it| it["sandboxID"].as_str()).filter(|id| id.starts_with(start));
        match ids.collect::<Vec<_>>()[..] {
            [id] => Ok(id.into()),
            [] => bail!("no sandbox's ID starts with {start}; `aenv list` shows them"),
            ref ids => bail!("{} IDs start with {start}, such as {} and {}", ids.len(), ids[0], ids[1]),
        }
    }

    /// From `start`, in Unix milliseconds.
    pub async fn log(&self, id: &str, start: Option<i64>) -> Result<Vec<Value>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Log {
            log_entries: Vec<Value>,
        }
        let request = self.sandbox(Method::GET, id, "/logs")?.query(&[("start", start)]);
        Ok(self.parse::<Log>(self.send(request).await?).await?.log_entries)
    }

    pub async fn tunnel(&self, id: &str, port: u16) -> Result<reqwest::Upgraded> {
        let request = self.sandbox(Method::GET, id, &format!("/ports/{port}"))?;
        Ok(self
            .send(request.header("Connection", "upgrade").header("Upgrade", "tcp"))
            .await?
            .upgrade()
            .await?)
    }

    /// Its body is a stream of events, with no time limit.
    pub async fn pull(&self, reference: &str, name: Option<&str>) -> Result<Response> {
        let request = self.unhurried(Method::POST, "/images/pull");
        self.send(request.json(&json!({ "reference": reference, "name": name }))).await
    }

    /// The sandbox, if it is running.
    pub async fn running(&self, id: &str) -> Result<Sandbox> {
        let sandbox: Sandbox = self.parse(self.send(self.sandbox(Method::GET, id, "")?).await?).await?;
        ensure!(sandbox.state.as_deref() != Some("paused"), "{id} is paused; run `aenv resume {id}`");
        Ok(sandbox)
    }

    /// Pausing a paused sandbox is not an error.
    pub async fn pause(&self, id: &str, memory: bool, wait: Wait) -> Result<()> {
        let request = self.sandbox(Method::POST, id, "/pause")?.query(&[("wait", wait)]);
        match self.send(request.json(&json!({ "memory": memory }))).await {
            Err(error) if status_of(&error) == Some(StatusCode::CONFLICT) => Ok(()),
            result => result.map(drop),
        }
    }

    pub async fn resume(&self, id: &str, timeout_seconds: u32, memory: bool) -> Result<Sandbox> {
        let request = self.sandbox(Method::POST, id, "/connect")?;
        self.parse(self.send(request.json(&json!({ "timeout": timeout_seconds, "memory": memory }))).await?)
            .await
    }

    pub async fn set_timeout(&self, id: &str, timeout_seconds: u32) -> Result<()> {
        let request = self.sandbox(Method::POST, id, "/timeout")?;
        self.send(request.json(&json!({ "timeout": timeout_seconds }))).await.map(drop)
    }

    /// Unlike a timeout, this never shortens its life.
    pub async fn extend(&self, id: &str, seconds: u32) -> Result<()> {
        let request = self.sandbox(Method::POST, id, "/refreshes")?;
        self.send(request.json(&json!({ "duration": seconds }))).await.map(drop)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.send(self.sandbox(Method::DELETE, id, "")?).await.map(drop)
    }

    /// Each item has a `sandbox` or an `error`.
    pub async fn fork(&self, id: &str, count: u32, once: &Once) -> Result<Vec<Value>> {
        let request = self.sandbox(Method::POST, id, "/fork")?.json(&json!({ "count": count }));
        self.parse(self.send(once.apply(request)).await?).await
    }

    pub async fn roll_back(&self, id: &str, snapshot: &str, memory: bool) -> Result<()> {
        let request = self.sandbox(Method::POST, id, "/rollback")?;
        self.send(request.json(&json!({ "snapshotID": snapshot, "memory": memory }))).await.map(drop)
    }

    pub async fn list(&self) -> Result<Vec<Value>> {
        self.all_pages("/v2/sandboxes", &[]).await
    }

    /// The items as the server gave them.
    pub async fn all_pages(&self, path: &str, filter: &[(&str, Option<String>)]) -> Result<Vec<Value>> {
        let (mut items, mut token, mut is_partial) = (Vec::new(), None, false);
        loop {
            let request =
                self.control(Method::GET, path).query(filter).query(&[("nextToken", token.as_deref())]);
            let response = self.send(request).await?;
            token = response
                .headers()
                .get("X-Next-Token")
                .and_then(|token| token.to_str().ok())
                .map(String::from);
            is_partial |= response.headers().contains_key("X-Missing-Nodes");
            items.extend(self.parse::<Vec<Value>>(response).await?);
            if token.as_ref().is_none_or(String::is_empty) {
                if is_partial {
                    eprintln!(
                        "aenv: some nodes do not answer, so the list may be incomplete; see `aenv node list`"
                    );
                }
                return Ok(items);
            }
        }
    }

    /// A request with no key and no time limit.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url))
    }

    /// Any answer but a success becomes a [`Refusal`].
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let url = &self.url;
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::new(error).root_cause().to_string();
            anyhow!("no answer from {url}: {cause}; start the server, or name another with `aenv auth` or AENV_URL")
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let id = response.headers().get("X-Request-ID").and_then(|id| id.to_str().ok()).map(String::from);
        let body: Value = response.json().await.unwrap_or_default();
        let mut message =
            body["message"].as_str().map_or_else(|| format!("{url} answered {status}"), String::from);
        if status == StatusCode::UNAUTHORIZED {
            message += "; run `aenv auth`, or set AENV_API_KEY";
        }
        if let Some(id) = id.filter(|_| status.is_server_error()) {
            message += &format!(" (request {id} in the server's log)");
        }
        Err(Refusal { status, message }.into())
    }

    pub fn control(&self, method: Method, path: &str) -> RequestBuilder {
        self.unhurried(method, path).timeout(REQUEST_TIMEOUT)
    }

    /// With the key, and no time limit.
    pub fn unhurried(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, path).header("X-API-Key", &self.key)
    }

    pub fn sandbox(&self, method: Method, id: &str, action: &str) -> Result<RequestBuilder> {
        check_id(id)?;
        Ok(self.control(method, &format!("/sandboxes/{id}{action}")))
    }

    pub async fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        response.json().await.with_context(|| format!("{} did not answer as an aenv server does", self.url))
    }
}

/// Each key and value is encoded twice, as E2B's clients do.
pub fn metadata_filter(pairs: &[(String, String)]) -> Option<String> {
    let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string().replace('%', "%25");
    let pairs: Vec<_> =
        pairs.iter().map(|(key, value)| format!("{}={}", encode(key), encode(value))).collect();
    (!pairs.is_empty()).then(|| pairs.join("&"))
}

fn check_id(id: &str) -> Result<()> {
    let valid = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(valid, "{id:?} is not a sandbox ID; `aenv list` shows them");
    Ok(())
}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

fn is_loopback(url: &str) -> bool {
    let url = Url::parse(url).ok();
    let host = url.as_ref().and_then(Url::host_str).unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
