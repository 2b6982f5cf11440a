//! Making good on claims: the requests, and what follows when one does not bring the right bytes.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tracing::{Instrument, debug_span};

use super::Wanted;
use super::claims::Claims;
use super::runs::{Copied, Plan, Run, Source};
use crate::format::FormatError;
use crate::peers::Route;
use crate::stock::windows;
use crate::store::keys;
use crate::{Error, Result, describe, pack};

/// How often a range is read before bytes that fail their check count as damage in the store.
const READ_ATTEMPTS: usize = 3;
/// How often in a row a chunk may turn out to have moved.
const MAX_MOVES: usize = 8;

/// Settles every claim. The caller has paid for the requests.
pub async fn bring(claims: Arc<Claims>, plan: Plan, route: Route) {
    let mut layers: Vec<_> = claims.all_open().into_iter().map(|wanted| wanted.layer).collect();
    layers.dedup_by_key(|layer| layer.id());
    // Another request may have ended between the look at the cache and the claim.
    if let Some(cache) = claims.fetcher.cache() {
        for Wanted { layer, number, chunk } in claims.all_open() {
            if let Some(data) = cache.get_chunk(chunk.hash, layer.cache_hint(number)) {
                claims.settle(chunk.hash, Ok(data.into()));
            }
        }
    }
    route.ask(&claims, &plan).await;
    claims.turn_to_store();
    let request = |run| settle_run(&claims, &plan, run, MAX_MOVES);
    join_all(plan.runs(claims.all_open()).into_iter().map(request)).await;
    claims.fetcher.cache().inspect(|cache| layers.iter().for_each(|layer| cache.note_use(layer)));
}

/// Boxed, since it calls itself for chunks that are to be had elsewhere.
fn settle_run<'a>(claims: &'a Arc<Claims>, plan: &'a Plan, run: Run, moves: usize) -> BoxFuture<'a, ()> {
    async move {
        let run = Arc::new(run);
        let elsewhere = match run.source {
            Source::Blob => match read_blob(claims, &run).await {
                Ok(()) => return,
                failed => failed,
            },
            Source::Copy => {
                let copy = plan.copy.as_ref().expect("the run was planned with it");
                let Err(error) = read_copy(claims, copy, &run).await else { return };
                tracing::debug!(error = describe(&error), "a startup copy is of no use; reading the packs");
                Ok(())
            }
            Source::Pack(pack) => match read_checked(claims, &keys::pack(pack), &run).await {
                Ok(()) => return,
                Err(Error::Missing { .. }) if moves > 0 => relocate(claims, &run).await,
                failed => failed,
            },
        };
        if let Err(error) = elsewhere {
            return claims.fail(run.wanted(), &error);
        }
        let open = run.wanted().filter(|wanted| claims.is_open(wanted)).cloned().collect();
        let plan = Plan { copy: None, ..*plan };
        join_all(plan.runs(open).into_iter().map(|run| settle_run(claims, &plan, run, moves - 1))).await;
    }
    .boxed()
}

/// The pack is gone, which is what a reader sees after its chunks were moved to another.
async fn relocate(claims: &Claims, run: &Run) -> Result<()> {
    let fetcher = &claims.fetcher;
    for Wanted { layer, number, .. } in run.wanted() {
        let stale = || Some(layer.location(*number).pack).filter(|pack| run.source == Source::Pack(*pack));
        let _turn = fetcher.reloading[usize::from(layer.id().0[0] >> 4)].lock().await;
        if stale().is_some() {
            layer.reload_locator(&fetcher.store, fetcher.cache()).await?;
        }
        if let Some(pack) = stale() {
            return Err(Error::Missing { key: keys::pack(pack) });
        }
    }
    Ok(())
}

async fn read_checked(claims: &Arc<Claims>, key: &str, run: &Arc<Run>) -> Result<()> {
    for _ in 1..READ_ATTEMPTS {
        match read_frames(claims, key, run).await {
            Err(Error::Format { source, .. }) => {
                tracing::debug!(key, %source, "the store returned damaged bytes; reading again");
            }
            outcome => return outcome,
        }
    }
    read_frames(claims, key, run).await
}

async fn read_copy(claims: &Arc<Claims>, copy: &Copied, run: &Arc<Run>) -> Result<()> {
    let Some(whole) = &copy.inline else { return read_frames(claims, &copy.key, run).await };
    deliver_frames(claims, &copy.key, run, whole.slice(whole.len().min(run.range().start as usize)..)).await
}

async fn read_frames(claims: &Arc<Claims>, key: &str, run: &Arc<Run>) -> Result<()> {
    let bytes = claims
        .fetcher
        .get_hedged(key, Some(run.range()))
        .instrument(debug_span!(target: "stage", "request"))
        .await?;
    deliver_frames(claims, key, run, bytes).await
}

async fn deliver_frames(claims: &Arc<Claims>, key: &str, run: &Arc<Run>, bytes: Bytes) -> Result<()> {
    let (claims, run) = (claims.clone(), run.clone());
    let expanded = tokio::task::spawn_blocking(move || expand(&claims, &run, &bytes))
        .instrument(debug_span!(target: "stage", "expand"))
        .await?;
    expanded.map_err(|source| Error::Format { key: key.into(), source })
}

/// Delivers each chunk that passes its check, so that a damaged one does not take its neighbours with it.
fn expand(claims: &Claims, run: &Run, bytes: &[u8]) -> Result<(), FormatError> {
    let (mut decompressor, start, mut outcome) =
        (zstd::bulk::Decompressor::default(), run.range().start, Ok(()));
    for (range, wanted) in run.chunks.iter().filter(|(_, wanted)| claims.is_open(wanted)) {
        let frame = bytes.get((range.start - start) as usize..(range.end - start) as usize);
        let decoded = frame.ok_or_else(|| FormatError::damaged("too short")).and_then(|frame| {
            pack::decode_chunk(&mut decompressor, frame, wanted.chunk.hash, wanted.chunk.size as usize)
        });
        match decoded {
            Ok(data) => claims.deliver(wanted, data, run.source == Source::Copy),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

async fn read_blob(claims: &Arc<Claims>, run: &Run) -> Result<()> {
    let (owed, wanted): (_, Vec<_>) = (claims.clone(), run.wanted().cloned().collect());
    let deliver: windows::Deliver = Arc::new(move |window, data| {
        if owed.is_open(window) {
            owed.deliver(window, data, false);
        }
    });
    windows::read(&claims.fetcher, &wanted, &deliver).await
}
