//! Starts a daemon on what a crash has left, and holds it to the promises.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Child;

use aenv_blockd_client::{Error, MemorySource, Refusal, RefusalKind};
use aenv_registry_cache::audit::{Depth, fsck};
use aenv_registry_cache::format::Format;
use aenv_registry_cache::{LayerId, SnapshotId};
use serde_json::Value;

use crate::files::{self, Image};
use crate::node::Node;
use crate::work::{Device, Promises, Stage, Taken, capture_of, machine_of};

pub struct Crash {
    pub how: String,
    pub at: String,
    pub is_power_cut: bool,
    pub image: Image,
    pub promises: Promises,
}

/// Kills the daemon, and says which crash a failure was about.
struct Running<'a>(Child, &'a Crash);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
        if std::thread::panicking() {
            eprintln!("this was after {} at {}", self.1.how, self.1.at);
        }
    }
}

pub async fn recovery(node: &Node, crash: &Crash) {
    let Promises { owners, snapshots, is_pinned, is_scanned } = &crash.promises;
    files::restore(node.home(), &crash.image);
    if crash.is_power_cut {
        date_records_to_an_earlier_boot(node);
    }
    let mut daemon = Running(node.command().spawn().unwrap(), crash);
    node.await_serving(|| daemon.0.try_wait().unwrap().is_none()).await;
    let status = node.client.cache_status().await.unwrap();
    assert!(!is_pinned || status.pins.len() == 1, "a pin is lost");
    assert!(!crash.is_power_cut || status.daemon.attachments.is_empty(), "unsynced deltas are served");
    assert_cache_is_within(node, status.daemon.cache.bound_bytes);

    for (owner, devices) in owners.iter().filter(|_| can_take_over()) {
        let [disk, memory] = devices.each_ref().map(|device| read_checked(device).into());
        let id = SnapshotId::random();
        node.client.capture(capture_of(owner, id)).await.unwrap();
        node.client.await_durable(id).await.unwrap();
        assert_stored(node, id, &Taken { disk, memory, stage: Stage::Durable }).await;
    }
    for (&id, taken) in snapshots {
        let was_stored = crash.image.keys().any(|path| is_stored_at(path, id));
        assert!(was_stored || taken.stage != Stage::Durable, "{id} was called durable too soon");
        match node.attach("resumed", id, Some(MemorySource::Snapshot(id))).await {
            Ok(attached) => {
                let memory = attached.memory.unwrap();
                assert!(fs::read(&attached.disks[0]).unwrap() == *taken.disk, "{id} has another disk");
                assert!(fs::read(&memory.sink).unwrap() == *taken.memory, "{id} has other memory");
                assert!(memory.machine.unwrap().state == machine_of(id).state);
                node.client.await_durable(id).await.unwrap();
                assert_stored(node, id, taken).await;
            }
            Err(Error::Refused(Refusal { kind: RefusalKind::NotFound, .. }))
                if taken.stage == Stage::Unpromised => {}
            Err(error) => panic!("{id} was {:?}, and now: {error}", taken.stage),
        }
    }
    for (id, bytes) in is_scanned.then_some(&node.large).into_iter().chain([&node.small]) {
        let attached = node.attach("reader", *id, None).await.unwrap();
        assert!(fs::read(&attached.disks[0]).unwrap() == *bytes, "the cache gave wrong bytes");
    }
    let problems = fsck(node.registry().await.store(), Depth::Bytes).await.unwrap().problems;
    assert!(problems.is_empty(), "{problems:?}");
    daemon.0.kill().and_then(|()| daemon.0.wait()).unwrap();
    assert_cache_is_within(node, status.daemon.cache.bound_bytes);
}

fn is_stored_at(path: &std::path::Path, id: SnapshotId) -> bool {
    path.starts_with("store/snapshots") && path.ends_with(id.to_string())
}

/// Each block is as it was before the request in flight, or as that would leave it.
fn read_checked(Device { path, answered, asked }: &Device) -> Vec<u8> {
    let found = fs::read(path).unwrap();
    assert_eq!(found.len(), answered.len());
    for (number, block) in found.chunks(4096).enumerate() {
        let is_from = |bytes: &[u8]| *block == bytes[number * 4096..][..4096];
        assert!(is_from(answered) || is_from(asked), "block {number} of {} is wrong", path.display());
    }
    found
}

/// As a node with no cache finds it.
async fn assert_stored(node: &Node, id: SnapshotId, taken: &Taken) {
    let registry = node.registry().await;
    let read = async |size: u64, layers: &[LayerId]| {
        let mut bytes = vec![0; size as usize];
        registry.open_stack(layers).await.unwrap().read(0, &mut bytes).await.unwrap();
        bytes
    };
    let snapshot = registry.catalogue().snapshot(id).await.unwrap();
    let (disk, memory) = (&snapshot.disks[0], snapshot.memory.unwrap());
    assert!(read(disk.size, &disk.layers).await == *taken.disk, "{id} is stored with another disk");
    assert!(read(memory.size, &memory.layers).await == *taken.memory, "{id} is stored with other memory");
    assert!(registry.read_blob(memory.state).await.unwrap() == machine_of(id).state);
}

fn assert_cache_is_within(node: &Node, bound: u64) {
    let files = fs::read_dir(node.home().join("blockd/cache")).unwrap();
    let used: u64 = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.blocks() * 512)).sum();
    assert!(used <= bound, "the cache takes {used} bytes of {bound}");
}

fn date_records_to_an_earlier_boot(node: &Node) {
    for (folder, magic) in [("blockd/attachments", *b"AENVATCH"), ("blockd/captures", *b"AENVCAPT")] {
        let format = Format { name: folder, magic, version: 1 };
        for path in fs::read_dir(node.home().join(folder)).into_iter().flatten().map(|it| it.unwrap().path())
        {
            if let Ok(mut record) = format.read_file::<Value>(&path) {
                record["boot_id"] = "earlier".into();
                fs::write(path, format.seal_json(&record)).unwrap();
            }
        }
    }
}

/// Before Linux 6.9, devices do not outlast their daemon.
fn can_take_over() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge([6, 9])
}
