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

/// Takes each window that has passed its check, perhaps more than once. It may block.
pub type Deliver = Arc<dyn Fn(&Wanted, Bytes) + Send + Sync>;

pub async fn read(fetcher: &Arc<Fetcher>, run: &[Wanted], deliver: &Deliver) -> Result<()> {
    let stock = stock(run);
    let range = stock.stored_range(run[0].number).start..stock.stored_range(run[run.len() - 1].number).end;
    // The keys were chosen before this test, so bytes from the origin never get a verified one.
    if !stock.is_verified() {
        match read_unverified(fetcher, run, range.clone(), deliver).await {
            Err(_) if stock.refresh(fetcher).await.is_ok() && stock.is_verified() => {}
            outcome => return outcome,
        }
    }
    fetcher.store.get_checked(&keys::blob(stock.id), Some(range), |bytes| expand(run, bytes, deliver)).await
}

async fn read_unverified(
    fetcher: &Arc<Fetcher>,
    run: &[Wanted],
    range: Range<u64>,
    deliver: &Deliver,
) -> Result<()> {
    let stock = stock(run);
    let known = stock.origin.lock().clone();
    let mut failure = None;
    if let Some(connection) = known {
        match read_origin(fetcher, &connection, run, range.clone(), deliver).await {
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
    read_origin(fetcher, &latest, run, range, deliver).await
}

async fn read_origin(
    fetcher: &Arc<Fetcher>,
    Connection { origin, repository }: &Connection,
    run: &[Wanted],
    range: Range<u64>,
    deliver: &Deliver,
) -> Result<()> {
    let digest = &stock(run).digest;
    let permit = fetcher.origin_permits.acquire().await;
    let bytes = repository.blob_range(digest, range).await.map_err(|error| origin.failed(digest, &error))?;
    drop(permit);
    expand(run, bytes, deliver).await?.map_err(|error| origin.failed(digest, &error))
}

/// Delivers each window that passes its check, so that a damaged one does not take its neighbours with it.
async fn expand(run: &[Wanted], bytes: Bytes, deliver: &Deliver) -> Result<Result<(), FormatError>, Error> {
    let (run, deliver) = (run.to_vec(), deliver.clone());
    let expand = move || {
        let start = stored_range(&run[0]).start;
        if stored_range(&run[run.len() - 1]).end - start > bytes.len() as u64 {
            return Err(FormatError::damaged("too short"));
        }
        let mut outcome = Ok(());
        for window in &run {
            let range = stored_range(window);
            match unpack(window, &bytes[(range.start - start) as usize..(range.end - start) as usize]) {
                Ok(data) => deliver(window, data),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    };
    Ok(tokio::task::spawn_blocking(expand).await?)
}

fn unpack(window: &Wanted, stored: &[u8]) -> Result<Bytes, FormatError> {
    let (stock, number) = (stock(std::slice::from_ref(window)), window.number);
    if stock.checksums.get().is_some_and(|checksums| checksums[number as usize] != xxh3_64(stored)) {
        let Range { start, end } = stock.stored_range(number);
        return Err(FormatError::damaged(format!("bytes {start} to {end} have another checksum")));
    }
    let mut data =
        stock.packing.unpack(stock.expanded_range(number), stored).map_err(FormatError::damaged)?;
    data.resize(window.chunk.size as usize, 0);
    Ok(data.into())
}

fn stock(run: &[Wanted]) -> &Stock {
    run[0].layer.stock().expect("windows are parts of stock layers")
}
