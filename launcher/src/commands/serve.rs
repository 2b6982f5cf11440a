//! `aenv-server`: serving.

use std::sync::Arc;

use aenv_assets::Assets;
use aenv_blockd_client::Client;
use aenv_registry_cache::gc::Membership;
use aenv_registry_cache::{Catalogue, Holder, Store, describe};
use aenv_settings::{ServerSettings, Settings};
use aenv_transport::Listener;
use aenv_vmm::{Shape, SlotPool};
use anyhow::{Context, bail, ensure};
use futures::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::lock::{self, Attempt};
use crate::host::{self, GuestImage};
use crate::key::{self, Keys};
use crate::node::{Means, Node};
use crate::sandbox::{Sandboxes, blank};
use crate::{api, collection, memory, uplink};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub async fn run(settings: &Settings, server: &ServerSettings, dev: bool) -> anyhow::Result<()> {
    let (home, address) = (&settings.home, server.api_addr);
    let tls = server.serving.tls.clone();
    for address in tls.iter().map(|tls| tls.address).chain([address]) {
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

    let node = Arc::new(open_node(settings, server).await?);
    let sandboxes = Sandboxes::open(node.clone(), &home.server()).await?;
    tokio::spawn(memory::govern(node.clone(), sandboxes.clone()));
    tokio::spawn(sandboxes.checkpoints.clone().delete_expired());
    if let Some(interval) = server.gc_interval {
        tokio::spawn(collection::on_schedule(settings.clone(), interval));
    }
    tokio::spawn(async move {
        match blank::find_or_make(&node, Shape::default()).await {
            Ok(id) => tracing::info!(%id, "the blank is ready"),
            Err(error) => {
                tracing::warn!(error = describe(&error), "no blank yet; the next create will try again")
            }
        }
    });

    let path = home.server().join("keys");
    let keys = Keys::open(own_key(settings, server, dev)?, path.clone());
    let keys = keys.with_context(|| format!("cannot read the added keys in {}", path.display()))?;
    let router = api::router(settings, server, sandboxes.clone(), keys, address.port())?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tracing::info!("listening on http://{address}");
    let secure =
        OptionFuture::from(tls.map(|listener| {
            axum::serve(listener, router.clone().layer(axum::Extension(api::OverTls))).into_future()
        }));
    tokio::select! {
        Some(served) = secure => served?,
        served = axum::serve(listener, router) => served?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => if super::shutdown::is_host_stopping().await {
            tracing::info!("the host is shutting down; {}", sandboxes.pause_all().await);
        }
    }
    tracing::info!("stopped; sandboxes and aenv-blockd keep running until `aenv-server reset`");
    // As abruptly as a crash, which the next start must handle anyway.
    std::process::exit(0)
}

pub(super) async fn open_node(settings: &Settings, server: &ServerSettings) -> anyhow::Result<Node> {
    // Each sandbox and each open stream is a few files.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let guest_image = GuestImage::load(&Assets::new(&server.assets))?;
    let (vmm, reason) = host::choose_vmm(server)?;
    tracing::info!("VMM: {}, because {reason}", vmm.identity());

    let store = Store::open(&settings.store).await?;
    // Running sandboxes must be adopted whether or not the store answers.
    if let Err(error) = store.check().await {
        tracing::warn!("{error}; no sandbox can be created until it answers");
    }
    let blockd = Client::new(settings);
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
    Ok(Node::new(Catalogue::new(store), me, blockd, Means { vmm, slots, uplink, guest_image }, server))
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
