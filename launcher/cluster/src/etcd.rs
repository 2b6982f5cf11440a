//! All that is read from and written to etcd: the roster, and which node has each idempotency key.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aenv_registry_cache::MemberId;
use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, EventType, GetOptions, Identity, PutOptions,
    TlsOptions, Txn, TxnOp, TxnOpResponse, WatchOptions,
};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::roster::{ALIVE, DRAINING, LOST, NODES, SCHEDULERS};
use crate::{Entries, Error, Registration, Result, Roster};

const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const KEEP_LOST: Duration = Duration::from_secs(24 * 3600);
const KEEP_REQUESTS: Duration = Duration::from_secs(3600);
/// Idempotency keys that come within this time of each other share a lease.
const REQUEST_LEASE_USE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Etcd(Arc<Inner>);

struct Inner {
    /// One for each URL, since a balanced channel would keep using a member that is cut off.
    clients: Vec<Client>,
    current: AtomicUsize,
    is_followed: AtomicBool,
    prefix: String,
    request_lease: Mutex<Option<(i64, Instant)>>,
}

/// What keeps a node or a scheduler in the roster.
pub struct Lease {
    etcd: Etcd,
    id: i64,
    length: Duration,
}

impl Etcd {
    /// It connects when it is first used.
    pub async fn new(settings: &aenv_settings::Etcd) -> Result<Self> {
        let read =
            |path: &Path| std::fs::read(path).map_err(|source| Error::Read { path: path.into(), source });
        let mut options = ConnectOptions::new()
            .with_connect_timeout(PATIENCE)
            .with_keep_alive(Duration::from_secs(10), PATIENCE)
            .with_keep_alive_while_idle(false)
            .with_require_leader(true);
        if let Some(authority) = &settings.authority {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(authority)?));
            if let Some(pair) = &settings.identity {
                tls = tls.identity(Identity::from_pem(read(&pair.certificate)?, read(&pair.key)?));
            }
            options = options.with_tls(tls);
        }
        let mut clients = Vec::new();
        for url in &settings.urls {
            clients.push(Client::connect([url], Some(options.clone())).await.map_err(failed)?);
        }
        let (current, prefix) =
            (rand::random_range(..clients.len()).into(), format!("{}/v1", settings.prefix));
        let (is_followed, request_lease) = Default::default();
        Ok(Self(Arc::new(Inner { clients, current, is_followed, prefix, request_lease })))
    }

    pub async fn roster(&self) -> Result<Roster> {
        Ok(Roster::new(self.read_roster().await?.0))
    }

    /// Keeps `roster` current for ever. `meanwhile` is called every second or so while etcd is away.
    pub async fn keep_following<F: Future>(
        &self,
        roster: &watch::Sender<Arc<Roster>>,
        meanwhile: impl Fn() -> F,
    ) {
        let mut warned_at = None::<Instant>;
        loop {
            let error = self.follow_roster(roster).await;
            if warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                tracing::warn!(%error, "the list of nodes may be out of date");
                warned_at = Some(Instant::now());
            }
            meanwhile().await;
            sleep(RETRY_DELAY).await;
        }
    }

    /// Whether [`Self::keep_following`] hears of changes now.
    pub fn is_followed(&self) -> bool {
        self.0.is_followed.load(Relaxed)
    }

    async fn follow_roster(&self, roster: &watch::Sender<Arc<Roster>>) -> Error {
        let (prefix, used) = (self.key("", ""), self.0.current.load(Relaxed));
        let follow = async {
            let (mut entries, revision) = self.read_roster().await?;
            let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
            let (prefix, options) = (&prefix, &options);
            let mut changes = self
                .call(|mut client| async move { client.watch(prefix.as_str(), Some(options.clone())).await })
                .await?;
            self.0.is_followed.store(true, Relaxed);
            loop {
                roster.send_replace(Arc::new(Roster::new(entries.clone())));
                let change = changes.message().await.map_err(failed)?.filter(|it| !it.canceled());
                let change = change.ok_or_else(|| Error::Etcd("it ended a watch".into()))?;
                for (kind, pair) in change.events().iter().filter_map(|it| Some((it.event_type(), it.kv()?)))
                {
                    let key = String::from_utf8_lossy(&pair.key()[prefix.len()..]).into_owned();
                    match kind {
                        EventType::Put => entries.insert(key, pair.value().into()),
                        EventType::Delete => entries.remove(&key),
                    };
                }
            }
        };
        let Err::<std::convert::Infallible, _>(error) = follow.await;
        self.0.is_followed.store(false, Relaxed);
        self.turn_from(used);
        error
    }

    /// Puts a node in the roster, as alive for as long as the result is renewed.
    pub async fn register_node(&self, registration: &Registration, length: Duration) -> Result<Lease> {
        let (lease, id) = (self.grant(length).await?, registration.id);
        let value = serde_json::to_vec(registration).expect("it is plain data");
        let writes = [
            TxnOp::put(self.key(NODES, id), value, None),
            TxnOp::put(self.key(ALIVE, id), "", Some(PutOptions::new().with_lease(lease))),
            TxnOp::delete(self.key(LOST, id), None),
        ];
        self.commit(Txn::new().and_then(writes)).await?;
        Ok(Lease { etcd: self.clone(), id: lease, length })
    }

    pub async fn register_scheduler(&self, id: &str, length: Duration) -> Result<Lease> {
        let lease = self.grant(length).await?;
        let write = TxnOp::put(self.key(SCHEDULERS, id), "", Some(PutOptions::new().with_lease(lease)));
        self.commit(Txn::new().and_then([write])).await?;
        Ok(Lease { etcd: self.clone(), id: lease, length })
    }

    pub async fn is_alive(&self, node: MemberId) -> Result<bool> {
        self.has(self.key(ALIVE, node)).await
    }

    pub async fn is_draining(&self, node: MemberId) -> Result<bool> {
        self.has(self.key(DRAINING, node)).await
    }

    pub async fn set_draining(&self, node: MemberId, is_draining: bool) -> Result<()> {
        let key = self.key(DRAINING, node);
        let write = if is_draining { TxnOp::put(key, "", None) } else { TxnOp::delete(key, None) };
        self.commit(Txn::new().and_then([write])).await.map(drop)
    }

    /// Does nothing if the node is back.
    pub async fn mark_lost(&self, registration: &Registration) -> Result<()> {
        let (id, for_a_time) = (registration.id, PutOptions::new().with_lease(self.grant(KEEP_LOST).await?));
        let value = serde_json::to_vec(registration).expect("it is plain data");
        let writes = [
            TxnOp::put(self.key(NODES, id), value, Some(for_a_time.clone())),
            TxnOp::put(self.key(LOST, id), "", Some(for_a_time)),
            TxnOp::delete(self.key(DRAINING, id), None),
        ];
        let is_away = Compare::version(self.key(ALIVE, id), CompareOp::Equal, 0);
        self.commit(Txn::new().when([is_away]).and_then(writes)).await.map(drop)
    }

    /// Returns which node answers the requests with an idempotency key: `me`, unless another was first.
    /// The node that was given up, if there is one, has lost its turn.
    pub async fn claim_request(
        &self,
        hash: &str,
        me: MemberId,
        given_up: Option<MemberId>,
    ) -> Result<MemberId> {
        let key = self.request_key(hash);
        let is_free = match given_up {
            Some(node) => Compare::value(&*key, CompareOp::Equal, node.to_string()),
            None => Compare::version(&*key, CompareOp::Equal, 0),
        };
        let lease = PutOptions::new().with_lease(self.request_lease().await?);
        let claim = Txn::new().when([is_free]).and_then([TxnOp::put(&*key, me.to_string(), Some(lease))]);
        let outcome = self.commit(claim.or_else([TxnOp::get(key, None)])).await;
        if outcome.is_err() {
            // etcd may have lost the lease.
            self.0.request_lease.lock().await.take();
        }
        match outcome?.op_responses().pop() {
            Some(TxnOpResponse::Get(found)) => {
                (found.kvs().first().and_then(|it| it.value_str().ok()?.parse().ok()))
                    .ok_or_else(|| Error::Etcd("the idempotency key has just expired".into()))
            }
            _ => Ok(me),
        }
    }

    /// Lets another node try, after a request has made nothing here.
    pub async fn release_request(&self, hash: &str, me: MemberId) -> Result<()> {
        let key = self.request_key(hash);
        let is_mine = Compare::value(&*key, CompareOp::Equal, me.to_string());
        self.commit(Txn::new().when([is_mine]).and_then([TxnOp::delete(key, None)])).await.map(drop)
    }

    async fn request_lease(&self) -> Result<i64> {
        let mut latest = self.0.request_lease.lock().await;
        match *latest {
            Some((id, granted)) if granted.elapsed() < REQUEST_LEASE_USE => Ok(id),
            _ => Ok(latest.insert((self.grant(KEEP_REQUESTS + REQUEST_LEASE_USE).await?, Instant::now())).0),
        }
    }

    async fn read_roster(&self) -> Result<(Entries, i64)> {
        let prefix = &self.key("", "");
        let options = || Some(GetOptions::new().with_prefix());
        let found =
            self.call(|mut client| async move { client.get(prefix.as_str(), options()).await }).await?;
        let name = |key: &[u8]| String::from_utf8_lossy(&key[prefix.len()..]).into_owned();
        let entries = found.kvs().iter().map(|pair| (name(pair.key()), pair.value().into())).collect();
        Ok((entries, found.header().map_or(0, |header| header.revision())))
    }

    async fn has(&self, key: String) -> Result<bool> {
        let key = key.as_str();
        Ok(self.call(|mut client| async move { client.get(key, None).await }).await?.count() > 0)
    }

    async fn grant(&self, length: Duration) -> Result<i64> {
        let seconds = length.as_secs().cast_signed();
        Ok(self.call(|mut client| async move { client.lease_grant(seconds, None).await }).await?.id())
    }

    async fn commit(&self, txn: Txn) -> Result<etcd_client::TxnResponse> {
        let txn = &txn;
        self.call(|mut client| async move { client.txn(txn.clone()).await }).await
    }

    /// Tries each of etcd's members once. All calls are safe to repeat.
    async fn call<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let mut attempts = self.0.clients.len();
        loop {
            let used = self.0.current.load(Relaxed);
            let error = match timeout(PATIENCE, call(self.0.clients[used].clone())).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => failed(error),
                Err(_) => silent(),
            };
            self.turn_from(used);
            attempts -= 1;
            if attempts == 0 {
                return Err(error);
            }
        }
    }

    fn turn_from(&self, used: usize) {
        _ = self.0.current.compare_exchange(used, (used + 1) % self.0.clients.len(), Relaxed, Relaxed);
    }

    fn key(&self, kind: &str, id: impl std::fmt::Display) -> String {
        let separator = if kind.is_empty() { "" } else { "/" };
        format!("{}/roster/{kind}{separator}{id}", self.0.prefix)
    }

    fn request_key(&self, hash: &str) -> String {
        format!("{}/requests/{hash}", self.0.prefix)
    }
}

impl Lease {
    /// Renews it, through any outage of etcd, until etcd says that it has run out.
    pub async fn keep(&self) {
        let mut has_warned = false;
        while let Err(error) = self.renew(&mut has_warned).await {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(%error, "the lease cannot be renewed for now");
            }
            sleep(RETRY_DELAY.min(self.length / 10)).await;
        }
    }

    async fn renew(&self, has_warned: &mut bool) -> Result<()> {
        let id = self.id;
        let open = |mut client: Client| async move {
            match client.lease_time_to_live(id, None).await?.ttl() {
                ..0 => Ok(None),
                _ => client.lease_keep_alive(id).await.map(Some),
            }
        };
        let Some((mut keeper, mut answers)) = self.etcd.call(open).await? else { return Ok(()) };
        *has_warned = false;
        loop {
            sleep(self.length / 4).await;
            let exchange = async {
                keeper.keep_alive().await?;
                answers.message().await
            };
            match timeout(PATIENCE.min(self.length / 4), exchange)
                .await
                .map_err(|_| silent())?
                .map_err(failed)?
            {
                Some(answer) if answer.ttl() > 0 => {}
                Some(_) => return Ok(()),
                None => return Err(silent()),
            }
        }
    }
}

fn failed(error: etcd_client::Error) -> Error {
    Error::Etcd(match error {
        etcd_client::Error::GRpcStatus(status) => crate::schedulers::cause(&status),
        other => other.to_string(),
    })
}

fn silent() -> Error {
    Error::Etcd("it gives no answer".into())
}
