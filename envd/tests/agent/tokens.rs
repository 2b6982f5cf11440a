//! Who is let in.

use std::fs;
use std::path::Path;

use http::Method;

use crate::client::{TOKEN, get, send};

/// Taken from the source, so that no new route goes untested.
fn routes_in(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| routes_in(&entry.unwrap().path())).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    source.split(".route(").skip(1).map(|call| call.split('"').nth(1).unwrap().to_owned()).collect()
}

#[tokio::test]
async fn only_health_needs_no_token() {
    let mut routes = routes_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(routes.len() > 20 && routes.contains(&"/commands/output".into()), "{routes:?}");
    routes.retain(|route| route != "/health");
    let odd = ["/", "/health/", "/init", "/files?path=/&signature=v1_", "/files?signature_expiration=soon"];
    let wrong = ["", "secreT", "secre", "secrets"].map(|token| vec![(TOKEN.0, token)]);
    for route in routes.iter().map(String::as_str).chain(odd) {
        for method in [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::DELETE, Method::OPTIONS]
        {
            for headers in wrong.iter().chain([&vec![]]) {
                let status = send(method.clone(), route, headers, Vec::new()).await.status();
                assert_eq!(status, 401, "{method} {route} {headers:?}");
            }
        }
        assert_ne!(get(route, &[TOKEN]).await.0, 401, "{route}");
    }
    assert_eq!(get("/health", &[]).await.0, 204);
}
