//! Calling nodes, over connections that are kept.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use aenv_registry_cache::{MemberId, SnapshotId, describe};
use aenv_routing::{API_KEY, Signed};
use aenv_transport::{Stream, Trust};
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use futures::future::BoxFuture;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node_id;
use crate::proto::{Choice, PlaceRequest};
use crate::wire::{self, Casualty, Hint, KeyRights, NodeStatus, Pause, Whereabouts};

/// For what a node answers from its memory.
const QUICK: Duration = Duration::from_secs(3);
/// For a few requests to the store.
const SLOW: Duration = Duration::from_secs(20);
/// For an upload, or for VMs to start.
const LONG: Duration = Duration::from_secs(600);
/// What hyper may hold of one stream in one direction.
const MAX_BUFFER: usize = 64 << 10;
const IDLE_CONNECTIONS: usize = 64;
const IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact {
    pub id: MemberId,
    pub address: String,
}

impl From<Choice> for Contact {
    fn from(Choice { node, address, .. }: Choice) -> Self {
        Self { id: node_id(node), address }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The request has had no effect.
    #[error("the node {node} cannot be reached: {cause}")]
    Unreached { node: MemberId, cause: String },
    /// It may have had one.
    #[error("the node {node} gave no answer: {cause}")]
    Cut { node: MemberId, cause: String },
    #[error("{message}")]
    Refused { status: StatusCode, message: String },
}

impl CallError {
    /// Without the node's name.
    pub fn cause(self) -> String {
        let (Self::Unreached { cause, .. } | Self::Cut { cause, .. } | Self::Refused { message: cause, .. }) =
            self;
        cause
    }
}

type Result<T> = std::result::Result<T, CallError>;

#[derive(Clone)]
pub struct Nodes {
    client: Client<Connector, Body>,
    secret: HeaderValue,
    heard_at: Arc<Mutex<HashMap<MemberId, Instant>>>,
}

impl Nodes {
    pub fn new(trust: Trust) -> Self {
        let mut secret = HeaderValue::from_str(trust.secret()).expect("the settings take only ASCII");
        secret.set_sensitive(true);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .http1_max_buf_size(MAX_BUFFER)
            .build(Connector(trust));
        Self { client, secret, heard_at: Arc::default() }
    }

    /// Passes a request on as it is, with both bodies streamed. It waits for as long as the node takes.
    pub async fn send(&self, node: &Contact, mut request: Request<Body>) -> Result<Response<Body>> {
        let unreached = |cause| CallError::Unreached { node: node.id, cause };
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let uri = Uri::builder().scheme("http").authority(&*node.address).path_and_query(path).build();
        *request.uri_mut() = uri.map_err(|error| unreached(error.to_string()))?;
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(Trust::HEADER, self.secret.clone());
        request.headers_mut().insert(wire::NODE, node.id.to_string().try_into().expect("it is hex"));
        let response = self.client.request(request).await.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), describe);
            if error.is_connect() { unreached(cause) } else { CallError::Cut { node: node.id, cause } }
        })?;
        let response = response.map(Body::new);
        match Self::hint(&response) {
            Some(Hint::Stranger) => Err(unreached(message_of(response).await)),
            _ => {
                self.heard_at.lock().insert(node.id, Instant::now());
                Ok(response)
            }
        }
    }

    /// Waits until a node has answered nothing for this long, though it was asked. A connection may never show that.
    pub async fn until_silent(&self, node: &Contact, patience: Duration) -> CallError {
        let began = Instant::now();
        let silence = || self.heard_at.lock().get(&node.id).map_or(began, |at| began.max(*at)).elapsed();
        while silence() < patience {
            tokio::time::sleep(patience / 6).await;
            if silence() > patience / 4 {
                _ = self.status(node).await;
            }
        }
        CallError::Cut {
            node: node.id,
            cause: format!("it has been silent for {} seconds", patience.as_secs()),
        }
    }

    pub fn hint<B>(response: &Response<B>) -> Option<Hint> {
        serde_json::from_slice(response.headers().get(wire::HINT)?.as_bytes()).ok()
    }

    pub async fn status(&self, node: &Contact) -> Result<NodeStatus> {
        self.call(node, "status", (), QUICK).await
    }

    /// `None` if the node does not take this API key.
    pub async fn check_key(&self, node: &Contact, key: &[u8]) -> Result<Option<KeyRights>> {
        let Ok(key) = HeaderValue::from_bytes(key) else { return Ok(None) };
        let mut request = call_request("key", ());
        request.headers_mut().insert(API_KEY, key);
        self.exchange(node, request, QUICK).await
    }

    pub async fn reload_keys(&self, node: &Contact) -> Result<()> {
        self.call(node, "reload-keys", (), SLOW).await
    }

    /// Has the node ask etcd now whether it is to be drained.
    pub async fn reload_drain(&self, node: &Contact) -> Result<()> {
        self.call(node, "reload-drain", (), QUICK).await
    }

    /// Whether the node has the sandbox, or knows how it ended.
    pub async fn knows(&self, node: &Contact, sandbox: &str) -> Result<bool> {
        self.call(node, "knows", sandbox, QUICK).await
    }

    /// Which of the node's sandboxes a file URL is for.
    pub async fn signer(&self, node: &Contact, signed: &Signed) -> Result<Option<String>> {
        self.call(node, "signer", signed, QUICK).await
    }

    /// Any node can say.
    pub async fn whereabouts(&self, node: &Contact, sandbox: &str) -> Result<Whereabouts> {
        self.call(node, "whereabouts", sandbox, SLOW).await
    }

    /// Waits until any node could take a paused sandbox.
    pub async fn await_offer(&self, node: &Contact, sandbox: &str) -> Result<Pause> {
        self.call_patiently(node, "await-offer", sandbox).await
    }

    /// Makes the node the keeper of a sandbox that is on offer.
    pub async fn adopt(&self, node: &Contact, sandbox: &str) -> Result<()> {
        self.call(node, "adopt", sandbox, SLOW).await
    }

    /// Has the node let go of a paused sandbox, if the store says that another has it.
    pub async fn recheck(&self, node: &Contact, sandbox: &str) -> Result<()> {
        self.call(node, "recheck", sandbox, QUICK).await
    }

    pub async fn end(&self, node: &Contact, sandbox: &str) -> Result<()> {
        self.call(node, "end", sandbox, SLOW).await
    }

    /// Waits until a snapshot is durable, if it is one that the node has taken.
    pub async fn publish(&self, node: &Contact, snapshot: SnapshotId) -> Result<()> {
        self.call_patiently(node, "publish", snapshot).await
    }

    /// Has the node answer for them from now on.
    pub async fn record_casualties(&self, node: &Contact, casualties: &[Casualty]) -> Result<()> {
        self.call(node, "casualties", casualties, SLOW).await
    }

    /// Starts one child of a fork. What is said is the nodes' own business.
    pub async fn start_child<T: DeserializeOwned>(&self, node: &Contact, child: impl Serialize) -> Result<T> {
        self.call_patiently(node, "child", child).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        node: &Contact,
        name: &str,
        argument: impl Serialize,
        patience: Duration,
    ) -> Result<T> {
        self.exchange(node, call_request(name, argument), patience).await
    }

    async fn call_patiently<T: DeserializeOwned>(
        &self,
        node: &Contact,
        name: &str,
        argument: impl Serialize,
    ) -> Result<T> {
        tokio::select! {
            answer = self.call(node, name, argument, LONG) => answer,
            error = self.until_silent(node, SLOW) => Err(error),
        }
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        node: &Contact,
        request: Request<Body>,
        patience: Duration,
    ) -> Result<T> {
        let cut = |cause: String| CallError::Cut { node: node.id, cause };
        let exchange = async {
            let response = self.send(node, request).await?;
            if !response.status().is_success() {
                return Err(CallError::Refused {
                    status: response.status(),
                    message: message_of(response).await,
                });
            }
            let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await;
            serde_json::from_slice(&bytes.map_err(|error| cut(describe(&error)))?)
                .map_err(|error| cut(error.to_string()))
        };
        let late = |_| Err(cut(format!("{} seconds have passed", patience.as_secs())));
        tokio::time::timeout(patience, exchange).await.unwrap_or_else(late)
    }
}

impl Pause {
    pub fn wish(self) -> PlaceRequest {
        PlaceRequest {
            template: self.snapshot.to_string(),
            memory_mib: self.memory_mib,
            ..Default::default()
        }
    }
}

fn call_request(name: &str, argument: impl Serialize) -> Request<Body> {
    let head = Request::builder().method(Method::POST).uri(format!("{}/{name}", wire::ROOT));
    let body = serde_json::to_vec(&argument).expect("it is plain data");
    head.header(wire::CALL, "1")
        .header(CONTENT_TYPE, "application/json")
        .body(body.into())
        .expect("it is sound")
}

async fn message_of(response: Response<Body>) -> String {
    let status = response.status();
    let bytes = axum::body::to_bytes(response.into_body(), MAX_BUFFER).await.unwrap_or_default();
    let error: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
    error["message"].as_str().map_or_else(|| status.to_string(), Into::into)
}

#[derive(Clone)]
struct Connector(Trust);

impl tower::Service<Uri> for Connector {
    type Response = Link;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Link>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let trust = self.0.clone();
        Box::pin(async move {
            Ok(Link(TokioIo::new(trust.connect(uri.authority().map_or("", |it| it.as_str())).await?)))
        })
    }
}

/// A stream, with the one more trait that hyper's pool asks for.
struct Link(TokioIo<Stream>);

impl Connection for Link {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Write for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
