//! Reading the catalogue through blockd, as a VMM does.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aenv_blockd_client::Client;
use aenv_registry_cache::{Registry, Store};
use aenv_settings::Settings;
use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use crate::images::{self, BLOCK, Base};

const READERS: usize = 32;
/// For the requests that a lookup leaves running, which count too.
const SETTLING: Duration = Duration::from_millis(100);

struct Node {
    registry: Registry,
    blockd: Client,
    base: Base,
}

impl Node {
    async fn open(settings: &Settings) -> Result<Self> {
        let registry = Registry::new(Store::open(&settings.store).await?, None);
        Ok(Self { base: Base::open(&registry).await?, registry, blockd: Client::without_starting(settings) })
    }

    async fn attach(&self, number: u64) -> Result<PathBuf> {
        let snapshot = self.registry.catalogue().resolve(&images::name(number)).await?;
        Ok(self.blockd.attach_image(snapshot.id, false).await?)
    }

    async fn requests(&self) -> Result<u64> {
        Ok(self.blockd.status().await?.store.requests + self.registry.store().stats().requests)
    }

    /// Returns how many bytes it compared. It blocks.
    fn compare(&self, disk: &Path, number: u64) -> Result<u64> {
        let (disk, (task_at, blocks)) = (File::open(disk)?, self.base.task);
        let mut compared = 0;
        for (offset, base) in &self.base.data {
            let (mut found, mut expected) = (vec![0; base.len()], base.clone());
            if let Some(at) = task_at.checked_sub(*offset).filter(|&at| at < base.len() as u64) {
                expected[at as usize..][..blocks as usize * BLOCK]
                    .copy_from_slice(&images::text(number, 0..blocks));
            }
            disk.read_exact_at(&mut found, *offset)?;
            ensure!(found == expected, "image {number} has wrong bytes after {offset}");
            compared += found.len() as u64;
        }
        Ok(compared)
    }
}

pub async fn lookup(settings: &Settings, numbers: &[u64]) -> Result<Value> {
    let (node, mut samples) = (Node::open(settings).await?, Vec::new());
    for &number in numbers {
        let (before, started, mut block) = (node.requests().await?, Instant::now(), [0; BLOCK]);
        let disk = node.attach(number).await?;
        tokio::task::block_in_place(|| File::open(&disk)?.read_exact_at(&mut block, node.base.task.0))?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(block[..] == images::text(number, 0..1), "image {number} has a wrong first block");
        node.blockd.detach_image(&disk).await?;
        tokio::time::sleep(SETTLING).await;
        samples.push(json!({ "seconds": seconds, "requests": node.requests().await? - before }));
    }
    Ok(samples.into())
}

pub async fn read(settings: &Settings, count: usize, among: usize) -> Result<Value> {
    let (node, peak) = (Arc::new(Node::open(settings).await?), Arc::new(AtomicU64::new(0)));
    let (cache, watched) = (settings.home.blockd().join("cache"), Arc::downgrade(&peak));
    std::thread::spawn(move || {
        while let Some(peak) = watched.upgrade() {
            peak.fetch_max(disk_use(&cache), Relaxed);
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    let read = async |number: usize| {
        let (disk, number) = (node.attach(number as u64).await?, number as u64);
        let (reader, path) = (node.clone(), disk.clone());
        let compared = tokio::task::spawn_blocking(move || reader.compare(&path, number)).await??;
        node.blockd.detach_image(&disk).await?;
        anyhow::Ok(compared)
    };
    let numbers = rand::seq::index::sample(&mut StdRng::seed_from_u64(0), among, count);
    let reads = stream::iter(numbers).map(read).buffer_unordered(READERS);
    let compared = reads.try_fold(0, async |sum, bytes| Ok(sum + bytes)).await?;
    Ok(json!({ "bytes_compared": compared, "peak_cache_bytes": peak.load(Relaxed) }))
}

/// Names are taken first, so that a file is never counted together with the one that took its space.
fn disk_use(folder: &Path) -> u64 {
    let paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let size = |path: &PathBuf| if path.is_dir() { disk_use(path) } else { blocks(path) };
    blocks(folder) + paths.iter().map(size).sum::<u64>()
}

fn blocks(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.blocks() * 512)
}
