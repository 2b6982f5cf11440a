//! The scheduler: where a sandbox should start, where one is, and what becomes of a dead node's.
//!
//! All that it knows is in memory, in a [`Fleet`], and comes from the nodes' reports and etcd's roster. So several
//! can run at once without a word between them, a new one knows everything within a second, and a placement writes
//! nothing anywhere. It is only ever advice: a node may refuse, and the store decides who has a sandbox.
//!
//! `placement` chooses nodes, `templates` says what a start needs, and `service` answers calls. One scheduler at a
//! time is the `steward`, which acts on nodes that have gone.

mod directory;
mod fleet;
mod metrics;
mod placement;
mod service;
mod steward;
mod templates;

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{Etcd, Nodes, Roster};
use aenv_registry_cache::{Catalogue, Store};
use aenv_settings::SchedulerSettings;
use aenv_transport::Trust;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use fleet::Fleet;
pub use placement::Needs;

use templates::Templates;

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Transport(#[from] aenv_transport::Error),
    #[error(transparent)]
    Cluster(#[from] aenv_cluster::Error),
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
    #[error(transparent)]
    Node(#[from] aenv_cluster::CallError),
    #[error(transparent)]
    Metrics(#[from] aenv_telemetry::CannotListen),
    #[error("no living node is known to its store, so it must have another --store than they have")]
    OtherStore,
    #[error("cannot serve")]
    Serve(#[source] std::io::Error),
}

struct Scheduler {
    id: String,
    settings: SchedulerSettings,
    fleet: Mutex<Fleet>,
    roster: watch::Sender<Arc<Roster>>,
    templates: Templates,
    store: Store,
    etcd: Etcd,
    nodes: Nodes,
    trust: Trust,
}

/// Serves until it fails.
pub async fn run(settings: SchedulerSettings) -> Result<(), Error> {
    let (trust, store) = (Trust::load(&settings.cluster.credentials)?, Store::open(&settings.store).await?);
    let listener = trust.listen(settings.address)?;
    let scheduler = Arc::new(Scheduler {
        // The oldest comes first, and so stays the steward.
        id: format!("{:016x}{:08x}", jiff::Timestamp::now().as_microsecond(), rand::random::<u32>()),
        fleet: Mutex::new(Fleet::new(settings.cluster.lease, rand::random())),
        roster: watch::Sender::default(),
        templates: Templates::new(Catalogue::new(store.clone())),
        etcd: Etcd::new(&settings.cluster.etcd).await?,
        nodes: Nodes::new(trust.clone()),
        settings,
        store,
        trust,
    });
    let scraped = scheduler.clone();
    aenv_telemetry::listen(scheduler.settings.metrics_addr, move || std::future::ready(scraped.metrics()))
        .await?;
    tracing::info!("listening on {}", listener.address());
    tokio::spawn(scheduler.clone().follow_roster());
    tokio::spawn(scheduler.clone().stay_registered());
    tokio::spawn(steward::run(scheduler.clone()));
    axum::serve(listener, service::router(scheduler)).await.map_err(Error::Serve)
}

impl Scheduler {
    /// While etcd is away, the roster stays as it was.
    async fn follow_roster(self: Arc<Self>) {
        let mut changes = self.roster.subscribe();
        let apply = async {
            while changes.changed().await.is_ok() {
                let roster = changes.borrow_and_update().clone();
                self.fleet.lock().set_roster(&roster);
            }
        };
        tokio::join!(self.etcd.keep_following(&self.roster, || async {}), apply);
    }

    async fn stay_registered(self: Arc<Self>) {
        loop {
            match self.etcd.register_scheduler(&self.id, self.settings.cluster.lease).await {
                Ok(lease) => lease.keep().await,
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }
}
