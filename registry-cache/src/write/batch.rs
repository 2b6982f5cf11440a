//! One batch of chunks on its way to the store.

use bytes::Bytes;

use super::{WriteStats, dedup};
use crate::gc::PackHolds;
use crate::pack::{Location, Pack};
use crate::store::keys;
use crate::{ChunkHash, Registry, Result};

/// A smaller pack takes no bandwidth that a guest would miss, and waiting would only hold its snapshot up.
const WORTH_YIELDING: usize = 4 << 20;

pub struct Batch {
    pub chunks: Vec<(ChunkHash, Bytes)>,
    pub search_store: bool,
    pub packs: PackHolds,
    /// For the pack.
    pub buffer: Vec<u8>,
}

#[derive(Default)]
pub struct StoredBatch {
    pub locations: Vec<(ChunkHash, Location)>,
    pub stats: WriteStats,
    /// For the next batch, whose pages the kernel then need not clear.
    pub buffer: Vec<u8>,
}

impl Batch {
    /// Finds which chunks the store has, and uploads the others as one pack.
    pub async fn store(self, registry: Registry) -> Result<StoredBatch> {
        let Self { mut chunks, search_store, packs, buffer } = self;
        // What is learnt from here on is good only in this generation.
        registry.join().await?;
        let generation = registry.shared.holds.generation();
        let (store, known) = (registry.store(), &registry.shared.known_chunks);
        if let Some(cache) = registry.shared.cache.clone() {
            // What a node has just written is what it reads next, when the sandbox resumes.
            let chunks = chunks.clone();
            tokio::task::spawn_blocking(move || {
                chunks.iter().for_each(|(hash, data)| cache.put_written(*hash, data))
            })
            .await?;
        }

        let mut stored = StoredBatch::default();
        let mut take_known = |chunks: &mut Vec<(ChunkHash, Bytes)>| {
            chunks.retain(|(hash, data)| {
                let Some(location) = known.get(hash).and_then(|seen| packs.admit(seen)) else { return true };
                stored.locations.push((*hash, location));
                stored.stats.bytes_deduplicated += data.len() as u64;
                false
            });
        };
        take_known(&mut chunks);
        if search_store {
            known.learn_from_store(store, generation, chunks.iter().map(|(hash, _)| *hash).collect()).await;
            take_known(&mut chunks);
        }
        if chunks.is_empty() {
            return Ok(stored);
        }

        if chunks.iter().map(|(_, data)| data.len()).sum::<usize>() >= WORTH_YIELDING {
            registry.shared.fetcher.yield_to_guests().await;
        }
        let id = packs.new_pack();
        let Pack { bytes, chunks, index } =
            tokio::task::spawn_blocking(move || Pack::build(id, &chunks, buffer)).await?;
        stored.stats.bytes_stored = bytes.len() as u64;
        stored.stats.new_chunks = chunks.len() as u64;
        let bytes = Bytes::from(bytes);
        store.put(&keys::pack(id), bytes.clone()).await?;
        stored.buffer = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
        known.learn(&chunks, generation);
        if search_store {
            dedup::publish_hooks(store, chunks.iter().map(|(hash, _)| *hash).collect(), index).await;
        }
        stored.locations.extend(chunks);
        Ok(stored)
    }
}
