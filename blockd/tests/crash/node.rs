//! A home with its store inside it, and its daemons.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use aenv_blockd_client::{Attach, Attached, Client, Error, MemorySource, OnFault};
use aenv_registry_cache::{Disk, Registry, RunConfig, Snapshot, SnapshotId, Store};
use aenv_settings::SettingsArgs;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

pub const DISK_SIZE: usize = 256 << 10;
/// More than the cache holds once it has been made small.
const LARGE_SIZE: usize = 2560 << 10;

pub struct Node {
    home: TempDir,
    pub client: Client,
    /// Two images, and what their disks hold.
    pub small: (SnapshotId, Vec<u8>),
    pub large: (SnapshotId, Vec<u8>),
}

impl Node {
    pub async fn new() -> Self {
        // In memory, where syncs cost nothing and no inode number comes twice.
        let home = tempfile::Builder::new().prefix("aenv-crash-").tempdir_in("/dev/shm").unwrap();
        let arguments = SettingsArgs {
            config: Some("/dev/null".into()),
            home: Some(home.path().into()),
            store: Some(store_url(home.path())),
            ..SettingsArgs::default()
        };
        let client = Client::without_starting(&arguments.resolve().unwrap());
        let registry = Registry::new(Store::open(&store_url(home.path())).await.unwrap(), None);
        let image = async |name: &str, bytes: Vec<u8>| {
            let mut writer = registry.layer_writer(bytes.len() as u64, None);
            let (layer, _) =
                tokio::task::block_in_place(|| writer.write(0, &bytes).and_then(|()| writer.finish()))
                    .unwrap();
            let disk = Disk { size: bytes.len() as u64, layers: vec![layer.id()] };
            let image = Snapshot::image(disk, RunConfig::default());
            (registry.publish(&name.parse().unwrap(), image).await.unwrap().id, bytes)
        };
        let small = image("small", noise(1, DISK_SIZE)).await;
        let large = image("large", noise(2, LARGE_SIZE)).await;
        Self { home, client, small, large }
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-blockd"));
        command.env("AENV_CONFIG", "/dev/null").env("AENV_HOME", self.home());
        command.env("AENV_STORE", store_url(self.home())).env("AENV_CACHE_SIZE", "8MiB");
        // The writes of ublk go through io_uring, which ptrace does not see.
        command.env("AENV_FRONT_END", "fuse").env("AENV_STALL_SECONDS", "5").env("AENV_LOG", "error");
        command.stdout(Stdio::null());
        command
    }

    /// What another node would see.
    pub async fn registry(&self) -> Registry {
        Registry::new(Store::open(&store_url(self.home())).await.unwrap(), None)
    }

    pub async fn await_serving(&self, mut lives: impl FnMut() -> bool) {
        while self.client.status().await.is_err() {
            assert!(lives(), "blockd does not start");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub async fn attach(
        &self,
        owner: &str,
        disks: SnapshotId,
        memory: Option<MemorySource>,
    ) -> Result<Attached, Error> {
        let (owner, disks, more_disks) = (owner.into(), Some(disks), Vec::new());
        self.client
            .attach(Attach {
                owner,
                disks,
                more_disks,
                writable: true,
                memory,
                is_template: false,
                on_fault: OnFault::Fail,
            })
            .await
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.command().arg("reset").status().ok();
    }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

fn store_url(home: &Path) -> String {
    format!("file://{}/store", home.display())
}
