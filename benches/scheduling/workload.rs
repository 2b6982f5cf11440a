//! Images that share layers as task images do, and that are asked for by Zipf's law.

use aenv_cluster::{Registration, node_id};
use aenv_registry_cache::LayerId;
use rand::RngExt;
use rand::rngs::SmallRng;

/// An operating system, a project's environment on that, and a task on that: how many images share one, and the KiB
/// that a start reads of it.
const LEVELS: [(u64, u32); 3] = [(2000, 20_000), (20, 60_000), (1, 5_000)];

pub struct Workload {
    /// The summed weights of the images, by popularity.
    sums: Vec<f64>,
}

impl Workload {
    pub fn new(images: u64, skew: f64) -> Self {
        let sums = (1..=images).scan(0.0, |sum, rank| {
            *sum += (rank as f64).powf(-skew);
            Some(*sum)
        });
        Self { sums: sums.collect() }
    }

    /// Popular images are scattered over the environments.
    pub fn draw(&self, random: &mut SmallRng) -> u64 {
        let point = random.random::<f64>() * self.sums[self.sums.len() - 1];
        self.sums.partition_point(|sum| *sum < point) as u64 * 1_000_003 % self.sums.len() as u64
    }
}

/// Lowest first, each with its KiB.
pub fn layers(image: u64) -> [(u64, u32); 3] {
    std::array::from_fn(|level| (((level as u64 + 1) << 56) | (image / LEVELS[level].0), LEVELS[level].1))
}

pub fn layer_id(number: u64) -> LayerId {
    LayerId(std::array::from_fn(|at| number.to_be_bytes()[at % 8]))
}

/// Nothing listens at its address, since only a gateway would call it.
pub fn registration(node: u64) -> Registration {
    let (name, address, version) = (format!("simulated-{node}"), "127.0.0.1:1".into(), "0".into());
    Registration { id: node_id(node), name, address, peer_address: None, vmm: "simulated".into(), version }
}
