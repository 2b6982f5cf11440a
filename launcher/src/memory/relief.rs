//! Making room, with the gentlest means that will do.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_registry_cache::describe;
use futures::future::join_all;

use super::{Memory, host};
use crate::node::Node;
use crate::sandbox::{EndReason, Sandboxes, View};

const INTERVAL: Duration = Duration::from_millis(500);
/// Sandboxes that are dealt with at once, before the effect is measured.
const GROUP: usize = 4;
/// Reclaiming a guest's cache makes it read again, so it is not done over and over.
const RECLAIM_REST: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(5);
/// A guest begins to report the pages that it has freed two seconds later.
const BALLOON_PATIENCE: Duration = Duration::from_secs(3);

/// Watches memory for as long as the server runs.
pub fn govern(node: Arc<Node>, sandboxes: Arc<Sandboxes>) {
    // Before the first request, or the VMs that were adopted would count for nothing.
    Relief { memory: &node.memory, sandboxes: &sandboxes, reclaimed: HashMap::new() }.is_short();
    tokio::spawn(keep_relieving(node, sandboxes));
}

async fn keep_relieving(node: Arc<Node>, sandboxes: Arc<Sandboxes>) {
    let mut relief = Relief { memory: &node.memory, sandboxes: &sandboxes, reclaimed: HashMap::new() };
    tokio::join!(guard(&sandboxes), async {
        loop {
            _ = tokio::time::timeout(INTERVAL, node.memory.wanted.notified()).await;
            relief.make_room().await;
            node.memory.relieved.send_replace(());
        }
    });
}

/// The last resort, if busy guests outgrow the host: the kernel would choose a victim too, and tell nobody why.
async fn guard(sandboxes: &Sandboxes) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(host) = host::measure().filter(|host| host.available < host.reserve() / 4) else { continue };
        let running = largest_first(sandboxes);
        // If something else has taken the memory, ending sandboxes would not help.
        if running.iter().map(View::memory_use).sum::<u64>() > host.total / 4
            && let Some(largest) = running.first()
        {
            largest.kill_vm(EndReason::NodeOutOfMemory);
        }
    }
}

fn largest_first(sandboxes: &Sandboxes) -> Vec<View> {
    let mut running: Vec<_> = sandboxes.list().into_iter().filter(|view| view.guest.is_some()).collect();
    running.sort_by_cached_key(|view| Reverse(view.memory_use()));
    running
}

struct Relief<'a> {
    memory: &'a Memory,
    sandboxes: &'a Sandboxes,
    reclaimed: HashMap<String, Instant>,
}

impl Relief<'_> {
    async fn make_room(&mut self) {
        if !self.is_short() {
            return;
        }
        self.reclaimed.retain(|_, at| at.elapsed() < RECLAIM_REST);
        let mut unreclaimed = largest_first(self.sandboxes);
        unreclaimed.retain(|view| !self.reclaimed.contains_key(&view.record.id));
        let (mut rest, mut count) = (&unreclaimed[..], GROUP);
        while let Some(group) = rest.split_off(..count.min(rest.len())).filter(|group| !group.is_empty()) {
            tracing::info!(sandboxes = group.len(), "memory is short; reclaiming");
            self.reclaimed.extend(group.iter().map(|view| (view.record.id.clone(), Instant::now())));
            join_all(group.iter().flat_map(|view| &view.guest).map(|guest| guest.reclaim(PATIENCE))).await;
            if self.balloons_make_room().await {
                return;
            }
            // Each round takes seconds, so a thousand guests must take few.
            count *= GROUP;
        }
        for group in largest_first(self.sandboxes).chunks(GROUP) {
            join_all(group.iter().map(|view| self.park(&view.record.id))).await;
            if !self.is_short() {
                return;
            }
        }
    }

    /// Waits for what was reclaimed to reach the host, unless the host has no time for that.
    async fn balloons_make_room(&self) -> bool {
        let deadline = Instant::now() + BALLOON_PATIENCE;
        while self.is_short() {
            let is_urgent = host::measure().is_some_and(|host| host.available < host.reserve() / 2);
            if is_urgent || Instant::now() > deadline {
                return false;
            }
            tokio::time::sleep(INTERVAL / 4).await;
        }
        true
    }

    async fn park(&self, id: &str) {
        let Ok(sandbox) = self.sandboxes.get(id) else { return };
        // It may be in a long step, such as a fork that is itself waiting for room.
        if let Ok(Err(error)) = tokio::time::timeout(PATIENCE, sandbox.park_if_idle()).await {
            tracing::debug!(sandbox = id, error = describe(&error), "not parked");
        }
    }

    fn is_short(&self) -> bool {
        if self.memory.limit.is_some() {
            self.memory.used.store(self.sandboxes.list().iter().map(View::memory_use).sum(), Relaxed);
        }
        self.memory.shortfall() > 0
    }
}
