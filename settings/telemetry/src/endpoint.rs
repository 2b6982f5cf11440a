//! Serving a page of metrics.

use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

#[derive(Debug, thiserror::Error)]
#[error("cannot serve metrics on {address}")]
pub struct CannotListen {
    address: SocketAddr,
    source: io::Error,
}

pub fn respond(page: String) -> Response {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], page).into_response()
}

/// If there is an address, serves `/metrics` there in the background, to anyone, and nothing else.
pub async fn listen<F: Future<Output = String> + Send + 'static>(
    address: Option<SocketAddr>,
    scrape: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Result<(), CannotListen> {
    let Some(address) = address else { return Ok(()) };
    let failed = |source| CannotListen { address, source };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr().map_err(failed)?);
    let router = Router::new().route("/metrics", get(move || async move { respond(scrape().await) }));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}
