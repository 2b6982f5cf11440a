//! The crate through its public interface, on a real folder store.

mod cache;
mod cache_control;
mod catalogue;
mod faults;
mod layers;
mod peers;
mod prefetch;
mod tap;

use std::path::PathBuf;

use aenv_registry_cache::{Cache, LayerId, Registry, Store, WriteStats};
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const DISK_SIZE: u64 = 1 << 30;

/// Incompressible bytes that depend only on the seed.
fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A process that knows nothing but what is on disk.
    async fn node(&self, cache_bound: Option<usize>) -> Registry {
        let store = Store::open(&format!("file://{}", self.path("store").display())).await.unwrap();
        Registry::new(store, cache_bound.map(|bound| Cache::open(&self.path("cache"), bound as u64).unwrap()))
    }

    fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path());
        let within =
            |path: PathBuf| if path.is_dir() { self.files(path.to_str().unwrap()) } else { vec![path] };
        entries.flat_map(within).collect()
    }

    /// Writes a layer from a node of its own.
    async fn write(&self, offset: usize, data: &[u8]) -> (LayerId, WriteStats) {
        let mut writer = self.node(None).await.layer_writer(DISK_SIZE, None);
        tokio::task::block_in_place(|| {
            writer.write(offset as u64, data).unwrap();
            writer.finish().map(|(layer, stats)| (layer.id(), stats)).unwrap()
        })
    }
}

async fn read(registry: &Registry, layers: &[LayerId], offset: usize, length: usize) -> Vec<u8> {
    let mut buffer = vec![0xee; length];
    registry.open_stack(layers).await.unwrap().read(offset as u64, &mut buffer).await.unwrap();
    buffer
}
