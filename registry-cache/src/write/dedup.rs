//! Finding chunks that the store has already. Best effort: a miss costs space, and reading never comes here.
//!
//! There is no global index. A sample of each pack's hashes is published as *hooks*, small objects that
//! lead to the pack's index. A writer looks up the same sample of its own chunks, and one hit teaches it the
//! whole pack (sparse indexing; Lillibridge et al., FAST 2009).
//!
//! ```text
//! "AENVHOOK" record:  pack ID (16), offset of its index (4), length of its index (4)
//! ```

use std::collections::HashSet;

use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use crate::format::{Cursor, Format, FormatError};
use crate::gc::{Generation, Sighting};
use crate::pack::{self, Location};
use crate::store::keys;
use crate::{ChunkHash, PackId, Result, Store};

const HOOK: Format = Format { name: "hook", magic: *b"AENVHOOK", version: 1 };
/// A full pack has some 250 chunks or more, so about eight hooks.
const SAMPLE_ONE_IN: u8 = 32;
/// About 25 MB when full, which describes 16 GB of data.
const MAX_KNOWN_CHUNKS: usize = 250_000;
const CONCURRENT_REQUESTS: usize = 16;

/// The chunks that this process has lately written or read about in a pack's index.
pub struct KnownChunks(Mutex<LruCache<ChunkHash, Sighting>>);

impl Default for KnownChunks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_KNOWN_CHUNKS.try_into().expect("not zero"))))
    }
}

impl KnownChunks {
    pub fn get(&self, hash: &ChunkHash) -> Option<Sighting> {
        self.0.lock().get(hash).copied()
    }

    pub fn learn(&self, chunks: &[(ChunkHash, Location)], generation: Generation) {
        let mut known = self.0.lock();
        for &(hash, location) in chunks {
            known.put(hash, Sighting { location, generation });
        }
    }

    /// Learns the packs to which the hooks among these hashes lead.
    pub async fn learn_from_store(&self, store: &Store, generation: Generation, hashes: Vec<ChunkHash>) {
        let indexes: HashSet<Location> = stream::iter(sample(hashes))
            .map(|hash| async move { read_hook(store, &keys::hook(hash)).await.ok()? })
            .buffer_unordered(CONCURRENT_REQUESTS)
            .filter_map(std::future::ready)
            .collect()
            .await;
        let learn = |index: Location| async move {
            let decode = |bytes: bytes::Bytes| async move { Ok(pack::decode_index(index.pack, &bytes)) };
            // Reading the index from the pack itself also shows that the pack is still there.
            if let Ok(chunks) = store.get_checked(&keys::pack(index.pack), Some(index.range()), decode).await
            {
                self.learn(&chunks, generation);
            }
        };
        stream::iter(indexes).for_each_concurrent(CONCURRENT_REQUESTS, learn).await;
    }
}

/// Where the index is that a hook leads to.
pub async fn read_hook(store: &Store, key: &str) -> Result<Option<Location>> {
    store.get(key, |bytes| decode_hook(&bytes)).await
}

/// Offers a stored pack, whose index lies at `index`, to other writers.
pub async fn publish_hooks(store: &Store, hashes: Vec<ChunkHash>, index: Location) {
    let publish = |hash| async move {
        if let Err(error) = store.put(&keys::hook(hash), encode_hook(index)).await {
            tracing::warn!(%error, "a hook was not stored; some duplicates may go unnoticed");
        }
    };
    stream::iter(sample(hashes)).for_each_concurrent(CONCURRENT_REQUESTS, publish).await;
}

/// The hashes that serve as hooks. The least is always one, so that a small pack can be found too.
fn sample(mut hashes: Vec<ChunkHash>) -> Vec<ChunkHash> {
    let least = hashes.iter().min_by_key(|hash| &hash.0[16..]).copied();
    hashes.retain(|hash| hash.0[31].is_multiple_of(SAMPLE_ONE_IN) || Some(*hash) == least);
    hashes
}

fn encode_hook(index: Location) -> Vec<u8> {
    HOOK.seal(&[&index.pack.0[..], &index.offset.to_le_bytes(), &index.length.to_le_bytes()].concat())
}

fn decode_hook(bytes: &[u8]) -> Result<Location, FormatError> {
    let mut cursor = Cursor(HOOK.open(bytes)?);
    Ok(Location { pack: PackId(cursor.array()?), offset: cursor.u32()?, length: cursor.u32()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let index = Location { pack: PackId([1; 16]), offset: 2, length: 3 };
        assert_eq!(
            hex::encode(encode_hook(index)),
            concat!(
                "41454e56484f4f4b01000000",
                "010101010101010101010101010101010200000003000000",
                "87c87158284e8d1a81e52b66ece6ec47",
            )
        );
        assert_eq!(decode_hook(&encode_hook(index)), Ok(index));
    }
}
