//! The `/cache` routes of a server, or of a gateway, which answers for many nodes.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use aenv_blockd_client::cache::{Action, Job, Progress};
use aenv_registry_cache::prefetch::Extent;
use anyhow::{Context, Result, bail, ensure};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const KEY_VARIABLE: &str = "AENV_API_KEY";

pub struct Remote {
    client: Client,
    url: Url,
    key: Option<HeaderValue>,
    nodes: Vec<String>,
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "write it like http://127.0.0.1:8080".into())
}

impl Remote {
    pub fn new(url: Url, nodes: Vec<String>) -> Result<Self> {
        // This fails only if the process has chosen a provider already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A redirect would take the key to another host.
        let mut client =
            Client::builder().connect_timeout(CONNECT_PATIENCE).redirect(reqwest::redirect::Policy::none());
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
            client = client.no_proxy();
        }
        let key = std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty()).map(HeaderValue::try_from);
        let mut key =
            key.transpose().with_context(|| format!("{KEY_VARIABLE} has a character that no key has"))?;
        key.iter_mut().for_each(|key| key.set_sensitive(true));
        Ok(Self { client: client.build()?, url, key, nodes })
    }

    pub async fn status(&self) -> Result<Value> {
        self.json(self.request(Method::GET, "")).await
    }

    /// Returns the status.
    pub async fn evict_all(&self) -> Result<Value> {
        self.json(self.request(Method::POST, "/evict").json(&json!({ "all": true }))).await
    }

    /// Returns the status.
    pub async fn resize(&self, bytes: u64) -> Result<Value> {
        self.json(self.request(Method::POST, "/resize").json(&json!({ "size": bytes }))).await
    }

    /// Returns the counts. If something failed they have a `message`, and may have nothing else.
    pub async fn run_job(
        &self,
        job: Job,
        copies: Option<NonZeroU32>,
        report: impl FnMut(Progress),
    ) -> Result<Value> {
        let Job { action, names, prefixes, bytes_per_second } = job;
        let mut body = json!({ "names": names, "prefixes": prefixes });
        if let Some(rate) = bytes_per_second.map(NonZeroU64::get) {
            body["rate"] = rate.into();
        }
        let path = match action {
            Action::Warm(extent) => {
                body["startup"] = (extent == Extent::Startup).into();
                "/warm"
            }
            Action::Pin => "/pin",
            Action::Unpin => "/unpin",
            Action::Evict => "/evict",
        };
        let request = self.request(Method::POST, path).query(&[("copies", copies)]).json(&body);
        match action {
            Action::Warm(_) => last_event(self.send(request).await?, report).await,
            _ => self.json(request).await,
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}/cache{path}", self.url.as_str().trim_end_matches('/'));
        let nodes = (!self.nodes.is_empty()).then(|| self.nodes.join(","));
        let request = self.client.request(method, url).query(&[("nodes", nodes)]);
        self.key.iter().fold(request, |request, key| request.header("X-API-Key", key))
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value> {
        let answer: Option<Value> = self.send(request).await?.json().await.ok();
        answer.filter(Value::is_object).with_context(|| format!("{} did not answer as aenv does", self.url))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.with_context(|| format!("cannot reach {}", self.url))?;
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(response);
        }
        ensure!(
            status != StatusCode::UNAUTHORIZED,
            "{} wants its API key; set {KEY_VARIABLE} to it",
            self.url
        );
        match response.json::<Value>().await.unwrap_or_default()["message"].as_str() {
            Some(message) => bail!("{message}"),
            None => bail!("{} answered {status}", self.url),
        }
    }
}

async fn last_event(mut response: Response, mut report: impl FnMut(Progress)) -> Result<Value> {
    const CUT_OFF: &str = "the answer ended early; warming may still be going on";
    let mut pending = Vec::new();
    while let Some(bytes) = response.chunk().await.context(CUT_OFF)? {
        pending.extend_from_slice(&bytes);
        while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = pending.drain(..=end).collect();
            let mut event: serde_json::Map<_, _> =
                serde_json::from_slice(&line).context("the answer is not lines of JSON")?;
            match event.remove("event").as_ref().and_then(Value::as_str) {
                Some("progress") => report(Progress::deserialize(event)?),
                Some("done") => return Ok(event.into()),
                Some("error") => {
                    event.entry("message").or_insert("warming failed".into());
                    return Ok(event.into());
                }
                _ => {}
            }
        }
    }
    bail!(CUT_OFF)
}
