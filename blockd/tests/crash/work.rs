//! The work that is crashed, and what it has been promised at each moment.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::cache::{Action, Job};
use aenv_blockd_client::{Capture, MachineState, MemoryCapture, MemorySource};
use aenv_registry_cache::{RunConfig, SnapshotId};
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::node::{DISK_SIZE, Node, noise};

const MEMORY_SIZE: usize = 64 << 10;
const SMALL_CACHE: u64 = 2 << 20;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Promises {
    /// Each owner's disk and memory sink.
    pub owners: BTreeMap<&'static str, [Device; 2]>,
    pub snapshots: BTreeMap<SnapshotId, Taken>,
    pub is_pinned: bool,
    /// Whether the cache may hold any of the large image.
    pub is_scanned: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Device {
    pub path: PathBuf,
    pub answered: Arc<Vec<u8>>,
    /// With the request that has not been answered, if there is one.
    pub asked: Arc<Vec<u8>>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Taken {
    pub disk: Arc<Vec<u8>>,
    pub memory: Arc<Vec<u8>>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It is whole or absent.
    Unpromised,
    Captured,
    Durable,
}

impl Promises {
    /// `synced` are the captures whose marker has been on the disk.
    pub fn after_power_cut(&self, synced: &BTreeSet<SnapshotId>) -> Self {
        let mut snapshots = self.snapshots.clone();
        for (id, taken) in &mut snapshots {
            if taken.stage == Stage::Captured && !synced.contains(id) {
                taken.stage = Stage::Unpromised;
            }
        }
        Self { snapshots, is_scanned: self.is_scanned, ..Self::default() }
    }
}

struct Work<'a> {
    node: &'a Node,
    promises: &'a Mutex<Promises>,
    random: StdRng,
}

pub async fn run(node: &Node, promises: &Mutex<Promises>) {
    let (mut work, client) = (Work { node, promises, random: StdRng::seed_from_u64(1) }, &node.client);
    work.attach("parent", None).await;
    work.write("parent");
    let first = work.capture("parent").await;
    // A fork from deltas, which are stored and let go under both.
    work.attach("child", Some(first)).await;
    work.write("child");
    work.write("parent");
    let second = work.capture("parent").await;
    work.await_marker(second).await;
    work.make_durable(first).await;
    let unwanted = work.capture("child").await;
    work.await_marker(unwanted).await;
    work.set_stage(unwanted, Stage::Unpromised);
    client.release(unwanted).await.unwrap();
    work.make_durable(second).await;
    work.detach("child").await;

    // The fourth layer makes a merge due.
    let mut last = second;
    for _ in 0..2 {
        work.write("parent");
        last = work.capture("parent").await;
    }
    work.detach("parent").await;
    work.make_durable(last).await;

    work.job(Action::Pin).await;
    promises.lock().is_pinned = true;
    client.resize_cache(SMALL_CACHE).await.unwrap();
    promises.lock().is_scanned = true;
    let scanned = node.attach("scan", node.large.0, None).await.unwrap();
    assert!(fs::read(&scanned.disks[0]).unwrap() == node.large.1);
    client.detach("scan").await.unwrap();
    promises.lock().is_pinned = false;
    work.job(Action::Unpin).await;
    work.job(Action::Evict).await;
    while fs::read_dir(node.home().join("blockd/deltas")).unwrap().next().is_some() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The state of a snapshot's VMM is its ID, many times.
pub fn machine_of(id: SnapshotId) -> MachineState {
    MachineState { state: id.0.repeat(300), description: "a test's".into() }
}

pub fn capture_of(owner: &str, id: SnapshotId) -> Capture {
    let memory = Some(MemoryCapture { machine: machine_of(id), from_process: None });
    let (owner, config) = (owner.into(), RunConfig::default());
    Capture { owner, id, parent: None, config, memory, is_clean: false, checkpoint: None }
}

impl Work<'_> {
    async fn attach(&self, owner: &'static str, from: Option<SnapshotId>) {
        let memory = from.map_or(MemorySource::Zeros { size: MEMORY_SIZE as u64 }, MemorySource::Snapshot);
        let attached =
            self.node.attach(owner, from.unwrap_or(self.node.small.0), Some(memory)).await.unwrap();
        let mut promises = self.promises.lock();
        let (disk, memory) = match from.map(|id| &promises.snapshots[&id]) {
            Some(taken) => (taken.disk.clone(), taken.memory.clone()),
            None => (self.node.small.1.clone().into(), vec![0; MEMORY_SIZE].into()),
        };
        let devices = [(attached.disks[0].clone(), disk), (attached.memory.unwrap().sink, memory)];
        let devices = devices.map(|(path, bytes)| Device { path, answered: bytes.clone(), asked: bytes });
        promises.owners.insert(owner, devices);
    }

    async fn detach(&self, owner: &str) {
        self.promises.lock().owners.remove(owner);
        self.node.client.detach(owner).await.unwrap();
    }

    /// New blocks, an overwrite that is not aligned, a discard and a write into that; then pages of memory.
    fn write(&mut self, owner: &str) {
        let start = self.random.random_range(0..DISK_SIZE / 4096 - 8) * 4096;
        let page = self.random.random_range(0..MEMORY_SIZE / 4096 - 2) * 4096;
        for (device, offset, length, is_discard) in [
            (0, start, 4 * 4096, false),
            (0, start + 9000, 13_000, false),
            (0, start + 4096, 2 * 4096, true),
            (0, start + 4096, 4096, false),
            (1, page, 2 * 4096, false),
        ] {
            let bytes = if is_discard { vec![0; length] } else { noise(self.random.random(), length) };
            let path = self.change(owner, device, |device| {
                Arc::make_mut(&mut device.asked)[offset..][..length].copy_from_slice(&bytes);
            });
            let file = File::options().write(true).open(path).unwrap();
            if is_discard {
                let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                fallocate(&file, punch, offset as i64, length as i64).unwrap();
            } else {
                file.write_all_at(&bytes, offset as u64).unwrap();
            }
            self.change(owner, device, |device| device.answered = device.asked.clone());
        }
    }

    fn change(&self, owner: &str, device: usize, change: impl FnOnce(&mut Device)) -> PathBuf {
        let mut promises = self.promises.lock();
        let device = &mut promises.owners.get_mut(owner).unwrap()[device];
        change(device);
        device.path.clone()
    }

    async fn capture(&mut self, owner: &str) -> SnapshotId {
        let id = SnapshotId(self.random.random());
        let [disk, memory] = self.promises.lock().owners[owner].clone().map(|device| device.answered);
        self.promises.lock().snapshots.insert(id, Taken { disk, memory, stage: Stage::Unpromised });
        self.node.client.capture(capture_of(owner, id)).await.unwrap();
        self.set_stage(id, Stage::Captured);
        id
    }

    async fn await_marker(&self, id: SnapshotId) {
        let record = self.node.home().join(format!("blockd/captures/{id}"));
        while record.exists() && !record.with_extension("synced").exists() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn make_durable(&self, id: SnapshotId) {
        self.node.client.await_durable(id).await.unwrap();
        self.set_stage(id, Stage::Durable);
    }

    fn set_stage(&self, id: SnapshotId, stage: Stage) {
        self.promises.lock().snapshots.get_mut(&id).unwrap().stage = stage;
    }

    async fn job(&self, action: Action) {
        let job = Job { action, names: vec!["small".into()], prefixes: Vec::new(), bytes_per_second: None };
        assert_eq!(self.node.client.run_job(job, drop).await.unwrap().progress.done, 1);
    }
}
