//! Where a request should go, as nodes and gateways both must know it.
//!
//! A [`Route`] says which sandbox and port a request is meant for. The IDs in [`ids`] say which node made them, so
//! most requests find their way with no look-up at all.

pub mod ids;
mod route;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;

pub use route::{ACCESS_TOKEN, BadRoute, Route, SANDBOX_ID, SANDBOX_PORT, Signed, TRAFFIC_TOKEN};

pub const API_KEY: &str = "x-api-key";
/// Far above any real call of the API. Environment variables and metadata make up nearly all of one.
pub const MAX_BODY: usize = 1 << 20;
/// The most items in one page of a list.
pub const PAGE_SIZE: u32 = 100;
/// The first parts of the control plane's paths, those that aenv does not serve included.
const API_ROOTS: [&str; 18] = [
    "sandboxes",
    "sandboxes-cold",
    "v2",
    "v3",
    "templates",
    "default-templates",
    "snapshots",
    "volumes",
    "volumecontent",
    "openapi.json",
    "secrets",
    "teams",
    "images",
    "cache",
    "api-keys",
    "jobs",
    "outcomes",
    "nodes",
];

pub fn is_api_path(path: &str) -> bool {
    path.split('/').nth(1).is_some_and(|root| API_ROOTS.contains(&root))
}

/// The sandbox that a path of the API is about.
pub fn sandbox_in(path: &str) -> Option<&str> {
    path.split('/').skip_while(|part| *part != "sandboxes").nth(1).filter(|id| ids::is_id(id))
}

pub fn offered_key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    headers.get(API_KEY).map(|key| key.as_bytes()).or_else(bearer)
}
