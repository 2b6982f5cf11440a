//! The node's metrics: the server's own, followed by blockd's, which has no port.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aenv_blockd_client::Client;
use aenv_settings::Settings;
use aenv_telemetry::{HistogramVec, IntCounterVec, Page, counters, histograms};

use crate::memory::host;
use crate::sandbox::{EndReason, Sandboxes, View};

/// Well inside the ten seconds that Prometheus waits, so that a blockd that hangs does not hide the server.
const BLOCKD_PATIENCE: Duration = Duration::from_secs(3);

static ENDED: LazyLock<IntCounterVec> = LazyLock::new(|| {
    use EndReason::*;
    let ended = counters("sandboxes_ended_total", "Sandboxes that have ended", &["reason", "platform_fault"]);
    // Prometheus sees no increase in a series that begins at 1.
    let plain =
        [Killed, Timeout, RetentionOver, GuestOutOfMemory, GuestShutdown, Lost, NodeOutOfMemory, Moved(None)];
    for reason in
        plain.into_iter().chain([GuestPanic, VmmCrash, StorageFault].map(|with| with(String::new())))
    {
        ended.with_label_values(&labels(&reason));
    }
    ended
});
static CAPTURED: LazyLock<HistogramVec> =
    LazyLock::new(|| histograms("captured_seconds", "From freezing a guest until it is captured", &[]));

pub fn count_end(reason: &EndReason) {
    ENDED.with_label_values(&labels(reason)).inc();
}

pub fn time_capture(frozen_for: Duration) {
    CAPTURED.with_label_values::<&str>(&[]).observe(frozen_for.as_secs_f64());
}

fn labels(reason: &EndReason) -> [&'static str; 2] {
    [reason.code(), if reason.is_platform_fault() { "true" } else { "false" }]
}

pub async fn scrape(settings: Settings, sandboxes: Arc<Sandboxes>) -> String {
    let blockd = Client::without_starting(&settings);
    // It reads a file for each VM.
    let own = tokio::task::spawn_blocking(move || own_page(&sandboxes));
    let (is_up, of_blockd) = match tokio::time::timeout(BLOCKD_PATIENCE, blockd.metrics()).await {
        Ok(Ok(page)) => (true, page),
        // An older one, which has none.
        Ok(Err(aenv_blockd_client::Error::Refused(_))) => (true, String::new()),
        _ => (false, String::new()),
    };
    let mut page = own.await.expect("it does not panic");
    page.gauge("blockd_up", "Whether aenv-blockd answered this scrape", is_up.into());
    page.into_text() + &of_blockd
}

fn own_page(sandboxes: &Sandboxes) -> Page {
    LazyLock::force(&ENDED);
    let (mut page, node, views) = (Page::of("server"), sandboxes.node(), sandboxes.list());
    let count = |state: &'static str| {
        (state, views.iter().filter(|it| it.record.state.name() == state).count() as u64)
    };
    page.gauges(
        "sandboxes",
        "This node's sandboxes",
        "state",
        ["running", "parked", "pausing", "paused"].map(count),
    );
    page.gauge("starting_vms", "VMs that are starting, or waiting to", node.starting().into());
    page.gauge("draining", "Whether this node is being drained", node.is_draining().into());
    let vmm = node.vmm.identity();
    let is_emulated = vmm.accelerator == aenv_vmm::Accelerator::Tcg;
    page.gauges("vmm_info", "Always 1", "vmm", [(format!("{} {}", vmm.kind, vmm.version), 1)]);
    page.gauge("emulated", "Whether guests are emulated, for want of KVM", is_emulated.into());

    let with_vms = views.iter().filter(|view| view.record.state.placement().is_some());
    let configured = with_vms.map(|view| view.record.spec.shape.memory_bytes()).sum();
    page.gauge("vm_memory_bytes", "What all VMs really hold", views.iter().map(View::memory_use).sum());
    page.gauge("vm_memory_configured_bytes", "What their guests think that they have", configured);
    if let Some(host) = host::measure() {
        page.gauge("host_memory_bytes", "The memory of the host, or of the server's container", host.total);
        page.gauge("host_memory_available_bytes", "How much of that can be had", host.available);
        let room = node.memory.room(host).into();
        page.gauge("room_vms", "How many more VMs could start with nothing reclaimed", room);
    }
    node.catalogue
        .store()
        .stats()
        .totals()
        .into_iter()
        .for_each(|(name, help, it)| page.counter(name, help, it));
    page
}
