//! Crashes a real blockd at every point at which it changes or syncs a file, and checks what the next one finds.
//!
//! The daemon does one scripted piece of work under `ptrace`, with its cache, deltas, records and a folder store in
//! one folder. Before each such system call the files are recorded, with what has been synced of them and what
//! the script has been promised so far. Each point then gives the folders that a crash there could leave. Each of
//! those is put in place, and an ordinary daemon is started on it.
//!
//! A seeded sample of them is checked. `AENV_TEST_STEPS` sets its size, and `AENV_TEST_SEEDS` the number of random
//! power cuts at each point.

mod check;
mod files;
mod node;
mod trace;
mod work;

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_registry_cache::SnapshotId;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::check::Crash;
use crate::files::{Files, Image};
use crate::node::Node;
use crate::work::Promises;

const SAMPLE: usize = 30;

/// The moment before a system call.
struct Point {
    call: String,
    files: Files,
    promises: Promises,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to serve devices"]
async fn every_promise_holds_wherever_blockd_dies_or_the_power_is_cut() {
    let node = Node::new().await;
    let points = record(&node).await;
    for (call, folder) in [
        ("pwrite", "blockd/cache"),
        ("unlink", "blockd/cache"),
        ("pwrite", "blockd/deltas"),
        ("fallocate", "blockd/deltas"),
        ("sync", "blockd/deltas"),
        ("rename", "blockd/attachments"),
        ("sync", "blockd/captures"),
        ("unlink", "blockd/captures"),
        ("sync", "store/packs"),
        ("write", "store/snapshots"),
    ] {
        let was_made = points.iter().any(|point| point.call.starts_with(call) && point.call.contains(folder));
        assert!(was_made, "the work never made a {call} in {folder}");
    }

    let setting = |name| std::env::var(name).ok().map(|count| count.parse::<usize>().unwrap());
    let mut crashes = crashes(&points, setting("AENV_TEST_SEEDS").unwrap_or(1) as u64);
    let possible = crashes.len();
    crashes.shuffle(&mut StdRng::seed_from_u64(0));
    crashes.truncate(setting("AENV_TEST_STEPS").unwrap_or(SAMPLE));
    println!("{} points give {possible} distinct crashes", points.len());
    for (number, crash) in (1..).zip(&crashes) {
        check::recovery(&node, crash).await;
        if number % 50 == 0 || number == crashes.len() {
            println!("{number} have been checked");
        }
    }
}

async fn record(node: &Node) -> Vec<Point> {
    let promises = Arc::new(Mutex::new(Promises::default()));
    let (command, root, promised) = (node.command(), node.home().to_owned(), promises.clone());
    let tracer = std::thread::spawn(move || {
        let (mut files, mut points) = (Files::read(&root), Vec::new());
        trace::run(command, &root, |call, make| {
            files.assert_unchanged(&root, &call.description);
            let promises = promised.lock().clone();
            points.push(Point { call: call.description.clone(), files: files.clone(), promises });
            if make() {
                files.update(&root, call);
            }
        });
        assert!(files.now() == Files::read(&root).now(), "a system call that is not counted wrote to a file");
        points.push(Point { call: "the end".into(), files, promises: promised.lock().clone() });
        points
    });
    node.await_serving(|| !tracer.is_finished()).await;
    work::run(node, &promises).await;
    node.client.exit().await.unwrap();
    tracer.join().unwrap()
}

/// Leaves out those that are the same as the one before.
fn crashes(points: &[Point], seeds: u64) -> Vec<Crash> {
    let (mut crashes, mut synced) = (Vec::<Crash>::new(), BTreeSet::new());
    for (number, Point { call, files, promises }) in points.iter().enumerate() {
        let only_synced = files.after_power_cut(&mut || false);
        synced.extend(only_synced.keys().filter_map(|path| {
            path.strip_prefix("blockd/captures")
                .ok()?
                .to_str()?
                .strip_suffix(".synced")?
                .parse::<SnapshotId>()
                .ok()
        }));
        let mut images: Vec<(String, Image, bool)> = vec![("death".into(), files.now(), false)];
        let half_written = points.get(number + 1).and_then(|next| files.halfway_to(&next.files));
        images.extend(half_written.map(|image| ("death halfway".into(), image, false)));
        images.push(("a power cut that loses all it may".into(), only_synced, true));
        for seed in 0..seeds {
            let mut random = StdRng::seed_from_u64(seed << 32 | number as u64);
            let share = [0.5, 0.9, 0.98][random.random_range(0..3)];
            let image = files.after_power_cut(&mut || random.random_bool(share));
            images.push((format!("power cut {seed}"), image, true));
        }
        for (how, image, is_power_cut) in images {
            let promises = if is_power_cut { promises.after_power_cut(&synced) } else { promises.clone() };
            let earlier = crashes.iter().rfind(|crash| crash.how == how);
            if earlier.is_none_or(|earlier| earlier.image != image || earlier.promises != promises) {
                crashes.push(Crash {
                    how,
                    at: format!("point {number}, {call}"),
                    is_power_cut,
                    image,
                    promises,
                });
            }
        }
    }
    assert!(!synced.is_empty(), "no capture's marker was ever sure to outlast a power cut");
    crashes
}
