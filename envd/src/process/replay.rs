//! `GET /commands` and `GET /commands/output`, which E2B's envd lacks: the `history`, as plain JSON.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::StreamExt;
use http::{Uri, header};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::history::{Conclusion, Heading, Record};
use super::messages::{Channel, Selector};
use crate::agent::Agent;
use crate::error::{Code, Error, HttpError, Result};
use crate::rpc::Frame;

/// A follower gets a line at least this often, so that nothing on the way takes it for idle.
const HEARTBEAT: Duration = Duration::from_secs(30);

/// A misspelt offset would otherwise repeat output without a word.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OutputQuery {
    pid: Option<u32>,
    tag: Option<String>,
    stdout: u64,
    stderr: u64,
    pty: u64,
    /// Seconds to wait for the end before answering.
    wait: u32,
    follow: bool,
    /// Cuts off other followers. One whose connection was lost unnoticed would hold the command up.
    takeover: bool,
}

#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    heading: &'a Heading,
    bytes: BTreeMap<&'static str, u64>,
    /// Those of it that live, which may be some after its end.
    processes: usize,
    #[serde(flatten)]
    conclusion: Option<Conclusion>,
}

#[derive(Serialize)]
struct Reading<'a> {
    #[serde(flatten)]
    heading: &'a Heading,
    #[serde(flatten)]
    pieces: BTreeMap<&'static str, Piece>,
    #[serde(flatten)]
    conclusion: Option<Conclusion>,
}

#[derive(Serialize)]
struct Piece {
    /// The bytes between the offset that was asked for and `data`.
    dropped: u64,
    data: String,
    next: u64,
}

pub async fn list(State(agent): State<Agent>) -> Json<Value> {
    let describe = |record: &Arc<Record>| {
        let processes = agent.processes.family_size(record);
        let state = record.state.lock();
        let bytes = Channel::ALL.map(|channel| (channel.name(), state.tails[channel as usize].end())).into();
        json!(Listed { heading: &record.heading, bytes, processes, conclusion: state.conclusion.clone() })
    };
    Json(json!({ "commands": agent.processes.history.all().iter().map(describe).collect::<Value>() }))
}

pub async fn output(State(agent): State<Agent>, uri: Uri) -> Result<Response, HttpError> {
    let Query(query) = Query::<OutputQuery>::try_from_uri(&uri).map_err(Error::invalid)?;
    let selector = match (query.pid, query.tag) {
        (Some(pid), None) => Selector::Pid(pid),
        (None, Some(tag)) => Selector::Tag(tag),
        _ => return Err(Error::invalid("the query must have either a pid or a tag").into()),
    };
    let record = agent.processes.history.find(&selector).ok_or_else(|| {
        Error::new(Code::NotFound, format_args!("no running or recently ended command has {selector}"))
    })?;
    let mut cursor = Cursor { record, offsets: [query.stdout, query.stderr, query.pty], is_at_end: false };
    cursor.check()?;
    if query.takeover {
        cursor.record.followers.dismiss();
    }
    if query.wait > 0 {
        let _ = timeout(Duration::from_secs(query.wait.into()), cursor.record.ended.cancelled()).await;
    }
    Ok(if query.follow {
        ([(header::CONTENT_TYPE, "application/x-ndjson")], cursor.follow()).into_response()
    } else {
        ([(header::CONTENT_TYPE, "application/json")], cursor.advance()).into_response()
    })
}

struct Cursor {
    record: Arc<Record>,
    /// By [`Channel`].
    offsets: [u64; 3],
    is_at_end: bool,
}

impl Cursor {
    /// An offset past the end belongs to another command, or to this one before a rollback.
    fn check(&self) -> Result<()> {
        let state = self.record.state.lock();
        Channel::ALL.into_iter().try_for_each(|channel| {
            match (self.offsets[channel as usize], state.tails[channel as usize].end()) {
                (offset, end) if offset <= end => Ok(()),
                (offset, end) => {
                    Err(Error::invalid(format_args!("{} has {end} bytes, not {offset}", channel.name())))
                }
            }
        })
    }

    /// All that is new, as a line of JSON.
    fn advance(&mut self) -> Vec<u8> {
        let state = self.record.state.lock();
        let pieces = Channel::ALL.map(|channel| {
            let (tail, offset) = (&state.tails[channel as usize], &mut self.offsets[channel as usize]);
            let (dropped, data) = tail.since(std::mem::replace(offset, tail.end())).unwrap_or_default();
            (channel.name(), Piece { dropped, data: STANDARD.encode(data), next: tail.end() })
        });
        self.is_at_end = state.conclusion.is_some();
        let reading = Reading {
            heading: &self.record.heading,
            pieces: pieces.into(),
            conclusion: state.conclusion.clone(),
        };
        let mut line = serde_json::to_vec(&reading).expect("it has only text as keys");
        line.push(b'\n');
        line
    }

    /// Frames serve only to wake it. With room for one, the command gets two reads ahead at most, which its
    /// tail holds.
    fn follow(mut self) -> Body {
        let frames = self.record.followers.add(1, None);
        let first = self.advance();
        let next = async |(mut cursor, mut frames): (Self, mpsc::Receiver<Frame>)| {
            if cursor.is_at_end {
                return None;
            }
            let is_dismissed = matches!(timeout(HEARTBEAT, frames.recv()).await, Ok(None));
            (!is_dismissed || cursor.record.ended.is_cancelled())
                .then(|| (cursor.advance(), (cursor, frames)))
        };
        let lines = futures::stream::iter([first]).chain(futures::stream::unfold((self, frames), next));
        Body::from_stream(lines.map(Ok::<_, Infallible>))
    }
}
