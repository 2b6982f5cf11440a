//! What operators see of the API: each call's ID, and `/metrics`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use super::Api;

/// The API's paths, such as `/sandboxes/{id}/pause`.
#[derive(Clone)]
pub struct Routes(Arc<[String]>);

impl Routes {
    pub fn new<'a>(documented: impl Iterator<Item = &'a String>) -> Self {
        let mut all: Vec<String> =
            documented.cloned().chain(["/metrics".into(), "/openapi.json".into()]).collect();
        // As in the router, a fixed part wins over a parameter.
        all.sort_by_cached_key(|route| route.split('/').map(is_parameter).collect::<Vec<_>>());
        Self(all.into())
    }

    fn of(&self, path: &str) -> &str {
        let fits = |route: &&String| {
            let mut parts = path.split('/');
            route
                .split('/')
                .all(|wanted| parts.next().is_some_and(|part| part == wanted || is_parameter(wanted)))
                && parts.next().is_none()
        };
        self.0.iter().find(fits).map_or("other", String::as_str)
    }
}

fn is_parameter(part: &str) -> bool {
    part.starts_with('{')
}

pub async fn call(State(routes): State<Routes>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let route = routes.of(uri.path());
    let sandbox = aenv_routing::sandbox_in(uri.path());
    aenv_telemetry::request::observe(request, route, sandbox, |request| next.run(request)).await
}

/// E2B's own routes for metrics are under `/sandboxes`, and envd's `/metrics` comes with a sandbox's headers.
pub async fn metrics(State(api): State<Arc<Api>>) -> Response {
    aenv_telemetry::respond(crate::metrics::scrape(api.settings.clone(), api.sandboxes.clone()).await)
}
