//! Making an image of an attached disk, through a real daemon.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use aenv_blockd_client::{Client, Error};
use aenv_registry_cache::{Disk, Registry, RunConfig, Snapshot, Store};
use aenv_settings::SettingsArgs;
use tempfile::TempDir;

struct Node {
    daemon: Child,
    home: TempDir,
    client: Client,
    registry: Registry,
    image: Snapshot,
}

impl Node {
    async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let arguments = SettingsArgs {
            config: Some("/dev/null".into()),
            home: Some(home.path().into()),
            store: Some(store_url(home.path())),
            ..SettingsArgs::default()
        };
        let client = Client::without_starting(&arguments.resolve().unwrap());
        let registry = Registry::new(Store::open(&store_url(home.path())).await.unwrap(), None);
        let config = RunConfig { user: Some("builder".into()), ..RunConfig::default() };
        let image = Snapshot::image(Disk { size: 1 << 20, layers: Vec::new() }, config);
        registry.catalogue().put_snapshot(&image).await.unwrap();

        let node = Self { daemon: blockd(home.path()).spawn().unwrap(), home, client, registry, image };
        let serving = async {
            while node.client.status().await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), serving).await.expect("blockd starts");
        node
    }

    async fn attach_and_write(&self) -> PathBuf {
        let path = self.client.attach_image(self.image.id, true).await.unwrap();
        File::options().write(true).open(&path).unwrap().write_all_at(b"hello", 5000).unwrap();
        path
    }

    async fn commit(&self, path: &Path) -> Result<(), Error> {
        self.client.commit_image(path, &"new".parse().unwrap(), &self.registry.catalogue()).await.map(drop)
    }

    async fn assert_commits(&self, path: &Path) {
        self.commit(path).await.unwrap();
        let new = self.registry.catalogue().resolve("new").await.unwrap();
        assert_eq!((new.parent, &new.config, new.memory), (Some(self.image.id), &self.image.config, None));
        let (stack, mut found) = (self.registry.open_stack(&new.disks[0].layers).await.unwrap(), [0; 5]);
        stack.read(5000, &mut found).await.unwrap();
        assert_eq!(found, *b"hello");
        assert!(self.client.status().await.unwrap().attachments.is_empty());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        blockd(self.home.path()).arg("reset").status().ok();
        self.daemon.kill().and_then(|()| self.daemon.wait()).ok();
    }
}

struct LoopDevice(String);

impl LoopDevice {
    fn over(path: &Path) -> Self {
        let output = Command::new("losetup").args(["--find", "--show"]).arg(path).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Self(String::from_utf8(output.stdout).unwrap().trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        Command::new("losetup").args(["--detach", &self.0]).status().ok();
    }
}

fn store_url(home: &Path) -> String {
    format!("file://{}/store", home.display())
}

fn blockd(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-blockd"));
    command.env("AENV_CONFIG", "/dev/null").env("AENV_HOME", home).env("AENV_STORE", store_url(home));
    command.env("AWS_EC2_METADATA_DISABLED", "true").stderr(Stdio::null());
    command
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to serve devices"]
async fn a_commit_that_fails_loses_nothing_and_can_be_repeated() {
    let node = Node::start().await;
    let (path, obstacle) = (node.attach_and_write().await, node.home.path().join("store/packs"));
    fs::write(&obstacle, "not a folder").unwrap();
    assert!(matches!(node.commit(&path).await, Err(Error::Refused(_))));
    assert!(node.registry.catalogue().resolve("new").await.is_err());
    assert!(node.client.status().await.unwrap().pending_snapshots.is_empty());

    fs::remove_file(&obstacle).unwrap();
    node.assert_commits(&path).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to serve devices"]
async fn a_disk_that_is_read_only_or_in_use_is_refused() {
    let node = Node::start().await;
    let read_only = node.client.attach_image(node.image.id, false).await.unwrap();
    assert!(matches!(node.commit(&read_only).await, Err(Error::ReadOnly(_))));
    node.client.detach_image(&read_only).await.unwrap();

    let path = node.attach_and_write().await;
    let device = LoopDevice::over(&path);
    assert!(matches!(node.commit(&path).await, Err(Error::InUse { by, .. }) if by.ends_with(&device.0)));
}
