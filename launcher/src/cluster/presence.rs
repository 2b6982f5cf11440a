//! Staying in the roster, and finding out what happened while this node was not.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use aenv_cluster::{Lease, Registration};
use aenv_registry_cache::describe;
use anyhow::{Context, anyhow};
use axum::http::Uri;
use futures::{StreamExt, stream};
use tokio::net::UdpSocket;
use tokio::time::sleep;

use super::Ties;
use crate::key::Keys;
use crate::sandbox::Sandboxes;

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// In leases. A gateway tells the nodes of a change of keys at once; this is for those that it did not reach.
const STORE_LOOK_INTERVAL: u32 = 3;
const CONCURRENT_RECHECKS: usize = 16;
const WITNESSES: usize = 5;

pub async fn keep(all: &Sandboxes, ties: &Ties, keys: &Keys, address: SocketAddr) -> anyhow::Error {
    let stay_registered = async {
        let mut has_warned = false;
        loop {
            match register(all, ties, keys, address).await {
                Ok(Some(lease)) => {
                    tracing::info!(name = ties.name, id = %all.node().deeds.node(), "this node is in the cluster");
                    tokio::join!(lease.keep(), recheck_paused(all));
                    tracing::warn!("this node's lease has run out");
                    has_warned = false;
                }
                Ok(None) => {
                    return anyhow!(
                        "the other nodes of this cluster have another store; give them all one --store"
                    );
                }
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(error = describe(&*error), "this node cannot join the cluster yet");
                    }
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    };
    tokio::select! {
        error = stay_registered => error,
        never = watch_store(all, ties, keys) => match never {},
    }
}

/// `None` if the cluster is not that of this node's store.
async fn register(
    all: &Sandboxes,
    ties: &Ties,
    keys: &Keys,
    address: SocketAddr,
) -> anyhow::Result<Option<Lease>> {
    let (node, id) = (all.node(), all.node().deeds.node());
    let roster = ties.etcd.roster().await?;
    anyhow::ensure!(node.blockd.confirm().await? == node.life, "it was given up");
    keys.reload().await?;

    let mut are_strangers = false;
    for other in roster.members().filter(|it| it.is_alive() && it.id() != id).take(WITNESSES) {
        match node.catalogue.check_presence(other.id()).await {
            // One that has just been reset has no card either, but it does not answer.
            Err(aenv_registry_cache::Error::Missing { .. }) => {
                are_strangers |= ties.nodes.status(&other.contact()).await.is_ok();
            }
            found => {
                found?;
                are_strangers = false;
                break;
            }
        }
    }
    if are_strangers {
        return Ok(None);
    }

    let peer_address = match ties.settings.peer_address {
        Some(address) => Some(advertised(ties, address).await?),
        None => None,
    };
    let registration = Registration {
        id,
        name: ties.name.clone(),
        address: advertised(ties, address).await?,
        peer_address,
        vmm: serde_json::to_value(node.vmm.identity())?,
        version: env!("CARGO_PKG_VERSION").into(),
    };
    ties.reload_drain(id).await?;
    Ok(Some(ties.etcd.register_node(&registration, ties.settings.cluster.lease).await?))
}

/// Other nodes may have taken them meanwhile.
async fn recheck_paused(all: &Sandboxes) {
    let paused = all.list().into_iter().filter(|view| view.record.publication.is_on_offer());
    let recheck = |view: crate::sandbox::View| async move {
        if let Ok(sandbox) = all.get(&view.record.id) {
            _ = all.unless_taken(sandbox).await;
        }
    };
    stream::iter(paused.collect::<Vec<_>>()).for_each_concurrent(CONCURRENT_RECHECKS, recheck).await;
}

/// The store is what tells a node that it was given up, whether or not etcd can be reached.
async fn watch_store(all: &Sandboxes, ties: &Ties, keys: &Keys) -> Infallible {
    loop {
        _ = tokio::join!(all.blockd().confirm(), keys.reload());
        sleep(ties.settings.cluster.lease * STORE_LOOK_INTERVAL).await;
    }
}

async fn advertised(ties: &Ties, bound: SocketAddr) -> anyhow::Result<String> {
    let ip = match &ties.settings.advertise {
        Some(host) => match host.parse() {
            Ok(ip) => ip,
            Err(_) => return Ok(format!("{host}:{}", bound.port())),
        },
        None if !bound.ip().is_unspecified() => bound.ip(),
        None => {
            // Connecting it sends nothing, and has the kernel choose a route.
            let (socket, url) =
                (UdpSocket::bind((bound.ip(), 0)).await?, ties.settings.cluster.etcd.urls[0].parse::<Uri>()?);
            let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
            let found = socket.connect((host, url.port_u16().unwrap_or(1))).await;
            found.context("cannot tell this node's address; give it with --advertise")?;
            socket.local_addr()?.ip()
        }
    };
    Ok(SocketAddr::new(ip, bound.port()).to_string())
}
