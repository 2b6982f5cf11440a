//! What all requests share: the cluster as it is known, and what is remembered to save asking.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::{CallError, Contact, Etcd, Nodes, Roster, Schedulers, State, node_number};
use aenv_registry_cache::{MemberId, SnapshotId};
use aenv_settings::Cluster;
use aenv_transport::Trust;
use lru::LruCache;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio::sync::{Semaphore, watch};

use crate::failure::Failure;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 20).unwrap();
const REMEMBERED_KEYS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
/// How many nodes are tried with what any of them could answer.
const ATTEMPTS: usize = 4;
/// For a node that etcd still has as alive, or that only this gateway cannot reach.
const SILENT_LEASES: u32 = 3;
const START_PATIENCE: Duration = Duration::from_secs(10);
/// Anyone can make a gateway ask all nodes whose signature a URL has.
const CONCURRENT_SIGNER_SEARCHES: usize = 8;

pub struct Gateway {
    pub etcd: Etcd,
    pub schedulers: Schedulers,
    pub nodes: Nodes,
    pub lease: Duration,
    pub roster: watch::Sender<Arc<Roster>>,
    /// Where sandboxes were last found, if not on the node that made them.
    pub homes: Mutex<LruCache<String, Contact>>,
    pub durable: Mutex<LruCache<SnapshotId, ()>>,
    /// By their hashes: when API keys were last accepted.
    pub keys: Mutex<LruCache<blake3::Hash, Instant>>,
    pub signer_searches: Semaphore,
}

/// Where to start or keep a sandbox.
pub struct Chosen {
    pub node: Contact,
    pub is_last_resort: bool,
}

impl Gateway {
    /// Waits a little for the roster, so that a restart refuses nothing for want of it.
    pub async fn start(cluster: &Cluster) -> anyhow::Result<Arc<Self>> {
        let trust = Trust::load(&cluster.credentials)?;
        let gateway = Arc::new(Self {
            etcd: Etcd::new(&cluster.etcd).await?,
            schedulers: Schedulers::new(cluster.schedulers.clone(), trust.clone()).await,
            nodes: Nodes::new(trust),
            lease: cluster.lease,
            roster: watch::Sender::default(),
            homes: LruCache::sparse(REMEMBERED).into(),
            durable: LruCache::sparse(REMEMBERED).into(),
            keys: LruCache::sparse(REMEMBERED_KEYS).into(),
            signer_searches: Semaphore::new(CONCURRENT_SIGNER_SEARCHES),
        });
        let (mut heard, follower) = (gateway.roster.subscribe(), gateway.clone());
        tokio::spawn(async move {
            let ask_scheduler = || async {
                if let Ok(roster) = follower.schedulers.roster().await
                    && roster.entries() != follower.roster().entries()
                {
                    follower.roster.send_replace(roster.into());
                }
            };
            follower.etcd.keep_following(&follower.roster, ask_scheduler).await;
        });
        _ = tokio::time::timeout(START_PATIENCE, heard.changed()).await;
        Ok(gateway)
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.borrow().clone()
    }

    /// `None` for one that is not in the roster.
    pub fn state_of(&self, node: MemberId) -> Option<State> {
        self.roster.borrow().member(node).map(|member| member.state)
    }

    /// For people.
    pub fn name_of(&self, node: MemberId) -> String {
        let roster = self.roster.borrow();
        roster
            .member(node)
            .map_or_else(|| node.to_string(), |it| format!("{} ({node})", it.registration.name))
    }

    /// A few nodes at random, the likeliest to answer first.
    pub fn some_nodes(&self, except: &[MemberId]) -> Vec<Contact> {
        let roster = self.roster();
        let mut members: Vec<_> =
            roster.members().filter(|it| it.state != State::Lost && !except.contains(&it.id())).collect();
        members.shuffle(&mut rand::rng());
        members.sort_by_key(|member| member.state as u8);
        members.into_iter().take(ATTEMPTS).map(|member| member.contact()).collect()
    }

    /// Asks something that has no effect, and that any node can answer.
    pub async fn ask_any<T, F>(&self, except: &[MemberId], ask: impl Fn(Contact) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, CallError>>,
    {
        let mut failure = no_node();
        for node in self.some_nodes(except) {
            match ask(node).await {
                Ok(answer) => return Ok(answer),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }

    /// While no scheduler answers it chooses at random, and the node refuses if it must.
    pub async fn choose(&self, wish: &PlaceRequest) -> Option<Chosen> {
        match self.schedulers.place(wish.clone()).await {
            Ok(mut choices) => {
                choices.pop().map(|it| Chosen { is_last_resort: it.is_last_resort, node: it.into() })
            }
            Err(aenv_cluster::Error::NoNode) => None,
            Err(_) => {
                crate::metrics::count_blind_placement();
                self.choose_blindly(wish)
            }
        }
    }

    pub fn choose_blindly(&self, wish: &PlaceRequest) -> Option<Chosen> {
        let roster = self.roster();
        let ready = roster
            .members()
            .filter(|it| it.state == State::Ready && !wish.avoid.contains(&node_number(it.id())));
        let member = rand::seq::IteratorRandom::choose(ready, &mut rand::rng())?;
        Some(Chosen { node: member.contact(), is_last_resort: false })
    }

    /// Waits until a node's lease has run out and it does not answer either, or until it has not answered for long.
    pub fn until_gone(&self, node: &Contact) -> impl Future<Output = CallError> + use<> {
        let (mut roster, nodes, node, lease) =
            (self.roster.subscribe(), self.nodes.clone(), node.clone(), self.lease);
        async move {
            let left = async {
                loop {
                    _ = roster
                        .wait_for(|roster| !roster.member(node.id).is_some_and(|it| it.is_alive()))
                        .await;
                    match nodes.status(&node).await {
                        Ok(_) => tokio::time::sleep(lease).await,
                        Err(_) => {
                            return CallError::Cut { node: node.id, cause: "it has left the cluster".into() };
                        }
                    }
                }
            };
            tokio::select! {
                error = left => error,
                error = nodes.until_silent(&node, lease * SILENT_LEASES) => error,
            }
        }
    }
}

pub fn no_node() -> Failure {
    aenv_cluster::Error::NoNode.into()
}
