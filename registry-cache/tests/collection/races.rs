//! Each test stops one process before and after every one of its writes in turn, and lets others run meanwhile.

use std::time::Duration;

use aenv_registry_cache::gc::{self, CollectError, Role};
use aenv_registry_cache::{Error, Store};
use tokio::task::JoinHandle;

use crate::gate::{Gate, Plan};
use crate::site::*;

const KEPT: (&str, &str) = ("kept", "ab");
/// Each wants garbage: a whole image, a layer to build on, a dead pack's chunks, and a sparse pack's.
const RIVALS: [(&str, &str); 4] =
    [("gone", "ef"), ("on-top", "ef/g"), ("moved", " ef"), ("shifted", " abcd")];

/// A fresh site in which `work` has come to a step; `None` if it has fewer.
async fn stop_at<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    plan: Plan,
    work: impl FnOnce(Store) -> F,
) -> Option<(Site, Gate, JoinHandle<T>)> {
    println!("{plan:?}");
    let site = Site::with_garbage().await;
    let (store, gate) = site.gated(plan);
    let mut task = tokio::spawn(work(store));
    tokio::select! {
        () = gate.stopped() => Some((site, gate, task)),
        _ = &mut task => None,
    }
}

async fn collection(store: Store) -> Result<(), CollectError> {
    gc::collect(&store, &options(FOR_EVER)).await.map(drop)
}

async fn import_and_leave(store: Store, (name, recipe): (&str, &str)) -> Result<(), Error> {
    let importer = member(store, Role::Import);
    let outcome = import(&importer, name, recipe).await;
    outcome.and(importer.leave().await)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_never_waits_for_a_collector_and_loses_nothing_to_it() {
    for rival in RIVALS {
        let mut step = 0;
        while let Some((site, gate, collector)) = stop_at(Plan::Freeze(step), collection).await {
            site.import(&[rival]).await;
            gate.release();
            collector.await.unwrap().unwrap();
            site.assert_whole(&[KEPT, rival]).await;
            site.assert_sound().await;
            step += 1;
        }
        assert!(step > 25, "{step}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_import_keeps_what_it_has_found() {
    for rival in RIVALS {
        let mut step = 0;
        while let Some((site, gate, import)) =
            stop_at(Plan::Dawdle(step), |it| import_and_leave(it, rival)).await
        {
            for _ in 0..2 {
                assert!(site.collect(FOR_EVER).await.fenced.is_empty());
            }
            gate.release();
            import.await.unwrap().unwrap();
            site.assert_whole(&[KEPT, rival]).await;
            site.assert_sound().await;
            step += 1;
        }
        assert!(step >= 6, "{step}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fenced_import_publishes_nothing_and_harms_nobody() {
    for (rival, is_overtaken) in RIVALS.into_iter().flat_map(|rival| [(rival, false), (rival, true)]) {
        let (mut step, mut refused) = (0, 0);
        while let Some((site, gate, import)) =
            stop_at(Plan::Freeze(step), |it| import_and_leave(it, rival)).await
        {
            let was_fenced = !site.collect(Duration::ZERO).await.fenced.is_empty();
            let find = async || site.reader().catalogue().name(&rival.0.parse().unwrap()).await.unwrap();
            let had_published = find().await.is_some();
            if is_overtaken {
                site.import(&[("twin", rival.1)]).await;
            }
            gate.release();
            match import.await.unwrap() {
                Ok(()) => {
                    assert!(had_published || !was_fenced);
                    site.assert_whole(&[rival]).await;
                }
                Err(error) => {
                    assert!(was_fenced && find().await.is_none(), "{error}");
                    refused += 1;
                }
            }
            // Whatever it left must not mislead the next.
            site.import(&[("twin", rival.1)]).await;
            site.collect(Duration::ZERO).await;
            site.assert_whole(&[KEPT, ("twin", rival.1)]).await;
            site.assert_sound().await;
            step += 1;
        }
        assert!(refused >= 6, "{refused}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collector_that_wakes_after_another_has_taken_over_harms_nothing() {
    let again = [RIVALS[0], RIVALS[1], ("old", "abcd")];
    // If `old` comes back before the second collection, that leaves the locator of `kept` alone.
    for revive_first in [false, true] {
        let mut step = 0;
        while let Some((site, gate, collector)) = stop_at(Plan::Freeze(step), collection).await {
            if revive_first {
                site.import(&again[2..]).await;
            }
            site.collect(Duration::ZERO).await;
            site.import(&again).await;
            site.collect(Duration::ZERO).await;
            gate.release();
            assert!(matches!(collector.await.unwrap(), Err(CollectError::Displaced)));
            site.assert_whole(&[&again[..], &[KEPT]].concat()).await;
            site.assert_sound().await;
            step += 1;
        }
        assert!(step > 25, "{step}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_collector_leaves_a_sound_store_and_the_next_finishes_its_work() {
    let mut step = 0;
    while let Some((site, gate, collector)) = stop_at(Plan::Freeze(step), collection).await {
        gate.kill();
        collector.await.unwrap().unwrap_err();
        site.assert_whole(&[KEPT]).await;
        site.assert_sound().await;

        site.collect(Duration::ZERO).await;
        site.assert_whole(&[KEPT]).await;
        let counts =
            ["snapshots", "layers", "locators", "conversions", "gc"].map(|kind| site.keys(kind).len());
        assert_eq!((site.files_stored(), counts), (2, [1; 5]));
        step += 1;
    }
    assert!(step > 25, "{step}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_meets_a_collection_is_refused_or_keeps_its_snapshot() {
    let gone = {
        let site = Site::new().await;
        import(&site.reader(), "gone", "ef").await.unwrap().id
    };
    let (mut step, mut started) = (0, 0);
    while let Some((site, gate, collector)) = stop_at(Plan::Freeze(step), collection).await {
        let node = member(site.store.clone(), Role::Node);
        let stack = match node.open_snapshot(gone).await {
            Err(Error::UnknownSnapshot(_)) => None,
            opened => Some(node.open_stack(&opened.as_ref().unwrap().0.disks[0].layers).await.unwrap()),
        };
        gate.release();
        collector.await.unwrap().unwrap();
        site.collect(FOR_EVER).await;
        if let Some(stack) = stack {
            assert_holds(&stack, "ef").await;
            started += 1;
        }
        step += 1;
    }
    assert!(started > 4 && step - started > 4, "{started} of {step}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_written_during_a_collection_stays_whole_though_nothing_wants_it() {
    let (site, gate, collector) = stop_at(Plan::Freeze(0), collection).await.unwrap();
    site.import(&[RIVALS[1], RIVALS[3]]).await;
    site.delete(&[RIVALS[1].0, RIVALS[3].0]).await;
    gate.release();
    collector.await.unwrap().unwrap();
    site.assert_sound().await;
    assert_eq!(site.keys("snapshots").len(), 3);
}
