//! Telling each scheduler what this node has: all of it at first, and then what has changed.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::proto::{self, Load, NodeReport};
use aenv_cluster::{Scheduler, node_number};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::peers::Holdings;
use super::{Ties, measure};
use crate::sandbox::{Publication, Record, Sandboxes};

const INTERVAL: Duration = Duration::from_millis(500);
/// A report is made this often even if nothing has changed. In leases.
const HEARTBEAT: f32 = 0.2;
/// Every scheduler keeps every sandbox's metadata, for the day that its node is lost.
const MOST_METADATA: usize = 4096;

/// What a scheduler has heard.
#[derive(Default)]
struct Heard {
    series: u64,
    sequence: u64,
    /// Whether each is on offer.
    sandboxes: HashMap<String, bool>,
    layers: Holdings,
    load: Load,
}

pub async fn keep_sending(all: &Sandboxes, ties: &Ties, holdings: watch::Receiver<Holdings>) -> Infallible {
    let mut schedulers = ties.schedulers.each();
    loop {
        let current = schedulers.borrow_and_update().clone();
        let reports = join_all(current.iter().map(|scheduler| report_to(scheduler, all, ties, &holdings)));
        tokio::select! {
            _ = schedulers.changed() => {}
            _ = reports, if !current.is_empty() => {}
        }
    }
}

async fn report_to(
    scheduler: &Scheduler,
    all: &Sandboxes,
    ties: &Ties,
    holdings: &watch::Receiver<Holdings>,
) {
    let (me, heartbeat) = (all.node().deeds.node(), ties.settings.cluster.lease.mul_f32(HEARTBEAT));
    let (mut heard, mut sent_at, mut has_warned) = (Heard::default(), Instant::now(), false);
    loop {
        let records: Vec<_> = all.list().into_iter().map(|view| view.record).collect();
        let now = Heard {
            series: if heard.sequence == 0 { rand::random() } else { heard.series },
            sequence: heard.sequence + 1,
            sandboxes: records.iter().map(|it| (it.id.clone(), is_offered(it))).collect(),
            layers: holdings.borrow().clone(),
            load: measure(all.node()),
        };
        let report = NodeReport { node: node_number(me), ..changes(&heard, &now, &records) };
        let is_news = heard.sequence == 0
            || heard.sandboxes != now.sandboxes
            || heard.load.starting != now.load.starting
            || !report.layers.is_empty();
        if is_news || sent_at.elapsed() + INTERVAL > heartbeat {
            sent_at = Instant::now();
            match scheduler.report(report).await {
                Ok(reply) => {
                    (heard, has_warned) = (if reply.wants_whole { Heard::default() } else { now }, false);
                    if reply.is_draining != all.node().is_draining() {
                        _ = ties.reload_drain(me).await;
                    }
                }
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(%error, "a scheduler does not hear of this node");
                    }
                    heard = Heard::default();
                }
            }
        }
        sleep(INTERVAL).await;
    }
}

fn changes(before: &Heard, now: &Heard, records: &[Arc<Record>]) -> NodeReport {
    let sandboxes =
        records.iter().filter(|it| before.sandboxes.get(&it.id) != Some(&is_offered(it))).map(|it| {
            let metadata = serde_json::to_string(&it.spec.terms.metadata).ok();
            proto::Sandbox {
                id: it.id.clone(),
                is_offered: is_offered(it),
                started_at_ms: it.started_at.as_millisecond(),
                metadata: metadata.filter(|text| text.len() <= MOST_METADATA).unwrap_or_default(),
            }
        });
    let layers = now.layers.iter().filter(|(id, kib)| before.layers.get(id) != Some(kib));
    NodeReport {
        node: 0,
        series: now.series,
        sequence: before.sequence,
        load: Some(now.load),
        sandboxes: sandboxes.collect(),
        gone_sandboxes: before
            .sandboxes
            .keys()
            .filter(|id| !now.sandboxes.contains_key(*id))
            .cloned()
            .collect(),
        layers: layers.map(|(&id, &cached_kib)| proto::Layer { id, cached_kib }).collect(),
        gone_layers: before.layers.keys().filter(|id| !now.layers.contains_key(id)).copied().collect(),
    }
}

fn is_offered(record: &Record) -> bool {
    record.publication == Publication::Offered
}
