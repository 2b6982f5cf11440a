//! One request, as a server or a gateway sees it.

use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::Response;
use prometheus::{HistogramVec, IntCounterVec};
use tracing::{Instrument, Span, field};

use crate::{counters, histograms};

pub const ID_HEADER: &str = "x-request-id";
const LONGEST_ID: usize = 128;
/// The status of a request whose client left before its answer, as nginx has it.
const CLIENT_LEFT: u16 = 499;

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters(
        "http_requests_total",
        "Calls of the API; 499 if the client left",
        &["method", "route", "status"],
    )
});
static SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms(
        "http_request_seconds",
        "From a call of the API to the head of its answer",
        &["method", "route"],
    )
});
static GUEST_REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("guest_requests_total", "Requests to sandboxes' ports, envd's included", &["status"])
});

/// Answers a call of the API under an ID, which both the request and its answer then carry. The caller's own is kept if
/// it is fit for a log.
///
/// `route` must be one of few. It is logged in place of the path, which may hold a secret.
pub async fn observe<F: Future<Output = Response>>(
    mut request: Request,
    route: &str,
    sandbox: Option<&str>,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let given = request.headers().get(ID_HEADER).and_then(|id| id.to_str().ok()).filter(|id| is_fit(id));
    let id = given.map_or_else(|| format!("{:016x}", rand::random::<u64>()), Into::into);
    // At the highest level, so that a filter which lets only errors through still gives them their IDs.
    let span = tracing::error_span!("call", request = %id, sandbox = sandbox.map(field::display));
    let id = HeaderValue::try_from(id).expect("it is ASCII");
    request.headers_mut().insert(ID_HEADER, id.clone());

    let method = method_name(request.method());
    let mut call = Call { method, route, span: span.clone(), began: Instant::now(), status: CLIENT_LEFT };
    let mut response = answer(request).instrument(span).await;
    call.status = response.status().as_u16();
    response.headers_mut().insert(ID_HEADER, id);
    response
}

/// Says which sandbox the current call has made.
pub fn name_sandbox(id: &str) {
    Span::current().record("sandbox", field::display(id));
}

/// These are too many to log, and their headers are the guest's business.
pub fn count_for_guest(status: StatusCode) {
    let class = ["1xx", "2xx", "3xx", "4xx", "5xx"].get(usize::from(status.as_u16() / 100) - 1);
    GUEST_REQUESTS.with_label_values(&[class.unwrap_or(&"other")]).inc();
}

/// It is recorded when it is dropped, which is all that happens to one whose client leaves.
struct Call<'a> {
    method: &'static str,
    route: &'a str,
    span: Span,
    began: Instant,
    status: u16,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let (method, route, status, took) = (self.method, self.route, self.status, self.began.elapsed());
        REQUESTS.with_label_values(&[method, route, &status.to_string()]).inc();
        SECONDS.with_label_values(&[method, route]).observe(took.as_secs_f64());
        let (ms, _inside) = (took.as_micros() as f64 / 1000.0, self.span.enter());
        match (method, status) {
            (_, CLIENT_LEFT) => tracing::info!(%method, %route, ms, "the client left"),
            // Clients poll.
            ("GET" | "HEAD", ..500) => tracing::debug!(%method, %route, status, ms, "answered"),
            _ => tracing::info!(%method, %route, status, ms, "answered"),
        }
    }
}

fn is_fit(id: &str) -> bool {
    (1..=LONGEST_ID).contains(&id.len())
        && id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:".contains(&it))
}

/// A client can make up any number of others.
fn method_name(method: &Method) -> &'static str {
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"].into_iter().find(|it| method == *it).unwrap_or("other")
}
