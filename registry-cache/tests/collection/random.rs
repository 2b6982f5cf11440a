//! Imports, deletions, sandboxes and two impatient collectors at once, with every request delayed by a seed.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_registry_cache::gc::{self, CollectError, Report, Role};
use aenv_registry_cache::{Error, Snapshot, SnapshotId};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::gate::Plan;
use crate::site::*;

/// Few, so that what was deleted keeps coming back.
const RECIPES: [&str; 9] = ["abcd", "ab", " abcd", "abcd/e", "abcd/ef", "ab/ef", "ef", " ef", "ef/abg"];
const ROUNDS: usize = 12;

/// Returns what its names must now hold.
async fn user(site: &Site, own: &str, seed: u64) -> BTreeMap<String, &'static str> {
    let (mut random, mut images) = (StdRng::seed_from_u64(seed), BTreeMap::new());
    for _ in 0..ROUNDS {
        let name = format!("{own}{}", random.random_range(0..2));
        if random.random_bool(0.5) && images.remove(&name).is_some() {
            site.delete(&[&name]).await;
            continue;
        }
        let recipe = *RECIPES.choose(&mut random).unwrap();
        let importer = member(site.gated(Plan::Jitter(random.random())).0, Role::Import);
        match import(&importer, &name, recipe).await {
            Ok(_) => drop(images.insert(name, recipe)),
            // Only a fenced import may fail, and then the name is as it was.
            Err(_) => assert!(matches!(importer.put_own(&image(Vec::new())).await, Err(Error::Fenced(_)))),
        }
        importer.leave().await.unwrap();
        let images: Vec<_> = images.iter().map(|(name, recipe)| (&**name, *recipe)).collect();
        for image in images {
            site.assert_whole(&[image]).await;
        }
    }
    images
}

/// Starts whatever a name means, writes on it, pauses, and later resumes from the store alone.
async fn node(site: &Site, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let node = member(site.gated(Plan::Jitter(random.random())).0, Role::Node);
    for _ in 0..ROUNDS {
        tokio::time::sleep(Duration::from_millis(random.random_range(0..40))).await;
        let name = format!("{}{}", ["a", "b"].choose(&mut random).unwrap(), random.random_range(0..2));
        let opened = async { node.open_snapshot(node.catalogue().resolve(&name).await?.id).await };
        let (snapshot, hold) = match opened.await {
            Err(Error::UnknownName(_) | Error::UnknownSnapshot(_)) => continue,
            opened => opened.unwrap(),
        };
        let mut layers = snapshot.disks[0].layers.clone();
        let stack = node.open_stack(&layers).await.unwrap();
        drop(hold);
        tokio::time::sleep(Duration::from_millis(random.random_range(0..100))).await;

        // This covers every recipe, with files that they have.
        let recipe = *["gfedcba", "abcdefz", "zyxwvua"].choose(&mut random).unwrap();
        let paused = SnapshotId::random();
        let _paused = node.hold_own(paused);
        node.verify(&stack).await.unwrap();
        let top = write_layer(&node, &stack, recipe).await.unwrap();
        layers.push(top.id());
        node.put_own(&Snapshot { id: paused, ..image(layers) }).await.unwrap();
        drop((stack, top));

        tokio::time::sleep(Duration::from_millis(random.random_range(0..100))).await;
        let reader = site.reader();
        let layers = reader.catalogue().snapshot(paused).await.unwrap().disks.remove(0).layers;
        for end in 1..layers.len() {
            reader.open_stack(&layers[..end]).await.unwrap().read(0, &mut contents(recipe)).await.unwrap();
        }
        assert_holds(&reader.open_stack(&layers).await.unwrap(), recipe).await;
    }
    node.leave().await.unwrap();
}

async fn collector(site: &Site, seed: u64, reports: &parking_lot::Mutex<Vec<Report>>) {
    let (store, _) = site.gated(Plan::Jitter(seed));
    loop {
        match gc::collect(&store, &options(Duration::from_millis(80))).await {
            Err(CollectError::Displaced) => {}
            outcome => reports.lock().extend(outcome.unwrap()),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_the_interleaving_names_and_sandboxes_stay_whole() {
    let seeds = std::env::var("AENV_TEST_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    let reports = parking_lot::Mutex::default();
    let scene = async |seed: u64| {
        println!("seed {seed}");
        let (site, seed) = (Site::new().await, seed * 8);
        let work =
            async { tokio::join!(user(&site, "a", seed), user(&site, "b", seed + 1), node(&site, seed + 2)) };
        let (mut images, mut more, ()) = tokio::select! {
            done = work => done,
            _ = join_all([3, 4].map(|n| collector(&site, seed + n, &reports))) => unreachable!(),
        };
        images.append(&mut more);
        site.collect(Duration::from_millis(500)).await;
        site.assert_whole(&images.iter().map(|(name, recipe)| (&**name, *recipe)).collect::<Vec<_>>()).await;
        site.assert_sound().await;
    };
    for first in (0..seeds).step_by(4) {
        join_all((first..first + 4).map(scene)).await;
    }
    let reports = reports.into_inner();
    let total = |count: fn(&Report) -> u64| reports.iter().map(count).sum::<u64>();
    let (layers, rewritten) = (total(|it| it.layers.count), total(|it| it.packs_rewritten));
    println!("{} collections removed {layers} layers and rewrote {rewritten} packs", reports.len());
    assert!(layers > 0, "nothing was collected while the others ran");
}
