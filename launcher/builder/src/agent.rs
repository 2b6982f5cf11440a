//! A client of a guest's envd: commands and files. All that a guest says is bounded.

use std::collections::BTreeMap;
use std::io;

use aenv_vmm::{AGENT_PORT, Guest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::Workshop;

const FRAME_HEADER: usize = 5;
const END_OF_STREAM: u8 = 0x02;
const MAX_FRAME: usize = 1 << 20;
const MAX_REFUSAL: usize = 16 << 10;

pub type Chunks = BoxStream<'static, io::Result<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("{0:.1000}")]
    Refused(String),
    #[error("the guest's agent cannot be reached")]
    Connect(#[from] io::Error),
    #[error("the connection to the guest's agent failed")]
    Link(#[from] hyper::Error),
    #[error("the guest's agent gave a malformed answer, or only part of one")]
    Malformed,
}

#[derive(Default, Serialize)]
pub struct Command {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    /// The template's, like the user, if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    #[serde(skip)]
    pub user: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Channel {
    Stdout,
    Stderr,
}

pub enum Event {
    Output(Channel, Vec<u8>),
    End(End),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    pub exit_code: i32,
    pub status: String,
}

pub struct Agent {
    guest: Guest,
    token: String,
}

/// Dropping this leaves the command running.
pub struct Events {
    body: Incoming,
    buffer: BytesMut,
    _connection: Connection,
}

type Connection = AbortOnDropHandle<hyper::Result<()>>;

impl Agent {
    pub fn of(workshop: &dyn Workshop) -> Self {
        Self { guest: workshop.guest(), token: workshop.token().into() }
    }

    /// Returns once it runs.
    pub async fn start(&self, command: &Command) -> Result<Events, AgentError> {
        let message = json!({ "process": command, "stdin": false }).to_string();
        let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        let mut request =
            Request::post("/process.Process/Start").header("content-type", "application/connect+json");
        if let Some(user) = &command.user {
            request = request
                .header("authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))));
        }
        let (body, _connection) = self.send(request, stream::iter([Ok(frame.into())]).boxed()).await?;
        let mut events = Events { body, buffer: BytesMut::new(), _connection };
        events.next_message().await?.get("start").ok_or(AgentError::Malformed)?;
        Ok(events)
    }

    /// As root. `path` must need no escaping.
    pub async fn upload(&self, path: &str, contents: Chunks) -> Result<(), AgentError> {
        let request = Request::post(format!("/files?username=root&path={path}"));
        self.send(request.header("content-type", "application/octet-stream"), contents).await.map(drop)
    }

    pub async fn download(&self, path: &str) -> Result<Chunks, AgentError> {
        let request = Request::get(format!("/files?username=root&path={path}"));
        let (body, connection) = self.send(request, stream::empty().boxed()).await?;
        let chunks = body.into_data_stream().map_err(move |error| {
            let _lives_as_long = &connection;
            io::Error::other(error)
        });
        Ok(chunks.boxed())
    }

    async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Chunks,
    ) -> Result<(Incoming, Connection), AgentError> {
        let stream = TokioIo::new(self.guest.connect(AGENT_PORT).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = request.header("host", "envd").header("x-access-token", &self.token);
        let body: BoxStream<'static, io::Result<Frame<Bytes>>> = body.map_ok(Frame::data).boxed();
        let request = request.body(StreamBody::new(body)).expect("its parts are ours, or in base64");
        let (head, body) = Response::into_parts(sender.send_request(request).await?);
        if head.status.is_success() {
            return Ok((body, connection));
        }
        let body = Limited::new(body, MAX_REFUSAL).collect().await.map_err(|_| AgentError::Malformed)?;
        Err(refusal(&serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
    }
}

impl Events {
    /// There is none after [`Event::End`]. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, AgentError> {
        loop {
            let event = self.next_message().await?;
            for (channel, name) in [(Channel::Stdout, "stdout"), (Channel::Stderr, "stderr")] {
                if let Some(text) = event["data"][name].as_str() {
                    let bytes = BASE64_STANDARD.decode(text).map_err(|_| AgentError::Malformed)?;
                    return Ok(Event::Output(channel, bytes));
                }
            }
            if let Some(end) = event.get("end") {
                return End::deserialize(end).map(Event::End).map_err(|_| AgentError::Malformed);
            }
        }
    }

    async fn next_message(&mut self) -> Result<Value, AgentError> {
        self.fill(FRAME_HEADER).await?;
        let length =
            u32::from_be_bytes(self.buffer[1..FRAME_HEADER].try_into().expect("four bytes")) as usize;
        if length > MAX_FRAME {
            return Err(AgentError::Malformed);
        }
        self.fill(FRAME_HEADER + length).await?;
        let frame = self.buffer.split_to(FRAME_HEADER + length);
        let mut message: Value =
            serde_json::from_slice(&frame[FRAME_HEADER..]).map_err(|_| AgentError::Malformed)?;
        if frame[0] & END_OF_STREAM != 0 {
            return Err(refusal(&message["error"]));
        }
        message.get_mut("event").map(Value::take).ok_or(AgentError::Malformed)
    }

    async fn fill(&mut self, length: usize) -> Result<(), AgentError> {
        while self.buffer.len() < length {
            let frame = self.body.frame().await.ok_or(AgentError::Malformed)??;
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        Ok(())
    }
}

fn refusal(error: &Value) -> AgentError {
    error["message"].as_str().map_or(AgentError::Malformed, |message| AgentError::Refused(message.into()))
}
