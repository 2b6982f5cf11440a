//! Moving the living chunks out of packs that are partly dead, and pointing locators at the new packs.
//!
//! Frames are checked and copied, never compressed again. A pack about which anything is in doubt stays.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use parking_lot::Mutex;

use super::census::{self, Census};
use super::turn::Turn;
use super::{BATCH, CONCURRENT_REQUESTS, CollectError, Object, Report};
use crate::layer::locator;
use crate::layer::stored::AnyLocator;
use crate::pack::{self, Location, Pack};
use crate::store::{Versioned, keys};
use crate::write::publish_hooks;
use crate::{ChunkHash, Error, LayerId, PackId, Result, Store, describe};

/// The most chunks that one round moves: some 128 GB of data, for 300 MB of memory.
const MAX_MOVES: usize = 2_000_000;
/// A new pack is closed at the first edge between old packs after this.
const PACK_SIZE: usize = 4 << 20;
const PACKS_IN_FLIGHT: usize = 4;

type Frames = Vec<(ChunkHash, Location, Bytes)>;

/// Whether there were more sparse packs than one round could take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remainder {
    None,
    Some,
}

/// Rewrites those of `condemned` that are still sparse. Each that no locator needs any more becomes garbage.
pub async fn repack(
    store: &Store,
    turn: &Turn,
    census: &Mutex<Census>,
    condemned: &[PackId],
    report: &mut Report,
) -> Result<Remainder, CollectError> {
    let is_sparse = |id: &PackId| census.lock().packs.get(*id).is_some_and(|pack| pack.is_sparse());
    let mut living: BTreeMap<_, _> =
        condemned.iter().copied().filter(is_sparse).map(|id| (id, BTreeSet::new())).collect();
    if living.is_empty() {
        return Ok(Remainder::None);
    }
    let (layers, remainder) = survey(store, census, &mut living).await?;

    let mut living: Vec<_> = living.into_iter().collect();
    living.sort_by_cached_key(|(id, _)| census.lock().packs.get(*id).map(|pack| pack.written));
    let mut mover = Mover { store, report, open: Vec::new(), moves: HashMap::new(), placed: HashMap::new() };
    let mut emptied = HashSet::new();
    let mut packs =
        stream::iter(living).map(|(id, living)| living_frames(store, id, living)).buffered(PACKS_IN_FLIGHT);
    while let Some(found) = packs.try_next().await? {
        if let Some((id, frames)) = found {
            emptied.insert(id);
            mover.add(frames).await?;
        }
    }
    mover.close_pack().await?;

    for batch in layers.chunks(BATCH) {
        for pack in relocate(store, turn, batch, &mover.moves).await? {
            emptied.remove(&pack);
        }
    }
    turn.change(|state| state.moving.clear()).await?;
    report.packs_rewritten += emptied.len() as u64;
    let mut census = census.lock();
    emptied.iter().for_each(|&id| _ = census.set_live(Object::Pack(id), false));
    // Another round that could empty nothing would never end.
    Ok(if emptied.is_empty() { Remainder::None } else { remainder })
}

/// Fills in the living chunks of each pack, and returns the layers that have any of them.
async fn survey(
    store: &Store,
    census: &Mutex<Census>,
    living: &mut BTreeMap<PackId, BTreeSet<(u32, u32)>>,
) -> Result<(Vec<LayerId>, Remainder)> {
    let mut locators = store
        .list_ids(keys::LOCATORS)
        .try_filter(|(id, _)| future::ready(census.lock().is_live(Object::Layer(*id)) != Some(false)))
        .map_ok(|(id, _)| async move { Ok((id, AnyLocator::read(store, id).await?)) })
        .try_buffer_unordered(CONCURRENT_REQUESTS);
    let (mut layers, mut chunks, mut remainder) = (Vec::new(), 0, Remainder::None);
    while let Some((id, locator)) = locators.try_next().await? {
        let Some(AnyLocator::Chunked(locations)) = locator else { continue };
        let mut is_affected = false;
        for Location { pack, offset, length } in locations {
            if let Some(living) = living.get_mut(&pack) {
                is_affected = true;
                chunks += usize::from(living.insert((offset, length)));
            }
        }
        layers.extend(is_affected.then_some(id));
        while chunks > MAX_MOVES
            && let Some((_, postponed)) = living.pop_last()
        {
            (chunks, remainder) = (chunks - postponed.len(), Remainder::Some);
        }
    }
    Ok((layers, remainder))
}

/// `None` if the pack should stay.
async fn living_frames(
    store: &Store,
    id: PackId,
    living: BTreeSet<(u32, u32)>,
) -> Result<Option<(PackId, Frames)>> {
    let wanted = living.len();
    let extract = |bytes: Bytes| {
        let living = living.clone();
        let extract = move || {
            let (mut frames, mut dead_bytes) = (Frames::new(), 0);
            let mut decompressor = zstd::bulk::Decompressor::default();
            for (hash, location) in pack::index_of(id, &bytes)? {
                if living.contains(&(location.offset, location.length)) {
                    let frame = pack::checked_frame(&mut decompressor, &bytes, hash, location)?;
                    frames.push((hash, location, Bytes::copy_from_slice(frame)));
                } else {
                    dead_bytes += u64::from(location.length);
                }
            }
            // The census only estimated, so there is some slack.
            Ok(census::is_worth_rewriting(bytes.len() as u64, 2 * dead_bytes).then_some(frames))
        };
        async { Ok(tokio::task::spawn_blocking(extract).await?) }
    };
    match store.get_whole(&keys::pack(id), extract).await {
        Err(error @ (Error::Missing { .. } | Error::Format { .. })) => {
            tracing::warn!(error = describe(&error), "a pack is left as it is; run `aenv-image fsck --deep`");
            Ok(None)
        }
        found => Ok(found?.filter(|frames| frames.len() == wanted).map(|frames| (id, frames))),
    }
}

struct Mover<'a> {
    store: &'a Store,
    report: &'a mut Report,
    /// What the next pack will hold.
    open: Frames,
    moves: HashMap<Location, Location>,
    /// So that a chunk which several old packs had is kept once.
    placed: HashMap<ChunkHash, Location>,
}

impl Mover<'_> {
    async fn add(&mut self, frames: Frames) -> Result<()> {
        self.open.extend(frames);
        if self.open.iter().map(|(.., frame)| frame.len()).sum::<usize>() >= PACK_SIZE {
            self.close_pack().await?;
        }
        Ok(())
    }

    async fn close_pack(&mut self) -> Result<()> {
        let (id, mut seen) = (PackId::random(), HashSet::new());
        let new = self.open.iter().filter(|(hash, ..)| !self.placed.contains_key(hash) && seen.insert(*hash));
        let Pack { bytes, chunks, index } = Pack::of_frames(id, new.map(|(hash, _, frame)| (*hash, frame)));
        if !chunks.is_empty() {
            self.report.bytes_rewritten += bytes.len() as u64;
            self.store.put(&keys::pack(id), bytes).await?;
            publish_hooks(self.store, chunks.iter().map(|(hash, _)| *hash).collect(), index).await;
        }
        self.placed.extend(chunks);
        self.moves.extend(self.open.drain(..).map(|(hash, old, _)| (old, self.placed[&hash])));
        Ok(())
    }
}

/// Replaces the locators of some layers. Returns the old packs that are needed all the same.
async fn relocate(
    store: &Store,
    turn: &Turn,
    layers: &[LayerId],
    moves: &HashMap<Location, Location>,
) -> Result<HashSet<PackId>, CollectError> {
    // Only the versions are kept, so that memory does not depend on how large the layers are.
    let version =
        |id| async move { Ok::<_, Error>((id, store.get_versioned(&keys::locator(id), |_| Ok(())).await?)) };
    let versions: Vec<_> = stream::iter(layers.to_vec())
        .map(version)
        .buffer_unordered(CONCURRENT_REQUESTS)
        .try_collect()
        .await?;
    // After the versions were taken, so that whoever takes the turn away can outdate them.
    turn.change(|state| state.moving = layers.to_vec()).await?;

    let replace = |(id, found): (LayerId, Option<Versioned<()>>)| async move {
        let key = keys::locator(id);
        let Some(old) = store.get(&key, |bytes| locator::decode(id, &bytes)).await? else {
            return Ok(Vec::new());
        };
        let new: Vec<_> = old.iter().map(|location| *moves.get(location).unwrap_or(location)).collect();
        let is_replaced = match found.filter(|_| new != old) {
            Some(found) => store.swap(&key, Some(&found.version), locator::encode(id, &new)).await?,
            None => false,
        };
        let mut packs: Vec<_> = if is_replaced { new } else { old }.iter().map(|it| it.pack).collect();
        packs.dedup();
        Ok::<_, Error>(packs)
    };
    let needed = stream::iter(versions).map(replace).buffer_unordered(CONCURRENT_REQUESTS);
    Ok(needed.map_ok(|packs| stream::iter(packs).map(Ok::<_, Error>)).try_flatten().try_collect().await?)
}
