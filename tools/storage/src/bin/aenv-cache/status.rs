//! The cache's status, for people.

use aenv_blockd_client::cache::CacheStatus;
use aenv_registry_cache::CacheStats;
use aenv_storage_tools::{Report, Text, size};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

const HEADING: &[&str] = &[
    "NODE",
    "ID",
    "CACHE",
    "HIT RATE",
    "FROM STORE",
    "FROM PEERS",
    "TO PEERS",
    "PEER FAILURES",
    "NOT DURABLE",
];

/// One node's part of a gateway's answer.
#[derive(Deserialize)]
struct Node {
    #[serde(rename = "nodeID")]
    id: String,
    name: String,
    result: Option<CacheStatus>,
    error: Option<String>,
}

pub fn brief(json: Value) -> Result<Report> {
    report(json, |status| Text::Line(format!("the cache holds {}", usage(status.daemon.cache))))
}

pub fn full(json: Value) -> Result<Report> {
    report(json, fields)
}

fn report(json: Value, of_one: impl FnOnce(CacheStatus) -> Text) -> Result<Report> {
    let row_each =
        |nodes: Vec<Node>| Text::Table { heading: HEADING, rows: nodes.into_iter().map(row).collect() };
    let text = match json.get("nodes") {
        Some(nodes) => Vec::deserialize(nodes).map(row_each),
        None => CacheStatus::deserialize(&json).map(of_one),
    };
    Ok(Report { text: text.context("the answer is not a cache's status")?, json })
}

fn row(Node { id, name, result, error }: Node) -> Vec<String> {
    let Some(CacheStatus { daemon, hit_rate, .. }) = result else {
        return vec![name, id, error.unwrap_or_default()];
    };
    vec![
        name,
        id,
        usage(daemon.cache),
        hit_rate.map_or("-".into(), |rate| format!("{:.1}%", 100.0 * rate)),
        size(daemon.store.bytes_fetched),
        size(daemon.peers.bytes_fetched),
        size(daemon.peers.bytes_served),
        daemon.peers.failures.to_string(),
        size(daemon.not_durable_bytes),
    ]
}

fn fields(CacheStatus { daemon, hit_rate, pins, largest_users }: CacheStatus) -> Text {
    let (from_peers, to_peers) = (size(daemon.peers.bytes_fetched), size(daemon.peers.bytes_served));
    let (cache, store, uploads) = (daemon.cache, daemon.store, daemon.pending_snapshots.len());
    let hit_rate = hit_rate.map_or("no reads yet".into(), |rate| {
        format!("{:.1}% ({} hits, {} misses)", 100.0 * rate, cache.hits, cache.misses)
    });
    let mut fields = vec![
        ("cache", usage(cache)),
        ("hit rate", hit_rate),
        ("evictions", cache.evictions.to_string()),
        ("store", daemon.store_url.clone()),
        ("requests", store.requests.to_string()),
        ("fetched", size(store.bytes_fetched)),
        (
            "stored",
            format!(
                "{}, and {} of startup records",
                size(store.bytes_stored),
                size(daemon.startup_bytes_stored)
            ),
        ),
        ("peers", format!("{from_peers} fetched, {to_peers} served, {} failures", daemon.peers.failures)),
        ("not durable", format!("{} (snapshots to upload: {uploads})", size(daemon.not_durable_bytes))),
        ("attachments", daemon.attachments.len().to_string()),
        ("front end", format!("{} ({})", daemon.front_end, daemon.front_end_reason)),
    ];
    fields.extend(labelled("pins", pins.iter().map(|pin| format!("{} ({})", pin.name, size(pin.bytes)))));
    let users = largest_users.iter().map(|user| {
        let name = user.name.clone().unwrap_or_else(|| user.snapshot.to_string());
        format!("{name} (about {} of {})", size(user.cached_bytes), size(user.total_bytes))
    });
    fields.extend(labelled("largest users", users));
    Text::Fields(fields)
}

fn usage(cache: CacheStats) -> String {
    let pinned =
        if cache.pinned_bytes > 0 { format!(", {} pinned", size(cache.pinned_bytes)) } else { "".into() };
    format!("{} of {}{pinned}", size(cache.used_bytes), size(cache.bound_bytes))
}

/// Only the first line has the label.
fn labelled(label: &str, lines: impl Iterator<Item = String>) -> impl Iterator<Item = (&str, String)> {
    std::iter::once(label).chain(std::iter::repeat("")).zip(lines)
}
