//! Between blockd, which trades chunks with other nodes, and the schedulers, which know who has what.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Sharing;
use aenv_blockd_client::protocol::{MAX_MESSAGE, SOURCES_SOCKET};
use aenv_cluster::{Schedulers, layer_number};
use aenv_registry_cache::{LayerId, MemberId, describe};
use aenv_settings::SocketPath;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::Ties;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(3);

/// The KiB that the cache has of each layer.
pub type Holdings = Arc<HashMap<u64, u32>>;

pub async fn serve(
    node: &Node,
    ties: &Ties,
    folder: PathBuf,
    holdings: watch::Sender<Holdings>,
) -> anyhow::Error {
    let bind = || {
        let path = SocketPath::new(&folder, SOURCES_SOCKET)?;
        path.clear().and_then(|()| UnixListener::bind(&path))
    };
    let mut listener = match bind() {
        Ok(listener) => listener,
        Err(error) => {
            return anyhow::Error::new(error).context(format!("cannot listen in {}", folder.display()));
        }
    };
    let accept = async {
        loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(answer(stream, ties.schedulers.clone(), node.deeds.node()));
        }
    };
    let (address, credentials) = (ties.settings.peer_address, ties.settings.cluster.credentials.clone());
    tokio::select! {
        never = keep_sharing(node, Sharing { address, credentials, directory: folder }, holdings) => match never {},
        never = accept => never,
    }
}

async fn keep_sharing(node: &Node, sharing: Sharing, holdings: watch::Sender<Holdings>) -> Infallible {
    let mut has_warned = false;
    loop {
        match node.blockd.share(sharing.clone()).await {
            Ok(held) => {
                let kib = |bytes: u64| (bytes >> 10).try_into().unwrap_or(u32::MAX);
                let held = held.iter().map(|it| (layer_number(it.layer), kib(it.cached_bytes)));
                holdings.send_replace(Arc::new(held.collect()));
                has_warned = false;
            }
            Err(_) if std::mem::replace(&mut has_warned, true) => {}
            Err(error) => tracing::warn!(error = describe(&error), "all chunks come from the store for now"),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn answer(mut stream: UnixStream, schedulers: Schedulers, me: MemberId) -> io::Result<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_MESSAGE)).read_until(b'\n', &mut line).await?;
    let layers: Vec<LayerId> = serde_json::from_slice(&line)?;
    let sources = schedulers.sources(me, &layers).await.unwrap_or_else(|_| vec![Vec::new(); layers.len()]);
    stream.write_all(format!("{}\n", serde_json::json!(sources)).as_bytes()).await
}
