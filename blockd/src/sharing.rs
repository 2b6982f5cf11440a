//! This node among its peers: the port on which it gives chunks, and the socket on which it learns who has them.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_blockd_client::protocol::SOURCES_SOCKET;
use aenv_blockd_client::{Holding, Sharing};
use aenv_registry_cache::peers::{Cluster, Connection, Patience};
use aenv_registry_cache::{LayerId, Registry};
use aenv_settings::SocketPath;
use aenv_transport::{Listener, Trust};
use axum::serve::Listener as _;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::{JoinHandle, JoinSet};

use crate::daemon::Daemon;
use crate::error::Result;

/// Room for three long host names for each layer.
const ANSWER_BYTES_PER_LAYER: u64 = 1024;

/// The sharing that is in force.
pub struct Shared {
    sharing: Sharing,
    serving: JoinHandle<()>,
}

impl Daemon {
    pub async fn share(&self, sharing: Sharing) -> Result<Vec<Holding>> {
        self.apply_sharing(sharing).await?;
        let holdings = self.registry.with_cache(|cache| Ok(cache.holdings())).await?;
        Ok(holdings.into_iter().map(|(layer, cached_bytes)| Holding { layer, cached_bytes }).collect())
    }

    /// After a failure, nothing is shared.
    async fn apply_sharing(&self, sharing: Sharing) -> Result<()> {
        let mut shared = self.shared.lock().await;
        if let Some(Shared { serving, .. }) = shared.take_if(|shared| shared.sharing != sharing) {
            self.registry.stop_sharing();
            serving.abort();
            // Its port is free only then.
            let _ = serving.await;
        }
        if let (None, Some(address)) = (&*shared, sharing.address) {
            *shared = Some(self.begin_sharing(address, sharing)?);
        }
        Ok(())
    }

    fn begin_sharing(&self, address: SocketAddr, sharing: Sharing) -> Result<Shared> {
        let trust = Trust::load(&sharing.credentials)?;
        let listener = trust.listen(address)?;
        tracing::info!(address = %listener.address(), "chunks are shared with peers");
        let cluster = Neighbours { trust, directory: sharing.directory.clone() };
        self.registry.share(Arc::new(cluster), Patience::default());
        Ok(Shared { sharing, serving: tokio::spawn(serve(self.registry.clone(), listener)) })
    }
}

/// Its connections end with it.
async fn serve(registry: Registry, mut listener: Listener) {
    let mut connections = JoinSet::new();
    loop {
        let ((stream, _), registry) = (listener.accept().await, registry.clone());
        while connections.try_join_next().is_some() {}
        connections.spawn(async move { registry.serve_peer(Box::new(stream)).await });
    }
}

struct Neighbours {
    trust: Trust,
    directory: PathBuf,
}

#[async_trait::async_trait]
impl Cluster for Neighbours {
    fn secret(&self) -> &str {
        self.trust.secret()
    }

    fn accepts(&self, secret: &[u8]) -> bool {
        self.trust.accepts(secret)
    }

    async fn connect(&self, address: &str) -> io::Result<Box<dyn Connection>> {
        Ok(Box::new(self.trust.connect(address).await?))
    }

    async fn sources(&self, layers: &[LayerId]) -> io::Result<Vec<Vec<String>>> {
        let mut stream = UnixStream::connect(&SocketPath::new(&self.directory, SOURCES_SOCKET)?).await?;
        let (mut question, mut answer) = (serde_json::to_vec(layers)?, Vec::new());
        question.push(b'\n');
        stream.write_all(&question).await?;
        let longest = ANSWER_BYTES_PER_LAYER * layers.len() as u64;
        BufReader::new(stream.take(longest)).read_until(b'\n', &mut answer).await?;
        Ok(serde_json::from_slice(&answer)?)
    }
}
