//! The whole layer stack against plain byte arrays, under seeded random operations.
//!
//! `AENV_MODEL_SEEDS=1000` makes the run longer. A failure names its seed and step.

use std::collections::BTreeSet;

use aenv_snapshotter::Content;
use rand::RngExt;

use super::*;

const SIZE: usize = 600 * BLOCK;
const STEPS: usize = 300;
const MAX_VOLUMES: usize = 4;

struct World {
    node: Node,
    volumes: Vec<(Volume, Vec<u8>)>,
    captures: Vec<(Layers, Vec<u8>)>,
}

#[tokio::test(flavor = "multi_thread")]
async fn volumes_and_captures_read_like_byte_arrays() {
    let seeds = std::env::var("AENV_MODEL_SEEDS").map_or(8, |count| count.parse().unwrap());
    let mut reached = BTreeSet::new();
    for seed in 0..seeds {
        let folder = tempfile::tempdir().unwrap();
        let node = Node::open(folder.path()).await;
        let mut world =
            World { volumes: vec![(node.zeros(SIZE).await, vec![0; SIZE])], captures: Vec::new(), node };
        let mut random = StdRng::seed_from_u64(seed);
        for step in 0..STEPS {
            if random.random_ratio(1, 50) {
                world = world.restart(folder.path()).await;
            }
            reached.insert(world.step(&mut random, &format!("seed {seed}, step {step}")).await);
        }
        for (volume, model) in &world.volumes {
            assert!(contents(volume).await == *model, "seed {seed}");
        }
        for (layers, model) in &world.captures {
            assert!(contents(&Volume::new(layers, None)).await == *model, "seed {seed}");
        }
        world.volumes.clear();
        world.captures.clear();
        world.node.scratch.collect().unwrap();
        assert_eq!(std::fs::read_dir(folder.path().join("deltas")).unwrap().count(), 0, "seed {seed}");
    }
    let all = ["compare", "discard", "fast read", "fork", "rebase", "seal", "slow read", "store", "write"];
    assert_eq!(reached, all.into(), "the run never reached some path");
}

impl World {
    async fn step(&mut self, random: &mut StdRng, at: &str) -> &'static str {
        let (offset, length) = some_range(random);
        let chosen = random.random_range(0..self.volumes.len());
        let (volume, model) = &mut self.volumes[chosen];
        let capture = random.random_range(0..self.captures.len().max(1));
        match random.random_range(0..100) {
            0..30 => {
                // Zeros, unchanged bytes and few seeds, so that every way of not storing a block is taken.
                let data = match random.random_range(0..6) {
                    0 => vec![0; length],
                    1 => model[offset..][..length].to_vec(),
                    _ => noise(random.random_range(0..40), length),
                };
                match volume.begin_write(offset as u64, length as u64) {
                    Some(top) => top.write(offset as u64, &data).unwrap(),
                    None => volume.write(offset as u64, &data).await.unwrap(),
                }
                model[offset..][..length].copy_from_slice(&data);
                "write"
            }
            30..38 => {
                volume.zero(offset as u64, length as u64).await.unwrap();
                model[offset..][..length].fill(0);
                "discard"
            }
            38..46 => {
                self.captures.push((self.node.seal(volume).await, model.clone()));
                if self.captures.len() > MAX_VOLUMES {
                    self.captures.remove(capture);
                }
                "seal"
            }
            46..52 if !self.captures.is_empty() => {
                let (layers, model) = &self.captures[capture];
                let content =
                    if random.random() { Content::Disk } else { Content::Memory(Default::default()) };
                let (stack, _) = layers.store(&self.node.registry, &content).await.unwrap();
                assert!(
                    contents(&Volume::new(&Layers::new(SIZE as u64, stack), None)).await == *model,
                    "{at}"
                );
                "store"
            }
            52..55 if !self.captures.is_empty() => {
                let (layers, model) = &self.captures[capture];
                self.volumes.push((self.node.volume_on(layers), model.clone()));
                if self.volumes.len() > MAX_VOLUMES {
                    self.volumes.remove(chosen);
                }
                "fork"
            }
            55..62 if volume.layers().deltas().iter().any(|delta| delta.is_stored()) => {
                volume.rebase();
                self.node.scratch.collect().unwrap();
                "rebase"
            }
            62..66 if self.captures.len() > 1 => {
                let [(one, before), (other, after)] = [capture, 0].map(|at| &self.captures[at]);
                let mut mended = before.clone();
                for range in one.differences(other) {
                    let range = range.start as usize..range.end as usize;
                    mended[range.clone()].copy_from_slice(&after[range]);
                }
                assert!(mended == *after, "{at}");
                "compare"
            }
            _ => {
                let mut buffer = vec![0xee; length];
                let fast = volume.try_read(offset as u64, &mut buffer, &mut Vec::new());
                if !fast {
                    volume.read(offset as u64, &mut buffer).await.unwrap();
                }
                assert!(buffer == model[offset..][..length], "{at}");
                if fast { "fast read" } else { "slow read" }
            }
        }
    }

    /// Keeps only what a killed process would have written down.
    async fn restart(self, folder: &std::path::Path) -> Self {
        let node = Node::open(folder).await;
        let (mut volumes, mut captures) = (Vec::new(), Vec::new());
        for (volume, model) in self.volumes {
            let mut record = volume.layers().record();
            let top = node.scratch.open(record.deltas.pop().unwrap()).unwrap();
            let below = Layers::open(&node.registry, &node.scratch, &record).await.unwrap();
            volumes.push((Volume::new(&below, Some(top)), model));
        }
        for (layers, model) in self.captures {
            captures
                .push((Layers::open(&node.registry, &node.scratch, &layers.record()).await.unwrap(), model));
        }
        node.scratch.remove_unopened().unwrap();
        Self { node, volumes, captures }
    }
}

/// Whole blocks, whole sectors or any bytes; short or long.
fn some_range(random: &mut StdRng) -> (usize, usize) {
    let unit = [BLOCK, BLOCK, 512, 1][random.random_range(0..4)];
    let longest = [2 * BLOCK, 20 * BLOCK, SIZE][random.random_range(0..3)];
    let offset = random.random_range(0..SIZE / unit) * unit;
    (offset, random.random_range(1..=longest.min(SIZE - offset) / unit) * unit)
}
