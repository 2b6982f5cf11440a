//! The gateway's metrics. They are its own: Prometheus scrapes each node by itself.

use std::sync::LazyLock;

use aenv_routing::is_api_path;
use aenv_telemetry::{IntCounterVec, Page, counters};

use crate::gateway::Gateway;

static BLIND: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters("blind_placements_total", "Nodes chosen at random, since no scheduler answered", &[])
});

pub fn count_blind_placement() {
    BLIND.with_label_values::<&str>(&[]).inc();
}

pub fn scrape(gateway: &Gateway) -> String {
    BLIND.with_label_values::<&str>(&[]);
    let mut page = Page::of("gateway");
    page.gauges("nodes", "The nodes that this gateway knows of", "state", gateway.roster().census());
    page.gauge("etcd_up", "Whether it hears of changes from etcd", gateway.etcd.is_followed().into());
    page.into_text()
}

/// One of few. The gateway does not know the API's routes, only how they begin.
pub fn route_of(path: &str) -> String {
    let plain = ["/v2", "/v3"].iter().find_map(|version| path.strip_prefix(version)).unwrap_or(path);
    match plain.split('/').collect::<Vec<_>>()[..] {
        ["", "health" | "metrics"] => plain.into(),
        _ if !plain.starts_with('/') || !is_api_path(plain) => "other".into(),
        [_, root] => format!("/{root}"),
        [_, root, ..] => format!("/{root}/*"),
        _ => "other".into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_client_can_make_up_a_route() {
        for (path, route) in [
            ("/v2/sandboxes", "/sandboxes"),
            ("/sandboxes/abc/pause", "/sandboxes/*"),
            ("/health", "/health"),
            ("/v2/uploads/secret", "other"),
            ("/v2x/sandboxes", "other"),
            ("/anything", "other"),
            ("*", "other"),
        ] {
            assert_eq!(super::route_of(path), route);
        }
    }
}
