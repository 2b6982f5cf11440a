//! Asking peers for chunks that have been claimed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, timeout_at};

use super::standing::Line;
use super::wire::{self, Request};
use super::{Link, Rank, Route, STORE_RANK};
use crate::ChunkHash;
use crate::fetch::{Claims, Plan, Wanted};

/// What each of thirty requests gets of a gigabit.
const BYTES_PER_SECOND: f64 = 4e6;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Connection(#[from] io::Error),
    #[error("it did not answer in time")]
    Late,
    #[error("it does not accept this node's secret")]
    Secret,
    #[error("it speaks version {0} of the peer protocol, and this node {ours}", ours = wire::PEER.version)]
    Version(u32),
    #[error("it sent what was not asked for")]
    Lie,
}

impl Route {
    /// Delivers those of the claims that peers supply.
    pub async fn ask(&self, claims: &Arc<Claims>, plan: &Plan) {
        let Some(link) = claims.fetcher.peers.link().filter(|_| self.rank != STORE_RANK) else { return };
        let is_at_hand = |it: &Wanted| plan.copy_with(it).is_some_and(|copy| copy.inline.is_some());
        // In the store's order, so that a peer which has to fetch them needs few requests.
        let runs = plan.runs(claims.all_open());
        let mut wanted: Vec<_> =
            runs.iter().flat_map(|run| run.wanted()).filter(|it| !is_at_hand(it)).collect();
        wanted.sort_by_key(|it| it.layer.id());
        let mut errands = Vec::new();
        for of_layer in wanted.chunk_by(|a, b| a.layer.id() == b.layer.id()) {
            let Some(sources) = self.sources.get(&of_layer[0].layer.id()) else { continue };
            for part in of_layer.chunks(wire::MAX_CHUNKS) {
                let wanted = part.iter().copied().cloned().collect();
                errands.push(Errand { link: &link, claims, plan, rank: self.rank, wanted }.run(sources));
            }
        }
        join_all(errands).await;
    }
}

/// Getting some chunks of one layer.
struct Errand<'a> {
    link: &'a Link,
    claims: &'a Arc<Claims>,
    plan: &'a Plan,
    rank: Rank,
    wanted: Vec<Wanted>,
}

impl Errand<'_> {
    async fn run(mut self, sources: &[String]) {
        let (Link { standings, patience, .. }, began) = (self.link, Instant::now());
        for address in sources {
            self.wanted.retain(|wanted| self.claims.is_open(wanted));
            if self.wanted.is_empty() || began.elapsed() > patience.answer {
                return;
            }
            if !standings.may_ask(address) {
                continue;
            }
            let asked = Instant::now();
            match self.ask(address).await {
                Ok(line) => standings.answered(address, asked, line),
                Err(error) => {
                    self.claims.fetcher.peers.failures.fetch_add(1, Relaxed);
                    let lied = matches!(error, Failure::Lie);
                    if let Some(respite) = standings.failed(address, asked, lied, patience.respite) {
                        tracing::warn!(address, %error, ?respite, "a peer is left alone for a while");
                    }
                }
            }
        }
    }

    async fn ask(&self, address: &str) -> Result<Line, Failure> {
        let bytes: f64 = self.wanted.iter().map(|it| f64::from(it.chunk.size)).sum();
        let allowed = self.link.patience.answer + Duration::from_secs_f64(bytes / BYTES_PER_SECOND);
        let mut clock = Clock { silence: self.link.patience.silence, deadline: Instant::now() + allowed };
        let mut line = self.send(address, &clock).await?;
        loop {
            match clock.limit(line.read_u8()).await? {
                wire::WORKING => {}
                wire::CHUNK => self.take_chunk(&mut line, &mut clock).await?,
                wire::END => return Ok(line),
                wire::WRONG_SECRET => return Err(Failure::Secret),
                wire::OTHER_VERSION => return Err(Failure::Version(clock.limit(line.read_u32_le()).await?)),
                _ => return Err(Failure::Lie),
            }
        }
    }

    /// Returns once the answer has begun.
    async fn send(&self, address: &str, clock: &Clock) -> Result<Line, Failure> {
        let Link { cluster, standings, .. } = self.link;
        let request = Request {
            layer: self.wanted[0].layer.id(),
            rank: self.rank,
            from_copy: self.wanted.iter().any(|it| self.plan.copy_with(it).is_some()),
            chunks: self.wanted.iter().map(|it| (it.number, it.chunk.hash)).collect(),
        };
        let request = request.encode(cluster.secret());
        if let Some(line) = standings.idle_line(address) {
            match clock.limit(begin(line, &request)).await {
                // It was closed while idle, which says nothing of the peer.
                Err(Failure::Connection(_)) => {}
                outcome => return outcome,
            }
        }
        let line = BufReader::new(clock.limit(cluster.connect(address)).await?);
        clock.limit(begin(line, &request)).await
    }

    async fn take_chunk(&self, line: &mut Line, clock: &mut Clock) -> Result<(), Failure> {
        let (place, size) = (clock.limit(line.read_u32_le()).await?, clock.limit(line.read_u32_le()).await?);
        let wanted =
            self.wanted.get(place as usize).filter(|it| it.chunk.size == size && self.claims.is_open(it));
        let wanted = wanted.ok_or(Failure::Lie)?.clone();
        let (mut data, mut filled) = (vec![0; size as usize], 0);
        while filled < data.len() {
            match clock.limit(line.read(&mut data[filled..])).await? {
                0 => return Err(closed().into()),
                count => filled += count,
            }
        }
        let (claims, from_copy) = (self.claims.clone(), self.plan.copy_with(&wanted).is_some());
        let deliver = move || {
            if ChunkHash::of(&data) != wanted.chunk.hash {
                return Err(Failure::Lie);
            }
            claims.fetcher.peers.bytes_fetched.fetch_add(size.into(), Relaxed);
            claims.deliver(&wanted, data.into(), from_copy);
            Ok(())
        };
        let began = Instant::now();
        tokio::task::spawn_blocking(deliver).await.map_err(io::Error::other)??;
        // This node's disk is not the peer's fault.
        clock.deadline += began.elapsed();
        Ok(())
    }
}

async fn begin(mut line: Line, request: &[u8]) -> io::Result<Line> {
    line.write_all(request).await?;
    line.flush().await?;
    if line.fill_buf().await?.is_empty() { Err(closed()) } else { Ok(line) }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

struct Clock {
    silence: Duration,
    deadline: Instant,
}

impl Clock {
    async fn limit<T>(&self, step: impl Future<Output = io::Result<T>>) -> Result<T, Failure> {
        let now = Instant::now();
        // A timeout alone never ends a peer that always has another byte ready.
        if now > self.deadline {
            return Err(Failure::Late);
        }
        Ok(timeout_at(self.deadline.min(now + self.silence), step).await.map_err(|_| Failure::Late)??)
    }
}
