//! Taking chunks from other nodes before the store, and giving them.
//!
//! Whoever has claimed a chunk asks the *sources* of its layer in turn, and then the store. A source gives what its
//! cache has. One that is itself fetching the layer also fetches what it lacks, through its own claims, so nodes
//! that start together read each chunk from the store once. It never opens a layer for another node, so it takes no
//! hold that it did not have.
//!
//! Claims thus wait for claims on other nodes, and sources may point at each other. So each claim has a [`Rank`],
//! and **a request waits only for claims of a lower rank than its own**. No circle can close.
//!
//! Only chunks that are named by their hash travel. A window of a stock layer cannot be checked, so none does.

mod ask;
mod serve;
mod sources;
mod standing;
mod wire;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::fetch::Wanted;
use crate::{Layer, LayerId, Registry};
use sources::Sources;
use standing::Standings;

/// How this node reaches the others, and knows them.
#[async_trait::async_trait]
pub trait Cluster: Send + Sync {
    /// The one to show.
    fn secret(&self) -> &str;
    fn accepts(&self, secret: &[u8]) -> bool;
    async fn connect(&self, address: &str) -> io::Result<Box<dyn Connection>>;
    /// For each layer, the addresses of nodes that came by it earlier. They are only hints.
    async fn sources(&self, layers: &[LayerId]) -> io::Result<Vec<Vec<String>>>;
}

pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// How long a read waits before it turns to the store.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// To learn who has a layer.
    pub sources: Duration,
    /// For a peer's next byte. One that is waiting itself says so ten times a second.
    pub silence: Duration,
    /// For a peer's whole answer, besides the time that its size explains.
    pub answer: Duration,
    /// How long a peer is left alone after its first failure.
    pub respite: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            sources: Duration::from_millis(300),
            silence: Duration::from_millis(500),
            answer: Duration::from_secs(2),
            respite: Duration::from_secs(10),
        }
    }
}

/// Since the process started. Chunks travel uncompressed, and are counted so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStats {
    pub bytes_fetched: u64,
    pub bytes_served: u64,
    /// Requests that a peer refused, or answered wrongly, late or not at all.
    pub failures: u64,
}

/// Any numbers are safe. Those that follow the order in which nodes came by a layer let them share the most.
pub(crate) type Rank = u64;
/// The rank of a claim that waits for the store alone.
pub(crate) const STORE_RANK: Rank = 0;

#[derive(Default)]
pub(crate) struct Peers {
    /// `None` while this node neither asks nor gives.
    link: RwLock<Option<Arc<Link>>>,
    limits: serve::Limits,
    bytes_fetched: AtomicU64,
    bytes_served: AtomicU64,
    failures: AtomicU64,
}

/// A cluster, and what has been learnt of it.
struct Link {
    cluster: Arc<dyn Cluster>,
    patience: Patience,
    sources: Sources,
    standings: Standings,
}

/// Whom to ask for some chunks. The default is nobody.
#[derive(Clone, Default)]
pub(crate) struct Route {
    pub rank: Rank,
    sources: HashMap<LayerId, Arc<[String]>>,
}

impl Peers {
    /// Begins to look up a whole stack in one question, if that is needed for any of the missing chunks.
    pub fn expect(&self, stack: &[Arc<Layer>], missing: &[Wanted]) {
        let Some(link) = self.link() else { return };
        if !link.sources.knows(&shareable(missing.iter().map(|it| &it.layer))) {
            link.look_up(&shareable(stack));
        }
    }

    pub async fn route<'a>(&self, missing: impl Iterator<Item = &'a Wanted>) -> Route {
        let Some(link) = self.link() else { return Route::default() };
        let layers = shareable(missing.map(|it| &it.layer));
        link.look_up(&layers);
        link.route(&layers).await
    }

    pub fn forget(&self) {
        self.link().inspect(|link| link.sources.forget());
    }

    fn link(&self) -> Option<Arc<Link>> {
        self.link.read().clone()
    }
}

fn shareable<'a>(layers: impl IntoIterator<Item = &'a Arc<Layer>>) -> Vec<LayerId> {
    let mut ids: Vec<_> = layers.into_iter().filter(|it| it.stock().is_none()).map(|it| it.id()).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl Registry {
    /// From now on, peers are asked before the store, and [`Self::serve_peer`] answers them.
    pub fn share(&self, cluster: Arc<dyn Cluster>, patience: Patience) {
        let link = Link { cluster, patience, sources: Sources::default(), standings: Standings::default() };
        *self.shared.fetcher.peers.link.write() = Some(Arc::new(link));
    }

    pub fn stop_sharing(&self) {
        *self.shared.fetcher.peers.link.write() = None;
    }

    pub fn peer_stats(&self) -> PeerStats {
        let peers = &self.shared.fetcher.peers;
        PeerStats {
            bytes_fetched: peers.bytes_fetched.load(Relaxed),
            bytes_served: peers.bytes_served.load(Relaxed),
            failures: peers.failures.load(Relaxed),
        }
    }
}
