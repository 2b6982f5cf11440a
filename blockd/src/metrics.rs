//! blockd's metrics. The server asks for them on the socket, and serves them with its own.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Instant;

use aenv_blockd_client::Status;
use aenv_registry_cache::SnapshotId;
use aenv_telemetry::{HistogramVec, IntCounterVec, Page, counters, histograms};
use parking_lot::Mutex;

use crate::daemon::Daemon;

static DURABLE: LazyLock<HistogramVec> =
    LazyLock::new(|| histograms("durable_seconds", "From a capture until it is durable", &[]));
static UPLOADS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let uploads = counters("uploads_total", "Attempts to make a capture durable", &["outcome"]);
    uploads.with_label_values(&["durable"]);
    uploads.with_label_values(&["failed"]);
    uploads
});
/// Since when. For one that an earlier daemon left, since this one took it up.
static WAITING: LazyLock<Mutex<HashMap<SnapshotId, Instant>>> = LazyLock::new(Mutex::default);

/// Lives for as long as a capture waits for the store.
pub struct Wait(SnapshotId, Instant);

impl Wait {
    pub fn begin(id: SnapshotId) -> Self {
        let began = Instant::now();
        WAITING.lock().insert(id, began);
        Self(id, began)
    }

    pub fn count_attempt(&self, is_durable: bool) {
        UPLOADS.with_label_values(&[if is_durable { "durable" } else { "failed" }]).inc();
        if is_durable {
            DURABLE.with_label_values::<&str>(&[]).observe(self.1.elapsed().as_secs_f64());
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        WAITING.lock().remove(&self.0);
    }
}

impl Daemon {
    /// It blocks briefly.
    pub fn metrics(&self) -> String {
        LazyLock::force(&UPLOADS);
        let Status { cache, store, peers, attachments, not_durable_bytes, front_end, .. } = self.status();
        let mut page = Page::of("blockd");
        page.gauges("front_end_info", "Always 1", "front_end", [(front_end, 1)]);
        page.gauge("attachments", "VMs and attached images that have devices", attachments.len() as u64);
        let stalled = attachments.iter().filter(|it| it.stall.is_some()).count() as u64;
        page.gauge("stalled_attachments", "Those that are waiting for failing storage", stalled);

        page.gauge("cache_bound_bytes", "The cache's bound", cache.bound_bytes);
        page.gauge("cache_used_bytes", "What the cache holds", cache.used_bytes);
        page.gauge("cache_pinned_bytes", "The part of that which is pinned", cache.pinned_bytes);
        page.counter("cache_hits_total", "Reads that found their chunk in the cache", cache.hits);
        page.counter("cache_misses_total", "Reads that had to wait for their chunk", cache.misses);
        page.counter("cache_evictions_total", "Segments that were evicted", cache.evictions);

        store.totals().into_iter().for_each(|(name, help, total)| page.counter(name, help, total));
        page.counter("peer_fetched_bytes_total", "Chunks from other nodes", peers.bytes_fetched);
        page.counter("peer_served_bytes_total", "Chunks to other nodes", peers.bytes_served);
        page.counter("peer_failures_total", "Requests that another node failed", peers.failures);

        let sizes: Vec<_> = self.captures.lock().values().map(|captured| captured.size).collect();
        let oldest = WAITING.lock().values().min().map_or(0, |since| since.elapsed().as_secs());
        page.gauge("not_durable_bytes", "Writes and captures that are on this node alone", not_durable_bytes);
        page.gauge("backlog_bytes", "The part of that which is in captures", sizes.iter().sum());
        page.gauge("backlog_bound_bytes", "Above this backlog, captures wait", self.settings.backlog_size);
        page.gauge("backlog_captures", "Captures that are not durable yet", sizes.len() as u64);
        page.gauge("backlog_age_seconds", "How long the oldest of them has waited", oldest);

        if let Ok(disk) = nix::sys::statvfs::statvfs(self.folder.path()) {
            let bytes = |blocks: u64| blocks * disk.fragment_size();
            page.gauge("disk_bytes", "The size of the filesystem that holds the home", bytes(disk.blocks()));
            page.gauge("disk_available_bytes", "How much of it is free", bytes(disk.blocks_available()));
        }
        page.into_text()
    }
}
