//! Fetching windows: from the store if the layer is verified, and else from its origin.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::origin::Connection;
use super::{Stock, WINDOW_SIZE};
use crate::fetch::{Fetcher, Wanted};
use crate::format::FormatError;
use crate::store::keys;
use crate::{Error, Result};

/// Sorts windows into those that follow each other in one blob, each list to be one request.
pub fn into_runs(mut wanted: Vec<Wanted>, max_size: usize) -> Vec<Vec<Wanted>> {
    // By the open layer and not its ID: of two that are open under one ID, only one may be verified.
    wanted.sort_unstable_by_key(|it| (Arc::as_ptr(&it.layer), it.number));
    let runs = wanted.chunk_by(|a, b| Arc::ptr_eq(&a.layer, &b.layer) && a.number + 1 == b.number);
    runs.flat_map(|run| run.chunks(max_size.div_ceil(WINDOW_SIZE as usize).max(1)))
        .map(<[_]>::to_vec)
        .collect()
}

pub fn stored_range(window: &Wanted) -> Range<u64> {
    stock(std::slice::from_ref(window)).stored_range(window.number)
}

/// Returns the windows in the run's order.
pub async fn read(fetcher: &Arc<Fetcher>, run: &[Wanted]) -> Result<Vec<Bytes>> {
    let stock = stock(run);
    let range = stock.stored_range(run[0].number).start..stock.stored_range(run[run.len() - 1].number).end;
    // The keys were chosen before this test, so bytes from the origin never get a verified one.
    if !stock.is_verified() {
        match read_unverified(fetcher, run, range.clone()).await {
            Err(_) if stock.refresh(fetcher).await.is_ok() && stock.is_verified() => {}
            outcome => return outcome,
        }
    }
    fetcher.store.get_checked(&keys::blob(stock.id), Some(range), |bytes| expand(run, bytes)).await
}

async fn read_unverified(fetcher: &Arc<Fetcher>, run: &[Wanted], range: Range<u64>) -> Result<Vec<Bytes>> {
    let stock = stock(run);
    let known = stock.origin.lock().clone();
    let mut failure = None;
    if let Some(connection) = known {
        match read_origin(fetcher, &connection, run, range.clone()).await {
            Err(error) => failure = Some((connection.origin, error)),
            done => return done,
        }
    }
    // A later import may have named another repository, or other settings.
    let latest = fetcher.origins.load(&fetcher.store, stock.id).await?;
    if let Some((_, error)) = failure.filter(|(origin, _)| *origin == latest.origin) {
        return Err(error);
    }
    *stock.origin.lock() = Some(latest.clone());
    read_origin(fetcher, &latest, run, range).await
}

async fn read_origin(
    fetcher: &Arc<Fetcher>,
    Connection { origin, repository }: &Connection,
    run: &[Wanted],
    range: Range<u64>,
) -> Result<Vec<Bytes>> {
    let digest = &stock(run).digest;
    let permit = fetcher.origin_permits.acquire().await;
    let bytes = repository.blob_range(digest, range).await.map_err(|error| origin.failed(digest, &error))?;
    drop(permit);
    expand(run, bytes).await?.map_err(|error| origin.failed(digest, &error))
}

/// Checks and decompresses the windows of a run.
async fn expand(run: &[Wanted], bytes: Bytes) -> Result<Result<Vec<Bytes>, FormatError>, Error> {
    let run = run.to_vec();
    let expand = move || {
        let (stock, mut rest, mut chunks) = (stock(&run), &bytes[..], Vec::new());
        for Wanted { number, chunk, .. } in &run {
            let Range { start, end } = stock.stored_range(*number);
            let stored =
                rest.split_off(..(end - start) as usize).ok_or_else(|| FormatError::damaged("too short"))?;
            if stock.checksums.get().is_some_and(|checksums| checksums[*number as usize] != xxh3_64(stored)) {
                return Err(FormatError::damaged(format!("bytes {start} to {end} have another checksum")));
            }
            let mut data =
                stock.packing.unpack(stock.expanded_range(*number), stored).map_err(FormatError::damaged)?;
            data.resize(chunk.size as usize, 0);
            chunks.push(data.into());
        }
        Ok(chunks)
    };
    Ok(tokio::task::spawn_blocking(expand).await?)
}

fn stock(run: &[Wanted]) -> &Stock {
    run[0].layer.stock().expect("windows are parts of stock layers")
}
