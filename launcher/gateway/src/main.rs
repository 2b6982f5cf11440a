//! `aenv-gateway`: one address for a whole cluster.
//!
//! It holds nothing that it cannot ask for again, so any number can stand behind a load balancer, and it never touches
//! the store. Nodes do all the work and check every key; the gateway only finds the right ones.
//!
//! `dispatch` says what kind of request it has. `sandbox` finds the node of one that exists, and `create` one for a new
//! one. `lists`, `jobs` and `cache` ask all nodes and merge the answers. `call` carries a request to a node.

mod cache;
mod call;
mod create;
mod dispatch;
mod failure;
mod gateway;
mod gather;
mod jobs;
mod keys;
mod lists;
mod metrics;
mod nodes;
mod sandbox;

use std::process::ExitCode;

use aenv_settings::GatewayArgs;
use aenv_transport::Listener;
use axum::{Extension, Router};
use clap::Parser;
use futures::future::OptionFuture;

use call::OverTls;
use gateway::Gateway;

/// Serves a whole cluster's API and sandboxes at one address. Run as many as you like.
#[derive(Parser)]
#[command(name = "aenv-gateway", version)]
struct Cli {
    #[command(flatten)]
    settings: GatewayArgs,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    match run(cli).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-gateway: {}", aenv_registry_cache::describe(&*error));
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    let settings = cli.settings.resolve()?;
    aenv_telemetry::init_logging("info", settings.log_format);
    aenv_transport::allow_most_files()?;
    let gateway = Gateway::start(&settings.cluster).await?;
    let router = Router::new().fallback(dispatch::serve).with_state(gateway.clone());
    aenv_telemetry::listen(settings.metrics_addr, move || std::future::ready(metrics::scrape(&gateway)))
        .await?;
    let (plain, secure) =
        (Listener::plain(settings.address)?, settings.tls.map(Listener::with_tls).transpose()?);
    tracing::info!("listening on http://{}", plain.address());
    let secure = OptionFuture::from(secure.map(|listener| {
        tracing::info!("listening on https://{}", listener.address());
        axum::serve(listener, router.clone().layer(Extension(OverTls))).into_future()
    }));
    Ok(tokio::select! {
        Some(served) = secure => served,
        served = axum::serve(plain, router) => served,
        told = aenv_transport::told_to_end() => told,
    }?)
}
