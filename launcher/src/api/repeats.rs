//! `Idempotency-Key`: a repeated request gets the first one's answer, and does nothing more.
//!
//! Only successes are remembered, and only in memory.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, response};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::error::ApiError;
use super::{Api, MAX_BODY};

const HEADER: &str = "idempotency-key";
const MAX_KEY: usize = 255;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
/// The last parts of the paths that make something.
const MAKERS: [&str; 4] = ["/sandboxes", "/sandboxes-cold", "/fork", "/snapshots"];

struct Answered {
    request: [u8; 32],
    head: response::Parts,
    body: Bytes,
}

/// Locked while a request with its key is under way.
type Slot = Arc<tokio::sync::Mutex<Option<Answered>>>;

pub struct Repeats(Mutex<LruCache<Vec<u8>, Slot>>);

impl Default for Repeats {
    fn default() -> Self {
        Self(LruCache::sparse(REMEMBERED).into())
    }
}

pub async fn answer_once(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let makes =
        request.method() == Method::POST && MAKERS.iter().any(|end| request.uri().path().ends_with(end));
    let Some(key) = request.headers().get(HEADER).filter(|_| makes).map(|key| key.as_bytes().to_vec()) else {
        return Ok(next.run(request).await);
    };
    if !(1..=MAX_KEY).contains(&key.len()) {
        return Err(ApiError::invalid(format!("an Idempotency-Key has 1 to {MAX_KEY} characters")));
    }
    let (head, body) = request.into_parts();
    let body = to_bytes(body, MAX_BODY).await;
    let body = body.map_err(|error| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()))?;
    let digest =
        Sha256::new().chain_update(head.uri.path()).chain_update([0]).chain_update(&body).finalize().into();

    let slot = api.repeats.0.lock().get_or_insert(key, Slot::default).clone();
    let mut slot = slot.lock_owned().await;
    match &*slot {
        Some(first) if first.request == digest => {
            return Ok(Response::from_parts(first.head.clone(), first.body.clone().into()));
        }
        Some(_) => return Err(ApiError::invalid("this Idempotency-Key was used for a different request")),
        None => {}
    }
    // A task of its own, so that what it makes waits for the retry of a client that has gone.
    let first = tokio::spawn(async move {
        let response = next.run(Request::from_parts(head, body.into())).await;
        if !response.status().is_success() {
            return response;
        }
        let (head, body) = response.into_parts();
        let body = to_bytes(body, usize::MAX).await.expect("it is in memory");
        *slot = Some(Answered { request: digest, head: head.clone(), body: body.clone() });
        (head, Body::from(body)).into_response()
    });
    Ok(first.await.expect("handlers do not panic"))
}
