//! A client's request, on its way to one node after another until one takes it.
//!
//! A small body is kept, and sent each time. A large one is streamed, and held back until the node asks for it with
//! `100 Continue`, so that a node which turns the request away has not used it up.

use std::sync::Arc;

use aenv_cluster::wire::{self, Hint};
use aenv_cluster::{CallError, Contact, Nodes, State};
use aenv_registry_cache::{MemberId, SnapshotId};
use aenv_routing::MAX_BODY;
use aenv_routing::ids::Tag;
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::Request;
use axum::http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::response::Response;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::failure::Failure;
use crate::gateway::Gateway;

/// Of a request to a guest.
const MOST_KEPT: u64 = 64 << 10;
/// That one request may wait for.
const MOST_SNAPSHOTS: usize = 1000;

/// An extension of the requests that came over TLS.
#[derive(Clone)]
pub struct OverTls;

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// If not, it is for a guest.
    pub is_for_api: bool,
    payload: Payload,
    upgrade: Option<OnUpgrade>,
}

#[derive(Clone)]
enum Payload {
    Kept(Bytes),
    /// Until a node has asked for it.
    Streamed(Arc<Mutex<Option<Body>>>),
}

pub struct Reply {
    pub response: Response,
    /// If there is one, the request had no effect, and may do better elsewhere.
    pub hint: Option<Hint>,
}

impl Call {
    /// The API's bodies are all kept.
    pub async fn for_api(request: Request) -> Result<Self, Failure> {
        let is_over_tls = request.extensions().get::<OverTls>().is_some();
        let is_upload = request.method() == Method::PUT && request.uri().path().starts_with("/v2/uploads/");
        let mut call = Self::new(request, !is_upload).await?;
        call.is_for_api = true;
        if is_over_tls {
            call.headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        Ok(call)
    }

    pub async fn for_guest(request: Request) -> Result<Self, Failure> {
        let is_small = request.body().size_hint().exact().is_some_and(|length| length <= MOST_KEPT);
        Self::new(request, is_small).await
    }

    async fn new(request: Request, is_kept: bool) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let mut headers = head.headers;
        remove_ours(&mut headers, upgrade.is_some());
        if let Some(Ok(host)) = head.uri.authority().map(|it| it.as_str().try_into()) {
            headers.entry(HOST).or_insert(host);
        }
        let payload = if is_kept {
            headers.remove(TRANSFER_ENCODING);
            let too_long =
                |error| Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("cannot read the body: {error}"));
            Payload::Kept(to_bytes(body, MAX_BODY).await.map_err(too_long)?)
        } else {
            headers.insert(EXPECT, HeaderValue::from_static("100-continue"));
            Payload::Streamed(Arc::new(Some(body).into()))
        };
        Ok(Self { method: head.method, uri: head.uri, headers, is_for_api: false, payload, upgrade })
    }

    /// Another call by the same client.
    pub fn with(&self, method: Method, uri: Uri, body: &Value) -> Self {
        let mut call = Self { method, uri, payload: Payload::Kept(body.to_string().into()), ..self.clone() };
        call.headers.remove(CONTENT_LENGTH);
        call
    }

    /// Null if it is not JSON, which the node will say.
    pub fn json(&self) -> Value {
        serde_json::from_slice(self.kept()).unwrap_or_default()
    }

    pub fn is_unspent(&self) -> bool {
        !matches!(&self.payload, Payload::Streamed(body) if body.lock().is_none())
    }

    /// Whatever in it looks like a snapshot's ID, those in its path first.
    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        let target = self.uri.path_and_query().map_or("", |it| it.as_str()).as_bytes();
        let words =
            [target, self.kept()].into_iter().flat_map(|text| text.split(|byte| !byte.is_ascii_hexdigit()));
        words
            .filter(|word| word.len() == 32)
            .filter_map(|word| str::from_utf8(word).ok()?.parse().ok())
            .take(MOST_SNAPSHOTS)
    }

    fn kept(&self) -> &[u8] {
        if let Payload::Kept(bytes) = &self.payload { bytes } else { &[] }
    }
}

impl Gateway {
    pub async fn forward(&self, node: &Contact, call: &Call) -> Result<Reply, CallError> {
        // One that is frozen would take the request, and act on it whenever it woke.
        if matches!(self.state_of(node.id), Some(State::Away | State::Lost)) {
            let unreached = |error: CallError| CallError::Unreached { node: node.id, cause: error.cause() };
            self.nodes.status(node).await.map_err(unreached)?;
        }
        // An upload is streamed, and comes with no key.
        if call.is_for_api && matches!(call.payload, Payload::Kept(_)) {
            self.publish_snapshots(call, node.id).await?;
        }
        let (request, gate) = request_of(call);
        let mut gone = self.until_gone(node).boxed();
        let mut response = tokio::select! {
            biased;
            response = self.nodes.send(node, request) => response?,
            error = &mut gone => return Err(error),
        };
        let (hint, switches) = (Nodes::hint(&response), response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let places = response.headers().get(wire::PLACES).cloned();
        remove_ours(response.headers_mut(), switches);
        places.map(|places| response.extensions_mut().insert(Places(places)));

        if let Some(client) = call.upgrade.clone().filter(|_| switches) {
            let server = hyper::upgrade::on(&mut response);
            let splice = async move {
                let (mut client, mut server) =
                    (TokioIo::new(client.await.ok()?), TokioIo::new(server.await.ok()?));
                tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
            };
            tokio::spawn(futures::future::select(splice.boxed(), gone));
        } else if hint.is_some() {
            // Read now, since its connection ends with the gate.
            let (head, body) = response.into_parts();
            response = Response::from_parts(head, to_bytes(body, MAX_BODY).await.unwrap_or_default().into());
            gate.shut();
        } else {
            gate.open();
            if !response.body().is_end_stream() {
                response = response.map(|body| cut_off(body, gone));
            }
        }
        Ok(Reply { response, hint: hint.filter(|_| call.is_unspent()) })
    }

    /// A snapshot is a template at once, but other nodes can read it only when it is durable.
    async fn publish_snapshots(&self, call: &Call, reader: MemberId) -> Result<(), CallError> {
        let (roster, snapshots) = (self.roster(), call.snapshots().collect::<Vec<_>>());
        for snapshot in snapshots {
            for taker in roster
                .tagged(Tag::of_snapshot(snapshot))
                .iter()
                .filter(|it| it.is_alive() && it.id() != reader)
            {
                if self.durable.lock().get(&snapshot).is_some() {
                    continue;
                }
                let taker = taker.contact();
                let published = tokio::select! {
                    published = self.nodes.publish(&taker, snapshot) => published,
                    error = self.until_gone(&taker) => Err(error),
                };
                match published {
                    Ok(()) => drop(self.durable.lock().put(snapshot, ())),
                    Err(refusal @ CallError::Refused { .. }) => return Err(refusal),
                    // It may have become durable before its node went.
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }
}

/// An extension of a node's page of a list: the value of [`wire::PLACES`].
#[derive(Clone)]
pub struct Places(pub HeaderValue);

/// What holds a streamed body back. Dropping it is as good as shutting it.
#[derive(Clone, Default)]
struct Gate(Arc<Mutex<Option<oneshot::Sender<()>>>>);

impl Gate {
    fn open(&self) {
        self.0.lock().take().map(|opener| opener.send(()));
    }

    fn shut(&self) {
        self.0.lock().take();
    }
}

fn request_of(call: &Call) -> (Request, Gate) {
    let (mut request, gate) = (Request::default(), Gate::default());
    (*request.method_mut(), *request.uri_mut()) = (call.method.clone(), call.uri.clone());
    *request.headers_mut() = call.headers.clone();
    *request.body_mut() = match &call.payload {
        Payload::Kept(bytes) => bytes.clone().into(),
        Payload::Streamed(body) => {
            let (body, (opener, opened), asked) = (body.clone(), oneshot::channel(), Arc::downgrade(&gate.0));
            *gate.0.lock() = Some(opener);
            hyper::ext::on_informational(&mut request, move |_| {
                asked.upgrade().into_iter().for_each(|it| Gate(it).open())
            });
            let taken = opened.map(move |opened| {
                let body = opened.ok().and_then(|()| body.lock().take());
                body.map(BodyStream::new).ok_or_else(|| axum::Error::new("the body has gone to another node"))
            });
            Body::new(StreamBody::new(taken.into_stream().try_flatten()))
        }
    };
    (request, gate)
}

/// With an error, so that the client does not take the part for the whole.
fn cut_off(body: Body, gone: impl Future<Output = CallError> + Send + Unpin + 'static) -> Body {
    let (mut frames, mut gone) = (BodyStream::new(body), gone.fuse());
    Body::new(StreamBody::new(stream::poll_fn(move |context| match frames.poll_next_unpin(context) {
        std::task::Poll::Pending => gone.poll_unpin(context).map(|error| Some(Err(axum::Error::new(error)))),
        ready => ready,
    })))
}

/// Those of one connection, and those of the cluster, which no client may send or see.
fn remove_ours(headers: &mut HeaderMap, upgrades: bool) {
    wire::take_reserved(headers);
    for name in [CONNECTION.as_str(), EXPECT.as_str(), "keep-alive", "proxy-connection"] {
        headers.remove(name);
    }
    if upgrades {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    } else {
        headers.remove(UPGRADE);
    }
}
