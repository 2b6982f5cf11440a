//! Answering peers.
//!
//! All that is sent comes from the cache, a batch at a time; what had to be fetched first is read back from there.
//! So a slow asker holds one batch at most. None of it counts as a use.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use super::standing::Line;
use super::wire::{self, Rejection, Request};
use super::{Connection, Link};
use crate::fetch::{Fetcher, Plan, Wanted};
use crate::{Cache, ChunkHash, Registry};

/// One more is closed at once, and its node turns to another source.
const CONNECTIONS: usize = 512;
/// Each is of at most this size and one chunk.
const BATCHES: usize = 64;
const BATCH_SIZE: usize = 256 << 10;
/// The threads that read the cache for peers. The rest of the disk and the processors is the guests'.
const READERS: usize = 4;
const HEARTBEAT: Duration = Duration::from_millis(100);
const IDLE_LIFE: Duration = Duration::from_secs(10);
/// For the rest of a request that has begun, and for the asker to take a batch.
const ASKER_PATIENCE: Duration = Duration::from_secs(5);

pub struct Limits {
    connections: Semaphore,
    batches: Semaphore,
    readers: Semaphore,
}

impl Default for Limits {
    fn default() -> Self {
        let [connections, batches, readers] = [CONNECTIONS, BATCHES, READERS].map(Semaphore::new);
        Self { connections, batches, readers }
    }
}

/// A chunk's place in the request, and its hash.
type Ready = (usize, ChunkHash);

impl Registry {
    /// Answers the requests on one connection, until it ends or is idle.
    pub async fn serve_peer(&self, connection: Box<dyn Connection>) {
        let Ok(_place) = self.shared.fetcher.peers.limits.connections.try_acquire() else { return };
        let mut line = BufReader::new(connection);
        if let Err(error) = self.answer_all(&mut line).await {
            tracing::debug!(%error, "a peer goes unanswered");
            // Closing with its request unread could reset the connection before it has the reason.
            if send(&mut line, &error.answer()).await.is_ok() && line.shutdown().await.is_ok() {
                let _ = timeout(HEARTBEAT, tokio::io::copy_buf(&mut line, &mut tokio::io::sink())).await;
            }
        }
    }

    async fn answer_all(&self, line: &mut Line) -> Result<(), Rejection> {
        while let Ok(Ok([_, ..])) = timeout(IDLE_LIFE, line.fill_buf()).await {
            let Some(link) = self.shared.fetcher.peers.link() else { break };
            let request = timeout(ASKER_PATIENCE, Request::read(line, |secret| link.cluster.accepts(secret)));
            let request = request.await.map_err(io::Error::from)??;
            let (ready, to_send) = mpsc::unbounded_channel();
            tokio::try_join!(
                self.gather(&link, request, ready),
                send_all(&self.shared.fetcher, line, to_send)
            )?;
        }
        Ok(())
    }

    /// Says which chunks the cache has, and then each that it has fetched.
    async fn gather(
        &self,
        link: &Link,
        request: Request,
        ready: mpsc::UnboundedSender<Ready>,
    ) -> io::Result<()> {
        let (fetcher, Request { layer, rank, from_copy, chunks }) = (&self.shared.fetcher, request);
        let sort = move |cache: &Cache| -> (Vec<_>, Vec<_>) {
            chunks.into_iter().enumerate().partition(|(_, (_, hash))| cache.has_chunk(*hash))
        };
        let (cached, lacking) = read_cache(fetcher, sort).await?;
        cached.into_iter().for_each(|(place, (_, hash))| _ = ready.send((place, hash)));

        let will_fetch = !lacking.is_empty()
            && link.sources.is_fetching(layer)
            && fetcher.cache().is_some_and(|cache| !cache.is_failing());
        let open = will_fetch.then(|| self.layer_if_open(layer)).flatten();
        let Some(layer) = open.filter(|layer| layer.stock().is_none()) else { return Ok(()) };
        let (mut places, mut wanted) = (HashMap::new(), Vec::new());
        for (place, (number, hash)) in lacking {
            let is_true = number < layer.chunk_count() && layer.chunk(number).hash == hash;
            if is_true && places.insert(hash, place).is_none() {
                wanted.push(Wanted::new(layer.clone(), number));
            }
        }
        let copy = if from_copy { fetcher.startup_copy(&layer).await } else { None };
        let plan = Plan { copy: copy.map(Arc::new), ..Plan::ON_DEMAND };
        let mut route = link.route(&[layer.id()]).await;
        route.rank = route.rank.min(rank.saturating_sub(1));
        let arrived = |hash| _ = ready.send((places[&hash], hash));
        let fetch = |run| fetcher.fetch_for_peer(run, &plan, &route, rank, &arrived);
        join_all(plan.runs(wanted).into_iter().map(fetch)).await;
        Ok(())
    }
}

async fn send_all(
    fetcher: &Arc<Fetcher>,
    line: &mut Line,
    mut ready: mpsc::UnboundedReceiver<Ready>,
) -> io::Result<()> {
    let mut waiting = Vec::new();
    while !waiting.is_empty() || meanwhile(line, ready.recv_many(&mut waiting, wire::MAX_CHUNKS)).await? > 0 {
        let _batch = meanwhile(line, fetcher.peers.limits.batches.acquire()).await?;
        let reading = read_cache(fetcher, move |cache| read_batch(cache, waiting));
        let (batch, bytes, rest) = meanwhile(line, reading).await??;
        fetcher.peers.bytes_served.fetch_add(bytes, Relaxed);
        send(line, &batch).await?;
        waiting = rest;
    }
    send(line, &[wire::END]).await
}

/// Returns the first chunks as they are sent, their own size, and the chunks that are left.
fn read_batch(cache: &Cache, chunks: Vec<Ready>) -> (Vec<u8>, u64, Vec<Ready>) {
    let (mut chunks, mut batch, mut bytes) = (chunks.into_iter(), Vec::new(), 0);
    while batch.len() < BATCH_SIZE
        && let Some((place, hash)) = chunks.next()
    {
        // The cache also has windows and records, whose keys are not their hashes.
        if let Some(data) = cache.get_chunk(hash, &AtomicU64::new(0)).filter(|it| ChunkHash::of(it) == hash) {
            wire::put_chunk(&mut batch, place, &data);
            bytes += data.len() as u64;
        }
    }
    (batch, bytes, chunks.collect())
}

async fn read_cache<T: Default + Send + 'static>(
    fetcher: &Arc<Fetcher>,
    work: impl FnOnce(&Cache) -> T + Send + 'static,
) -> io::Result<T> {
    let (_turn, fetcher) = (fetcher.peers.limits.readers.acquire().await, fetcher.clone());
    let read = tokio::task::spawn_blocking(move || fetcher.cache().map(work).unwrap_or_default());
    read.await.map_err(io::Error::other)
}

/// Tells the asker that this node is alive while it waits.
async fn meanwhile<T>(line: &mut Line, wait: impl Future<Output = T>) -> io::Result<T> {
    let mut wait = pin!(wait);
    loop {
        match timeout(HEARTBEAT, &mut wait).await {
            Ok(outcome) => return Ok(outcome),
            Err(_) => send(line, &[wire::WORKING]).await?,
        }
    }
}

async fn send(line: &mut Line, bytes: &[u8]) -> io::Result<()> {
    let write = async {
        line.write_all(bytes).await?;
        line.flush().await
    };
    timeout(ASKER_PATIENCE, write).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_named_by_its_hash_is_never_sent() {
        let (folder, data) = (tempfile::tempdir().unwrap(), [7; 4096]);
        let cache = Cache::open(folder.path(), 16 << 20).unwrap();
        let (window, chunk) = (ChunkHash([1; 32]), ChunkHash::of(&data));
        assert!([window, chunk].iter().all(|&key| cache.put_fetched(key, &data, &AtomicU64::new(0))));
        let mut only_the_chunk = Vec::new();
        wire::put_chunk(&mut only_the_chunk, 1, &data);
        assert_eq!(read_batch(&cache, vec![(0, window), (1, chunk)]), (only_the_chunk, 4096, Vec::new()));
    }
}
