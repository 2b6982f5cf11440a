//! `Idempotency-Key`: a repeated request gets the first one's answer, and does nothing more.
//!
//! Successes are remembered. A server can die between making something and that, so what a request makes carries the
//! request's [`Mark`], and a handler looks for that first.
//!
//! A repeated create may come to another node of a cluster. So the first one notes in etcd that the key is its own.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_cluster::wire::Hint;
use aenv_registry_cache::format::Format;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::cluster::GivenUp;
use super::error::ApiError;
use super::{Api, MAX_BODY};
use crate::error::Error;
use crate::ledger::Ledger;

const ANSWER: Format = Format { name: "an answer", magic: *b"AENVANSR", version: 1 };
const HEADER: &str = "idempotency-key";
const MAX_KEY: usize = 255;
/// The last parts of the paths that make something.
const MAKERS: [&str; 4] = [CREATES[0], CREATES[1], "/fork", "/snapshots"];
const CREATES: [&str; 2] = ["/sandboxes", "/sandboxes-cold"];

/// The same for every repeat of a request, and for no other.
#[derive(Clone)]
pub struct Mark(pub String);

pub type Marked = Option<axum::Extension<Mark>>;

pub fn mark(marked: Marked) -> Option<String> {
    marked.map(|axum::Extension(Mark(mark))| mark)
}

#[derive(Serialize, Deserialize)]
struct Answer {
    mark: String,
    /// JSON, which came with the status 201.
    body: String,
}

impl Answer {
    fn respond(&self) -> Response {
        (StatusCode::CREATED, [(CONTENT_TYPE, "application/json")], self.body.clone()).into_response()
    }
}

pub struct Repeats {
    answers: Ledger<Answer>,
    /// Requests with one key take turns.
    under_way: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Repeats {
    pub fn open(folder: PathBuf, keep: Duration) -> io::Result<Self> {
        Ok(Self { answers: Ledger::open(folder, ANSWER, keep)?, under_way: Mutex::default() })
    }

    /// It blocks.
    pub fn sync(&self) {
        self.answers.sync();
    }

    fn turn(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut under_way = self.under_way.lock();
        under_way.retain(|_, turn| turn.strong_count() > 0);
        let turn = under_way.get(key).and_then(Weak::upgrade).unwrap_or_default();
        under_way.insert(key.into(), Arc::downgrade(&turn));
        turn
    }
}

pub async fn answer_once(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let makes =
        request.method() == Method::POST && MAKERS.iter().any(|end| request.uri().path().ends_with(end));
    let Some(key) = request.headers().get(HEADER).filter(|_| makes) else {
        return Ok(next.run(request).await);
    };
    if !(1..=MAX_KEY).contains(&key.len()) {
        return Err(ApiError::invalid(format!("an Idempotency-Key has 1 to {MAX_KEY} characters")));
    }
    let key = hex::encode(Sha256::digest(key));
    let (mut head, body) = request.into_parts();
    let body = to_bytes(body, MAX_BODY).await;
    let body = body.map_err(|error| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()))?;
    let mark = hex::encode(
        Sha256::new_with_prefix(format!("{key}{}\0", head.uri.path())).chain_update(&body).finalize(),
    );

    let turn = api.repeats.turn(&key).lock_owned().await;
    match api.repeats.answers.get(&key) {
        Some(first) if first.mark == mark => return Ok(first.respond()),
        Some(_) => return Err(ApiError::invalid("this Idempotency-Key was used for a different request")),
        None => _ = head.extensions.insert(Mark(mark.clone())),
    }
    // A task of its own, so that what it makes waits for the retry of a client that has gone.
    let answer = async move {
        let (_turn, node) = (turn, api.sandboxes.node());
        let is_create = CREATES.iter().any(|end| head.uri.path().ends_with(end));
        let (etcd, me) =
            (node.cluster.as_ref().filter(|_| is_create).map(|ties| &ties.etcd), node.deeds.node());
        let given_up = head.extensions.get().map(|GivenUp(node)| *node);
        match OptionFuture::from(etcd.map(|etcd| etcd.claim_request(&key, me, given_up))).await {
            Some(Err(error)) => {
                let error = ApiError::from(Error::from(error));
                return error.because("an Idempotency-Key cannot be honoured for now").into_response();
            }
            Some(Ok(first)) if first != me => {
                let message = format!("the node {first} has this Idempotency-Key");
                return ApiError::new(StatusCode::CONFLICT, message)
                    .with_hint(Hint::AnsweredBy(first))
                    .into_response();
            }
            _ => {}
        }
        let response = next.run(Request::from_parts(head, body.into())).await;
        if response.status() != StatusCode::CREATED {
            _ = OptionFuture::from(etcd.map(|etcd| etcd.release_request(&key, me))).await;
            return response;
        }
        let body = to_bytes(response.into_body(), usize::MAX).await.expect("it is in memory");
        let answer = Answer { mark, body: String::from_utf8_lossy(&body).into() };
        let response = answer.respond();
        api.repeats.answers.put(&key, answer);
        response
    };
    let first = tokio::spawn(tracing::Instrument::in_current_span(answer));
    Ok(first.await.expect("handlers do not panic"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let bytes = ANSWER.seal_json(&Answer { mark: "m".into(), body: "{}".into() });
        assert_eq!(bytes[..bytes.len() - 16], *b"AENVANSR\x01\0\0\0{\"mark\":\"m\",\"body\":\"{}\"}");
    }
}
