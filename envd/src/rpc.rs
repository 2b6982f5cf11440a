//! The Connect protocol, with JSON as its only encoding, since E2B's clients use no other.
//!
//! A unary call is a JSON body each way. A stream is a run of frames: a flag byte, a big-endian 32-bit
//! length and JSON. A streamed reply always has status 200, and its last frame says how it ended.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::StreamExt;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::error::{Code, Error, Result};

const HEADER_BYTES: usize = 5;
const END_OF_STREAM: u8 = 0x02;

/// Input for a command is the only large message.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// A message with no fields.
#[derive(Serialize, Deserialize)]
pub struct Empty {}

/// The request of a unary call.
pub struct Unary<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Unary<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let body =
            axum::body::to_bytes(request.into_body(), MAX_MESSAGE_BYTES).await.map_err(Error::invalid)?;
        parse(&body).map(Self)
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json })
        .map_err(|error| Error::invalid(format_args!("malformed request: {error}")))
}

/// The messages of a streamed request, as they arrive.
pub struct Messages {
    body: Body,
    buffer: BytesMut,
}

impl Messages {
    pub fn new(body: Body) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    /// The request of a call that streams only its reply.
    pub async fn only<T: DeserializeOwned>(body: Body) -> Result<T> {
        let mut messages = Self::new(body);
        let message = messages.next().await?.ok_or_else(|| Error::invalid("the request is empty"))?;
        // Reading to the end also lets the connection be used again.
        match messages.next::<Empty>().await? {
            None => Ok(message),
            Some(_) => Err(Error::invalid("the request has more than one message")),
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(&[flags, a, b, c, d]) = self.buffer.first_chunk::<HEADER_BYTES>() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if flags != 0 || length > MAX_MESSAGE_BYTES {
                    return Err(Error::invalid("a message is compressed, too long or not framed"));
                }
                if self.buffer.len() >= HEADER_BYTES + length {
                    self.buffer.advance(HEADER_BYTES);
                    return parse(&self.buffer.split_to(length)).map(Some);
                }
            }
            match self.body.frame().await.transpose().map_err(Error::invalid)? {
                Some(frame) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Error::invalid("the request ends within a message")),
            }
        }
    }
}

/// One frame of a streamed reply.
#[derive(Clone)]
pub struct Frame(Bytes);

impl Frame {
    pub fn message(message: &impl Serialize) -> Self {
        Self::json(&serde_json::to_vec(message).expect("messages have only text as keys"))
    }

    /// A message that is already encoded.
    pub fn json(json: &[u8]) -> Self {
        Self::with_flags(0, json)
    }

    pub fn end(outcome: Result<()>) -> Self {
        let json = outcome.map_or_else(|error| json!({ "error": error }), |()| json!({}));
        Self::with_flags(END_OF_STREAM, json.to_string().as_bytes())
    }

    fn with_flags(flags: u8, json: &[u8]) -> Self {
        let mut frame = BytesMut::with_capacity(HEADER_BYTES + json.len());
        frame.put_u8(flags);
        frame.put_u32(json.len() as u32);
        frame.put_slice(json);
        Self(frame.freeze())
    }

    fn is_end(&self) -> bool {
        self.0[0] == END_OF_STREAM
    }
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    // Connect allows ten digits, which also keeps sums of times from overflowing.
    headers
        .get(name)
        .filter(|value| value.len() <= 10)?
        .to_str()
        .ok()?
        .parse()
        .ok()
        .filter(|&value| value > 0)
}

/// When the client wants the call to be over.
pub fn deadline(headers: &HeaderMap) -> Option<Instant> {
    number(headers, "connect-timeout-ms").map(|ms| Instant::now() + Duration::from_millis(ms))
}

/// Completes at the deadline, or never.
pub async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Replies with `frames` up to their end frame or the client's deadline, and with `keepalive` in long silences.
pub fn stream(
    headers: &HeaderMap,
    keepalive: &'static str,
    frames: Result<mpsc::Receiver<Frame>>,
) -> Response {
    stream_or_say("the call timed out", headers, keepalive, frames)
}

/// A [`stream`] whose error at the deadline is `overdue`.
pub fn stream_or_say(
    overdue: &'static str,
    headers: &HeaderMap,
    keepalive: &'static str,
    frames: Result<mpsc::Receiver<Frame>>,
) -> Response {
    let frames = match frames {
        Ok(frames) => frames,
        Err(error) => return reply([Frame::end(Err(error))]),
    };
    let silence = number(headers, "keepalive-ping-interval").map_or(DEFAULT_KEEPALIVE, Duration::from_secs);
    let deadline = deadline(headers);
    let frames = futures::stream::unfold(Some(frames), move |frames| async move {
        let mut frames = frames?;
        let frame = tokio::select! {
            biased;
            () = expiry(deadline) => Frame::end(Err(Error::new(Code::DeadlineExceeded, overdue))),
            frame = frames.recv() => frame.unwrap_or_else(|| Frame::end(Ok(()))),
            () = tokio::time::sleep(silence) => Frame::json(keepalive.as_bytes()),
        };
        let rest = (!frame.is_end()).then_some(frames);
        Some((frame, rest))
    });
    streamed(Body::from_stream(frames.map(|frame| Ok::<_, Infallible>(frame.0))))
}

/// A streamed reply that is known in full.
pub fn reply(frames: impl IntoIterator<Item = Frame>) -> Response {
    streamed(frames.into_iter().flat_map(|frame| frame.0).collect::<Vec<u8>>().into())
}

fn streamed(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/connect+json")], body).into_response()
}
