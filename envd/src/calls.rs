//! Counts the calls that clients have open, each until the last byte of its reply.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;

/// Each open call holds a reference.
#[derive(Default)]
pub struct OpenCalls(Arc<()>);

impl OpenCalls {
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

pub async fn track(State(calls): State<Arc<OpenCalls>>, request: Request, next: Next) -> Response {
    let ticket = calls.0.clone();
    let hold_ticket = move |error| {
        let _ = &ticket;
        error
    };
    // Unlike a mapping of its frames, this keeps the body's length known.
    next.run(request).await.map(|body| Body::new(body.map_err(hold_ticket)))
}
