//! Volumes on a real folder store, cache and scratch folder.

mod chains;
mod changes;
mod model;
mod process;

use aenv_registry_cache::{Cache, Registry, Store};
use aenv_snapshotter::{Layers, Scratch, Volume};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const BLOCK: usize = 4096;

/// What one process holds.
struct Node {
    registry: Registry,
    scratch: Scratch,
}

impl Node {
    async fn open(folder: &std::path::Path) -> Self {
        let store = Store::open(&format!("file://{}/store", folder.display())).await.unwrap();
        let cache = Cache::open(&folder.join("cache"), 4 << 20).unwrap();
        Self {
            registry: Registry::new(store, Some(cache)),
            scratch: Scratch::new(&folder.join("deltas")).unwrap(),
        }
    }

    async fn zeros(&self, size: usize) -> Volume {
        self.volume_on(&Layers::new(size as u64, self.registry.open_stack(&[]).await.unwrap()))
    }

    fn volume_on(&self, layers: &Layers) -> Volume {
        Volume::new(layers, Some(self.scratch.create(layers.size()).unwrap()))
    }

    async fn seal(&self, volume: &Volume) -> Layers {
        volume.seal(self.scratch.create(volume.size()).unwrap()).await
    }
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

async fn contents(volume: &Volume) -> Vec<u8> {
    let mut bytes = vec![0xee; volume.size() as usize];
    volume.read(0, &mut bytes).await.unwrap();
    bytes
}
