//! Resizing, pinning, evicting and warming.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_registry_cache::cache::{ControlError, Target};
use aenv_registry_cache::prefetch::{Extent, Pace};
use aenv_registry_cache::{Disk, RunConfig, Snapshot};
use tokio::sync::Semaphore;

use super::cache::{cached, disk_use, scan};
use super::tap::{Answer, Tap, eventually};
use super::*;

fn target(name: &str, layers: &[LayerId]) -> Target {
    let snapshot = Snapshot::image(Disk { size: DISK_SIZE, layers: layers.to_vec() }, RunConfig::default());
    Target { name: format!("{name}:default"), snapshot }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_bound_keeps_what_fits_and_lasts_until_the_setting_changes() {
    let (site, data) = (Site::new(), noise(1, 24 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let open = async |setting: usize| {
        let node = site.node(Some(setting * MIB)).await;
        (node.open_stack(&[layer]).await.unwrap(), node.cache().unwrap().bound() as usize / MIB, node)
    };
    // Its segments are larger than the whole of the smallest bound below.
    let (stack, _, node) = open(2048).await;
    scan(&stack, &data, 0..24).await;
    node.cache().unwrap().resize(32 << 20).unwrap();
    assert_eq!(cached(&stack, 0..24), 24);
    assert!(matches!(node.cache().unwrap().resize(1000), Err(ControlError::Bound(1000))));

    for (setting, bound, kept) in [(2048, 32, 24..25), (64, 64, 24..25), (8, 8, 6..8), (16, 16, 6..8)] {
        let (stack, found, _) = open(setting).await;
        assert_eq!(found, bound);
        assert!(kept.contains(&cached(&stack, 0..24)), "{} MiB at {setting}", cached(&stack, 0..24));
        assert!(disk_use(&site) <= bound * MIB);
    }
    let (stack, _, node) = open(16).await;
    node.cache().unwrap().resize(40 << 20).unwrap();
    scan(&stack, &data, 0..24).await;
    assert_eq!(cached(&stack, 0..24), 24);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_outlasts_everything_but_its_unpin_and_is_refused_past_the_bound() {
    let (site, data, pace) = (Site::new(), noise(2, 60 * MIB), Pace::default());
    let mut layers = Vec::new();
    for part in [0..6, 6..8, 8..10, 10..60] {
        layers.push(site.write(part.start * MIB, &data[part.start * MIB..part.end * MIB]).await.0);
    }
    let [one, two] = [("one", 1), ("two", 2)].map(|(name, own)| target(name, &[layers[0], layers[own]]));
    let node = site.node(Some(16 * MIB)).await;
    scan(&node.open_stack(&layers).await.unwrap(), &data, 3..9).await;
    for image in [&one, &two, &one] {
        node.pin(image, &pace).await.unwrap();
    }
    let refusal = node.pin(&target("all", &layers), &pace).await.unwrap_err();
    assert!(matches!(refusal, ControlError::PastBound { .. }), "{refusal}");
    assert!(matches!(node.cache().unwrap().resize(8 << 20), Err(ControlError::PastBound { .. })));
    assert!(matches!(node.evict(&one).await, Err(ControlError::Pinned(_))));

    let node = site.node(Some(16 * MIB)).await;
    let stack = node.open_stack(&layers).await.unwrap();
    let names = |node: &Registry| -> Vec<_> {
        node.cache().unwrap().pins().unwrap().into_iter().map(|pin| pin.name).collect()
    };
    assert_eq!(names(&node), ["one:default", "two:default"]);
    for offset in (10..60).flat_map(|at| [at, at]) {
        scan(&stack, &data, offset..offset + 1).await;
        assert!(disk_use(&site) <= 16 * MIB);
    }
    node.evict(&target("all", &layers)).await.unwrap();
    node.evict_all().await.unwrap();
    assert_eq!((cached(&stack, 0..10), cached(&stack, 10..60)), (10, 0));

    node.unpin("one").await.unwrap();
    assert!(matches!(node.unpin("one").await, Err(ControlError::NotPinned(_))));
    assert_eq!(cached(&stack, 0..10), 10);
    node.evict_all().await.unwrap();
    assert_eq!([0..6, 6..8, 8..10].map(|part| cached(&stack, part)), [6, 0, 2]);

    // Its records are pinned too.
    fs::remove_dir_all(site.path("store")).unwrap();
    let node = site.node(Some(16 * MIB)).await;
    assert!(read(&node, &[layers[0], layers[2]], 0, 6 * MIB).await == data[..6 * MIB]);
    // The configured bound comes first.
    assert_eq!(names(&site.node(Some(8 * MIB)).await), [""; 0]);
    assert!(disk_use(&site) <= 8 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_that_fails_holds_nothing() {
    let (site, data) = (Site::new(), noise(3, 10 * MIB));
    let image = target("one", &[site.write(0, &data).await.0]);
    let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
    read(&node, &image.snapshot.disks[0].layers, 0, 2 * MIB).await;
    tap.answer(|_| Answer::Refused);
    assert!(matches!(node.pin(&image, &Pace::default()).await, Err(ControlError::Store(_))));
    let cache = node.cache().unwrap();
    assert_eq!((cache.pins().unwrap(), cache.stats().pinned_bytes), (vec![], 0));
    tap.answer(|_| Answer::True);
    node.pin(&image, &Pace::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn warming_mends_and_evicting_frees_one_image_and_both_show_among_the_users() {
    let (site, data) = (Site::new(), noise(4, 12 * MIB));
    let layers = [site.write(0, &data[..8 * MIB]).await.0, site.write(8 * MIB, &data[8 * MIB..]).await.0];
    let (large, small) = (target("large", &layers[..1]), target("small", &layers[1..]));
    let (node, _) = Tap::node(&site, "cache", 64 * MIB);
    let warm = async |image, rate: u64| {
        let pace = Pace::new(rate.try_into().ok());
        node.warm(image, Extent::Whole, &pace).await.unwrap();
        pace.fetched_bytes() as usize
    };
    let users = |node: &Registry| -> Vec<_> {
        let users = node.cache().unwrap().largest_users(5).into_iter();
        users.map(|user| (user.name.unwrap(), user.cached_bytes as usize / MIB)).collect()
    };
    let started = Instant::now();
    assert_eq!((warm(&small, 8 << 20).await / MIB, warm(&small, 0).await), (4, 0));
    assert!(started.elapsed() >= Duration::from_millis(500), "the rate is a limit");
    assert_eq!(warm(&large, 0).await / MIB, 8);
    assert_eq!(
        users(&Tap::node(&site, "cache", 64 * MIB).0),
        [(large.name.clone(), 8), (small.name.clone(), 4)]
    );

    let stack = node.open_stack(&layers).await.unwrap();
    let segment = site.files("cache").into_iter().filter(|path| path.extension().is_some()).min().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[MIB / 2] ^= 1;
    fs::write(segment, bytes).unwrap();
    assert_eq!(cached(&stack, 0..12), 11);
    assert!((1..MIB / 2).contains(&warm(&small, 0).await));
    assert_eq!(cached(&stack, 0..12), 12);

    node.evict(&large).await.unwrap();
    assert_eq!((cached(&stack, 0..8), cached(&stack, 8..12)), (0, 4));
    assert_eq!(users(&node), [(small.name.clone(), 4)]);
    assert!(disk_use(&site) < 6 * MIB && node.cache().unwrap().stats().used_bytes < 6 << 20);
    scan(&stack, &data, 0..12).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guest_does_not_queue_behind_warming_which_waits_for_it() {
    let (site, data) = (Site::new(), noise(5, 64 * MIB));
    let image = target("one", &[site.write(0, &data).await.0]);
    let (node, tap) = Tap::node(&site, "cache", 128 * MIB);
    let stack = node.open_stack(&image.snapshot.disks[0].layers).await.unwrap();
    let gate = Arc::new(Semaphore::new(0));
    let (keys, asked) = std::sync::mpsc::channel();
    let held = gate.clone();
    tap.answer(move |key| match key.starts_with("packs") {
        true => keys.send(key.to_owned()).map_or(Answer::True, |()| Answer::After(held.clone())),
        false => Answer::True,
    });
    let read = |offset: usize| {
        let stack = stack.clone();
        tokio::spawn(async move { stack.read(offset as u64, &mut [0; 4096]).await.unwrap() })
    };

    let first = read(62 * MIB);
    eventually(|| tap.reads("packs") > 0).await;
    let (started, warming) = (Instant::now(), node.clone());
    let warming = tokio::spawn(async move { warming.warm(&image, Extent::Whole, &Pace::default()).await });
    // The guest's request may have been sent twice.
    eventually(|| tap.reads("packs") > 2).await;
    assert!(started.elapsed() >= Duration::from_millis(500));

    // Warming is stuck at the disk's start, and means to fetch its end too.
    eventually(|| tap.reads("packs") > 7).await;
    let (before, last_pack, held) = (tap.reads("packs"), asked.recv().unwrap(), gate.clone());
    tap.answer(move |key| if key == last_pack { Answer::True } else { Answer::After(held.clone()) });
    read(63 * MIB).await.unwrap();
    assert!(tap.reads("packs") > before && cached(&stack, 0..48) == 0);
    tap.answer(|_| Answer::True);
    gate.close();
    first.await.unwrap();
    warming.await.unwrap().unwrap();
    assert_eq!(cached(&stack, 0..64), 64);
}
