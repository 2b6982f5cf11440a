//! The scheduler's metrics. Every scheduler knows the whole cluster, so a query takes the `max` of their gauges.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use aenv_cluster::proto::Choice;
use aenv_telemetry::{HistogramVec, IntCounterVec, Page, counters, histograms};

use crate::Scheduler;

static PLACEMENTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let placements = counters("placements_total", "Sandboxes that a node was sought for", &["outcome"]);
    for outcome in ["placed", "last_resort", "no_node"] {
        placements.with_label_values(&[outcome]);
    }
    placements
});
static SECONDS: LazyLock<HistogramVec> =
    LazyLock::new(|| histograms("placement_seconds", "How long a choice of nodes took", &[]));

pub fn count_placement(choices: &[Choice], took: Duration) {
    let outcomes = choices.iter().map(|it| if it.is_last_resort { "last_resort" } else { "placed" });
    for outcome in outcomes.chain(choices.is_empty().then_some("no_node")) {
        PLACEMENTS.with_label_values(&[outcome]).inc();
    }
    SECONDS.with_label_values::<&str>(&[]).observe(took.as_secs_f64());
}

impl Scheduler {
    pub(crate) fn metrics(&self) -> String {
        LazyLock::force(&PLACEMENTS);
        let (mut page, roster) = (Page::of("scheduler"), self.roster.borrow().clone());
        let is_steward = roster.schedulers().next() == Some(&self.id);
        page.gauges("nodes", "The cluster's nodes, as etcd last told", "state", roster.census());
        page.gauge("schedulers", "The cluster's schedulers", roster.schedulers().count() as u64);
        page.gauge("steward", "Whether this is the one that acts on nodes that have gone", is_steward.into());
        page.gauge("etcd_up", "Whether it hears of changes from etcd", self.etcd.is_followed().into());

        let (fleet, now) = (self.fleet.lock(), Instant::now());
        let ready = fleet.ready.iter().map(|number| &fleet.nodes[number]);
        let room = ready.filter(|it| it.is_heard(now, fleet.lease)).map(|it| u64::from(it.load.room)).sum();
        let sandboxes = fleet.nodes.values().map(|node| node.sandboxes.len() as u64).sum();
        drop(fleet);
        page.gauge("room_vms", "How many more VMs the ready nodes could start", room);
        page.gauge("sandboxes", "The sandboxes that nodes have reported, paused ones included", sandboxes);
        page.into_text()
    }
}
