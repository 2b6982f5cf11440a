//! What a node does only as one of a cluster.
//!
//! It stays in etcd's roster (`presence`), tells the schedulers what it has (`reports`), lets blockd trade chunks
//! (`peers`), and passes its sandboxes on when it is drained (`drain`). No sandbox waits for any of that.

mod drain;
mod load;
mod peers;
mod presence;
mod reports;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_cluster::{Etcd, Nodes, Schedulers};
use aenv_registry_cache::MemberId;
use aenv_settings::Membership;
use aenv_transport::Trust;
use tokio::sync::{Mutex, watch};

pub use load::measure;

use crate::key::Keys;
use crate::sandbox::Sandboxes;

pub struct Ties {
    pub name: String,
    pub trust: Trust,
    pub etcd: Etcd,
    pub schedulers: Schedulers,
    pub nodes: Nodes,
    pub is_draining: watch::Sender<bool>,
    reloading: Mutex<()>,
    settings: Membership,
}

impl Ties {
    pub async fn new(settings: Membership) -> anyhow::Result<Self> {
        let trust = Trust::load(&settings.cluster.credentials)?;
        Ok(Self {
            name: settings.name.clone().unwrap_or_else(host_name),
            etcd: Etcd::new(&settings.cluster.etcd).await?,
            schedulers: Schedulers::new(settings.cluster.schedulers.clone(), trust.clone()).await,
            nodes: Nodes::new(trust.clone()),
            is_draining: watch::Sender::new(false),
            trust,
            reloading: Mutex::default(),
            settings,
        })
    }

    /// etcd is what counts, since schedulers and gateways may disagree for a moment.
    pub async fn reload_drain(&self, me: MemberId) -> aenv_cluster::Result<()> {
        let _in_order = self.reloading.lock().await;
        self.is_draining.send_replace(self.etcd.is_draining(me).await?);
        Ok(())
    }
}

/// Returns only if this node cannot be one of the cluster. `address` is that of its cluster port.
pub async fn take_part(
    all: Arc<Sandboxes>,
    keys: Arc<Keys>,
    address: SocketAddr,
    folder: PathBuf,
) -> anyhow::Error {
    let ties = all.node().cluster.as_ref().expect("only a member takes part");
    let (holdings, held) = watch::channel(Arc::default());
    tokio::select! {
        error = presence::keep(&all, ties, &keys, address) => error,
        error = peers::serve(all.node(), ties, folder, holdings) => error,
        never = reports::keep_sending(&all, ties, held) => match never {},
        never = drain::when_asked(&all, ties) => match never {},
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}
