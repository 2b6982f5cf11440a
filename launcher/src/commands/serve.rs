//! `aenv-server`: serving.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Client;
use aenv_registry_cache::gc::Membership;
use aenv_registry_cache::{Catalogue, Holder, Store, describe};
use aenv_settings::{GATEWAY_PORT, ServerSettings, Settings};
use aenv_transport::Listener;
use aenv_vmm::{Shape, SlotPool};
use anyhow::{Context, bail, ensure};
use futures::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};

use super::lock::{self, Attempt};
use crate::cluster::{self, Ties};
use crate::host::{self, GuestImage};
use crate::key::{self, Keys, Shelf};
use crate::node::{Means, Node};
use crate::sandbox::{Sandboxes, blank};
use crate::{api, collection, memory, metrics, uplink};

const CONFIRM_PATIENCE: Duration = Duration::from_secs(5);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub async fn run(settings: &Settings, server: &ServerSettings, dev: bool) -> anyhow::Result<()> {
    let (home, address) = (&settings.home, server.api_addr);
    let tls = server.serving.tls.clone();
    let for_cluster = server.membership.iter().map(|it| it.address);
    for address in tls.iter().map(|tls| tls.address).chain([address]).chain(for_cluster) {
        ensure!(
            !dev || address.ip().is_loopback(),
            "--dev takes any key, so it is allowed only on loopback, not on {address}"
        );
    }
    host::require_root("running VMs")?;
    let _lock = match lock::try_take(home).with_context(|| format!("cannot use {}", home.root().display()))? {
        Attempt::Taken(lock) => lock,
        Attempt::HeldBy(pid) => {
            bail!("another aenv-server, process {pid}, already serves {}", home.root().display())
        }
    };
    let listener = Listener::plain(address)?;
    let (address, tls) = (listener.address(), tls.map(Listener::with_tls).transpose()?);
    tls.iter().for_each(|tls| tracing::info!("listening on https://{}", tls.address()));

    let is_member = server.membership.is_some();
    ensure!(
        !is_member || dev || server.api_key.is_some(),
        "the nodes of a cluster must all have the same API key; set AENV_API_KEY"
    );

    let node = Arc::new(open_node(settings, server).await?);
    let port = node.cluster.as_ref().zip(server.membership.as_ref());
    let port = port.map(|(ties, membership)| ties.trust.listen(membership.address)).transpose()?;
    let sandboxes = Sandboxes::open(node.clone(), &home.server()).await?;
    let scraped = (settings.clone(), sandboxes.clone());
    aenv_telemetry::listen(server.metrics_addr, move || {
        metrics::scrape(scraped.0.clone(), scraped.1.clone())
    })
    .await?;
    node.restock();
    memory::govern(node.clone(), sandboxes.clone());
    tokio::spawn(sandboxes.checkpoints.clone().delete_expired());
    if let Some(interval) = server.gc_interval {
        tokio::spawn(collection::on_schedule(settings.clone(), interval));
    }
    let for_blank = node.clone();
    tokio::spawn(async move {
        match blank::find_or_make(&for_blank, Shape::default()).await {
            Ok(id) => tracing::info!(%id, "the blank is ready"),
            Err(error) => {
                tracing::warn!(error = describe(&error), "no blank yet; the next create will try again")
            }
        }
    });

    let path = home.server().join("keys");
    let keys = Keys::open(
        own_key(settings, server, dev)?,
        if is_member { Shelf::Store(node.catalogue.clone()) } else { Shelf::File(path.clone()) },
    );
    let keys = Arc::new(keys.with_context(|| format!("cannot read the added keys in {}", path.display()))?);
    let clients_port = if is_member { GATEWAY_PORT } else { address.port() };
    let api::Routers { for_clients: router, for_cluster } =
        api::routers(settings, server, sandboxes.clone(), keys.clone(), clients_port)?;
    let member = OptionFuture::from(port.zip(for_cluster).map(|(listener, router)| {
        let part = cluster::take_part(sandboxes.clone(), keys, listener.address(), home.server());
        tokio::spawn(axum::serve(listener, router).into_future());
        tokio::spawn(part)
    }));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tracing::info!("listening on http://{address}");
    aenv_settings::announce_ready();
    let secure = OptionFuture::from(tls.map(|listener| {
        axum::serve(listener, router.clone().layer(axum::Extension(api::OverTls))).into_future()
    }));
    tokio::select! {
        Some(served) = secure => served?,
        served = axum::serve(listener, router) => served?,
        Some(error) = member => return Err(error?),
        () = node.given_up() => return Err(start_anew()),
        _ = interrupt.recv() => {}
        _ = terminate.recv() => if super::shutdown::is_host_stopping().await {
            tracing::info!("the host is shutting down; {}", sandboxes.pause_all().await);
        }
    }
    node.discard_spares().await;
    tracing::info!("stopped; sandboxes and aenv-blockd keep running until `aenv-server reset`");
    // As abruptly as a crash, which the next start must handle anyway.
    std::process::exit(0)
}

/// A server that starts ends whatever is void, so this one makes way for another in its own process.
fn start_anew() -> anyhow::Error {
    tracing::error!("this node was given up; its sandboxes end, and it starts anew");
    let mut arguments = std::env::args_os();
    // After an upgrade the running program is gone, and the one that took its name will do.
    let program = aenv_settings::sibling_program("aenv-server").unwrap_or_else(|_| "/proc/self/exe".into());
    let error = Command::new(program).arg0(arguments.next().unwrap_or_default()).args(arguments).exec();
    anyhow::Error::new(error).context("cannot start anew")
}

pub(super) async fn open_node(settings: &Settings, server: &ServerSettings) -> anyhow::Result<Node> {
    aenv_transport::allow_most_files()?;
    let guest_image = GuestImage::load(server)?;
    let (vmm, reason) = host::choose_vmm(server)?;
    tracing::info!("VMM: {}, because {reason}", vmm.identity());

    let store = Store::open(&settings.store).await?;
    // Running sandboxes must be adopted whether or not the store answers.
    if let Err(error) = store.check().await {
        tracing::warn!("{error}; no sandbox can be created until it answers");
    }
    let blockd = Client::new(settings);
    let cluster = OptionFuture::from(server.membership.clone().map(Ties::new)).await.transpose()?;
    if cluster.is_some() {
        // So that the sandboxes of a node that was given up do not run on for even a moment.
        _ = tokio::time::timeout(CONFIRM_PATIENCE, blockd.confirm()).await;
    }
    let status = blockd.status().await?;
    ensure!(
        status.store_url == settings.store,
        "the running aenv-blockd serves the store {}, not {}; `aenv-server reset` ends it",
        status.store_url,
        settings.store
    );
    if status.cache.bound_bytes != settings.cache_size {
        tracing::warn!(
            "the cache keeps its bound of {} bytes; `aenv-cache resize` changes it",
            status.cache.bound_bytes
        );
    }
    tracing::info!("disks: {}, because {}", status.front_end, status.front_end_reason);

    let slots = SlotPool::open(super::slots_folder(&settings.home)).await?;
    let uplink = uplink::open(&settings.home, &server.serving, slots.number()).await?;
    let me = Holder {
        node: status.node,
        boot: std::fs::read_to_string(BOOT_ID).context(BOOT_ID)?.trim().into(),
        place: Membership::node(status.node, settings.home.root()).place,
    };
    Ok(Node::new(
        Catalogue::new(store),
        me,
        (blockd, status.life),
        cluster,
        Means { vmm, slots, uplink, guest_image },
        server,
    ))
}

fn own_key(settings: &Settings, server: &ServerSettings, dev: bool) -> anyhow::Result<Option<String>> {
    if dev {
        tracing::info!("any API key is accepted");
        return Ok(None);
    }
    if let Some(key) = &server.api_key {
        tracing::info!("the API key is required; it is the one in the settings (AENV_API_KEY)");
        return Ok(Some(key.clone()));
    }
    let path = settings.home.api_key();
    let key = key::load_or_generate(&path).with_context(|| format!("cannot use {}", path.display()))?;
    tracing::info!("the API key is required; it is kept in {}", path.display());
    Ok(Some(key))
}
