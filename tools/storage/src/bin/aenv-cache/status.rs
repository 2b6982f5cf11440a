//! The cache's status, for people.

use aenv_blockd_client::Client;
use aenv_blockd_client::cache::CacheStatus;
use aenv_registry_cache::CacheStats;
use aenv_storage_tools::{Report, Text, size};
use anyhow::Result;

pub async fn brief(client: &Client) -> Result<Report> {
    let status = client.cache_status().await?;
    let text = Text::Line(format!("the cache holds {}", usage(status.daemon.cache)));
    Ok(Report { json: serde_json::to_value(status)?, text })
}

pub async fn full(client: &Client) -> Result<Report> {
    let status = client.cache_status().await?;
    let CacheStatus { daemon, hit_rate, pins, largest_users } = &status;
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
    Ok(Report { json: serde_json::to_value(&status)?, text: Text::Fields(fields) })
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
