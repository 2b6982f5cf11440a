//! The scheduler's own placement code, on simulated nodes with bounded caches, in simulated time.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use aenv_cluster::proto::{Layer, Load, NodeReport, PlaceRequest};
use aenv_cluster::{Entries, Roster};
use aenv_scheduler::{Fleet, Needs};
use lru::LruCache;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::workload::{Workload, layers, registration};

const CORES: u32 = 64;
const MOST_SANDBOXES: u32 = 500;
/// Of a node that is full.
const CPU_USED: f32 = 0.8;
const LIFETIME: Duration = Duration::from_secs(300);
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 100)]
    nodes: u64,
    #[arg(long, default_value_t = 100_000)]
    images: u64,
    /// The exponent of Zipf's law
    #[arg(long, default_value_t = 1.0)]
    skew: f64,
    /// Of each node
    #[arg(long, default_value_t = 10)]
    cache_gib: u64,
    /// The share of all room that is in use
    #[arg(long, default_value_t = 0.8)]
    fullness: f64,
    #[arg(long, default_value_t = 400_000)]
    starts: u32,
}

struct Node {
    cache: LruCache<u64, u32>,
    cached_kib: u64,
    ends: VecDeque<Instant>,
    /// Since its last report: the layers that have come, with their KiB, or gone.
    changes: HashMap<u64, Option<u32>>,
}

pub fn run(options: &Options) -> Value {
    let [(placed, most), (random, _)] = [true, false].map(|is_placed| simulate(options, is_placed));
    json!({ "placed_bytes": placed, "random_bytes": random, "most_sandboxes": most, "limit": MOST_SANDBOXES })
}

/// Returns the bytes that were fetched, and the most sandboxes that any node had.
fn simulate(options: &Options, is_placed: bool) -> (u64, usize) {
    let (workload, mut draws) = (Workload::new(options.images, options.skew), SmallRng::seed_from_u64(1));
    let (mut fleet, mut chance) = (Fleet::new(Duration::from_secs(10), 2), SmallRng::seed_from_u64(3));
    let entries = (0..options.nodes).map(registration).flat_map(|it| {
        [(format!("alive/{}", it.id), Vec::new()), (format!("nodes/{}", it.id), json!(it).to_string().into())]
    });
    fleet.set_roster(&Roster::new(entries.collect::<Entries>()));
    let new = |_| Node {
        cache: LruCache::unbounded(),
        cached_kib: 0,
        ends: VecDeque::new(),
        changes: HashMap::new(),
    };
    let mut nodes: Vec<_> = (0..options.nodes).map(new).collect();

    let gap = LIFETIME.div_f64(options.fullness * f64::from(MOST_SANDBOXES) * options.nodes as f64);
    let (began, mut reports, mut fetched_kib, mut most) = (Instant::now(), 0, 0, 0);
    for now in (0..options.starts).map(|start| began + gap * start) {
        if now >= began + REPORT_INTERVAL * reports {
            for (number, node) in (0..).zip(&mut nodes) {
                fleet.report(NodeReport { node: number, sequence: reports.into(), ..node.report(now) }, now);
            }
            reports += 1;
        }
        let layers = layers(workload.draw(&mut draws));
        let needs = Needs { disk_layers: layers.map(|(id, _)| id).into(), ..Needs::default() };
        let chosen = match is_placed {
            true => fleet.place(&PlaceRequest::default(), &needs, now)[0].node,
            false => chance.random_range(..options.nodes),
        };
        let node = &mut nodes[chosen as usize];
        fetched_kib += layers.map(|layer| node.read(layer, options.cache_gib << 20)).iter().sum::<u64>();
        node.ends.push_back(now + LIFETIME);
        most = most.max(node.ends.len());
    }
    (fetched_kib << 10, most)
}

impl Node {
    /// Returns the KiB that had to be fetched.
    fn read(&mut self, (layer, kib): (u64, u32), bound_kib: u64) -> u64 {
        if self.cache.put(layer, kib).is_some() {
            return 0;
        }
        self.changes.insert(layer, Some(kib));
        self.cached_kib += u64::from(kib);
        while self.cached_kib > bound_kib
            && let Some((oldest, kib)) = self.cache.pop_lru()
        {
            self.changes.insert(oldest, None);
            self.cached_kib -= u64::from(kib);
        }
        kib.into()
    }

    fn report(&mut self, now: Instant) -> NodeReport {
        while self.ends.pop_front_if(|end| *end <= now).is_some() {}
        let (changes, count) = (std::mem::take(&mut self.changes), self.ends.len() as u32);
        let (room, memory_used) =
            (MOST_SANDBOXES.saturating_sub(count), count as f32 / MOST_SANDBOXES as f32);
        NodeReport {
            load: Some(Load {
                room,
                cores: CORES,
                cpu_used: CPU_USED * memory_used,
                memory_used,
                ..Load::default()
            }),
            layers: changes.iter().filter_map(|(&id, kib)| Some(Layer { id, cached_kib: (*kib)? })).collect(),
            gone_layers: changes.iter().filter(|(_, kib)| kib.is_none()).map(|(id, _)| *id).collect(),
            ..NodeReport::default()
        }
    }
}
