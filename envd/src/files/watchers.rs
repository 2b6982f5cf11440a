//! The calls of `filesystem.Filesystem` that watch a folder: as a stream, or by polling.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::entry::Entry;
use super::failed;
use super::tree_watch::{Change, TreeWatch};
use crate::agent::{Agent, Caller};
use crate::error::{Code, Error, Result};
use crate::rpc::{self, Empty, Frame, Messages, Unary};
use crate::users::Accounts;

/// The watchers that clients poll.
#[derive(Default)]
pub struct Watchers {
    by_id: Mutex<HashMap<String, Arc<Watcher>>>,
    made: AtomicU64,
}

/// `allowNetworkMounts` is not needed: every mount may be watched.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherId {
    watcher_id: String,
}

#[derive(Serialize)]
struct Event {
    name: String,
    r#type: Change,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry>,
}

struct Watcher {
    tree: Mutex<TreeWatch>,
    include_entry: bool,
}

impl Watcher {
    async fn new(caller: Caller, request: WatchRequest) -> Result<Arc<Self>> {
        let tree = caller.run(move |context| {
            let path = context.resolve(&request.path);
            TreeWatch::new(path.clone(), request.recursive).map_err(failed("watch", &path))
        });
        Ok(Arc::new(Self { tree: tree.await?.into(), include_entry: request.include_entry }))
    }

    async fn events(self: Arc<Self>) -> Result<Vec<Event>> {
        tokio::task::spawn_blocking(move || {
            let mut tree = self.tree.lock();
            let changes = tree.changes().map_err(failed("watch", &tree.root))?;
            let accounts = self.include_entry.then(Accounts::load);
            let events = changes.into_iter().map(|(name, change)| {
                let accounts =
                    accounts.as_ref().filter(|_| !matches!(change, Change::Remove | Change::Rename));
                let entry = accounts.and_then(|accounts| Entry::of(&tree.root.join(&name), accounts).ok());
                Event { name: name.to_string_lossy().into(), r#type: change, entry }
            });
            Ok(events.collect())
        })
        .await?
    }

    /// Returns only with an error.
    async fn forward(self: Arc<Self>, frames: &mpsc::Sender<Frame>) -> Result<()> {
        let failed = |error| Error::io("wait for changes", error);
        let fd = self.tree.lock().as_raw_fd();
        // SAFETY: `self` keeps the descriptor open, and as an argument is dropped after this local.
        let changed = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let changed = changed.map_err(|error| failed(error.into()))?;
        let _ = frames.send(Frame::json(br#"{"start":{}}"#)).await;
        loop {
            let mut ready = changed.readable().await.map_err(failed)?;
            let events = self.clone().events().await?;
            if events.is_empty() {
                ready.clear_ready();
            }
            for event in events {
                let _ = frames.send(Frame::message(&json!({ "filesystem": event }))).await;
            }
        }
    }
}

pub async fn watch_dir(caller: Caller, headers: HeaderMap, body: Body) -> Response {
    let frames = async {
        let watcher = Watcher::new(caller, Messages::only(body).await?).await?;
        let (sender, receiver) = mpsc::channel(16);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                outcome = watcher.forward(&sender) => drop(sender.send(Frame::end(outcome)).await),
            }
        });
        Ok(receiver)
    };
    rpc::stream(&headers, r#"{"keepalive":{}}"#, frames.await)
}

pub async fn create(
    State(agent): State<Agent>,
    caller: Caller,
    Unary(request): Unary<WatchRequest>,
) -> Result<Json<WatcherId>> {
    let watcher = Watcher::new(caller, request).await?;
    let watcher_id = format!("w{}", agent.watchers.made.fetch_add(1, Ordering::Relaxed));
    agent.watchers.by_id.lock().insert(watcher_id.clone(), watcher);
    Ok(Json(WatcherId { watcher_id }))
}

pub async fn poll(State(agent): State<Agent>, Unary(id): Unary<WatcherId>) -> Result<Json<Value>> {
    let watcher = agent.watchers.by_id.lock().get(&id.watcher_id).cloned().ok_or_else(|| unknown(&id))?;
    Ok(Json(json!({ "events": watcher.events().await? })))
}

pub async fn remove(State(agent): State<Agent>, Unary(id): Unary<WatcherId>) -> Result<Json<Empty>> {
    agent.watchers.by_id.lock().remove(&id.watcher_id).ok_or_else(|| unknown(&id))?;
    Ok(Json(Empty {}))
}

fn unknown(id: &WatcherId) -> Error {
    Error::new(Code::NotFound, format_args!("there is no watcher '{}'", id.watcher_id))
}
