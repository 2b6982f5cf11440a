//! A real `docker-registry` on loopback. It serves its files unchecked, so changing them makes it lie.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aenv_oci::{Client, Digest, Hasher, Repository, Settings};
use aenv_registry_cache::Origin;
use oci_spec::image::Descriptor;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::process::{Child, Command};

pub struct Server {
    /// Before the folder, so that it is ended first.
    _process: Child,
    folder: TempDir,
    host: String,
    sent: Arc<AtomicU64>,
}

impl Server {
    /// The registry listens on a unix socket, behind a relay that counts what it sends.
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (socket, config) = (folder.path().join("socket"), folder.path().join("config.yml"));
        let settings = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": folder.path() } },
            "http": { "net": "unix", "addr": socket },
        });
        fs::write(&config, settings.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(config).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().expect("docker-registry is installed");
        let listening = async {
            while UnixStream::connect(&socket).await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), listening).await.expect("docker-registry starts");

        let (listener, sent) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<AtomicU64>::default());
        let server = Self {
            _process: process,
            folder,
            host: listener.local_addr().unwrap().to_string(),
            sent: sent.clone(),
        };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, socket.clone(), sent.clone()));
            }
        });
        server
    }

    pub fn origin(&self, repository: &str) -> Origin {
        Origin {
            reference: format!("{}/{repository}", self.host).parse().unwrap(),
            settings: Settings::default(),
        }
    }

    pub fn repository(&self, repository: &str) -> Repository {
        Client::default().repository(&self.origin(repository).reference)
    }

    pub fn bytes_sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub async fn push(&self, repository: &str, blob: &[u8]) -> Descriptor {
        let layer = descriptor(blob, &[]);
        self.repository(repository).push_blob(layer.digest(), blob.to_vec().into()).await.unwrap();
        layer
    }

    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        let hex = digest.digest();
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}

/// A native layer's descriptor, with more annotations or other values.
pub fn descriptor(blob: &[u8], more: &[(&str, &str)]) -> Descriptor {
    let (digest, size) = (Hasher::digest(blob), blob.len().to_string());
    let own = [("blob-digest", digest.as_ref()), ("blob-size", size.as_str())];
    let annotations: serde_json::Map<_, _> = (own.iter().chain(more))
        .map(|(key, value)| (format!("containerd.io/snapshot/overlaybd/{key}"), json!(value)))
        .collect();
    let kind = "application/vnd.oci.image.layer.v1.tar";
    let layer =
        json!({ "mediaType": kind, "digest": digest, "size": blob.len(), "annotations": annotations });
    serde_json::from_value(layer).unwrap()
}

async fn relay(mut client: TcpStream, socket: PathBuf, sent: Arc<AtomicU64>) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    let mut server = UnixStream::connect(socket).await?;
    let ((mut requests, mut to_client), (mut answers, mut to_server)) = (client.split(), server.split());
    let answer = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = answers.read(&mut buffer).await? {
            sent.fetch_add(count as u64, Relaxed);
            to_client.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = tokio::io::copy(&mut requests, &mut to_server) => ended.map(drop),
        ended = answer => ended,
    }
}
