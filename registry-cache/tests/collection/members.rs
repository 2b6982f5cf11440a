use std::time::Duration;

use aenv_registry_cache::gc::{self, Card, CollectError, Membership, Object, Options, Pace, Role};
use aenv_registry_cache::{Deed, Error, Holder, MemberId, Registry, Snapshot, SnapshotId};

use crate::site::*;

/// A node that looks at the store only when it joins, with a snapshot that has no name.
async fn node_with_snapshot(site: &Site) -> (Membership, Registry, Snapshot) {
    let pace = Pace { node_poll: FOR_EVER, ..PACE };
    let who = Membership {
        id: MemberId::random(),
        role: Role::Node,
        place: "far away".into(),
        pace,
        is_starting_anew: false,
    };
    let node = site.reader();
    node.enrol(who.clone());
    let layer = write_layer(&node, &node.open_stack(&[]).await.unwrap(), "xy").await.unwrap();
    let snapshot = Snapshot { id: SnapshotId::random(), ..image(vec![layer.id()]) };
    node.put_own(&snapshot).await.unwrap();
    (who, node, snapshot)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_node_stops_all_deleting_until_an_operator_fences_it() {
    let site = Site::with_garbage().await;
    let (who, node, snapshot) = node_with_snapshot(&site).await;
    let hasty = |dry_run| Options {
        dry_run,
        pace: Pace { node_patience: Duration::ZERO, ..PACE },
        ..options(Duration::ZERO)
    };
    let error = gc::collect(&site.store, &hasty(false)).await.unwrap_err();
    assert!(
        matches!(error, CollectError::SilentNode { id, .. } if id == who.id)
            && error.to_string().contains("far away")
    );
    assert_eq!(gc::collect(&site.store, &hasty(true)).await.unwrap().unwrap().silent.len(), 1);
    assert_eq!(site.files_stored(), 8);

    assert!(gc::fence(&site.store, MemberId::random()).await.unwrap().is_none());
    let holder = Some(Holder { node: who.id, boot: String::new(), place: String::new() });
    let running = Deed {
        sandbox: "running".into(),
        snapshot: snapshot.id,
        holder,
        keeper: None,
        description: ().into(),
    };
    assert!(node.catalogue().replace_deed(running, None).await.unwrap());
    gc::fence(&site.store, who.id).await.unwrap().unwrap();
    site.collect(FOR_EVER).await;
    assert_eq!(site.files_stored(), 2);
    assert!(matches!(node.put_own(&snapshot).await, Err(Error::Fenced(_))));
    node.fenced().await;

    // Neither a reset nor a restart makes what it held then count again.
    who.clone().rest(&site.store, vec![Object::Snapshot(snapshot.id)]).await.unwrap();
    for is_starting_anew in [false, true] {
        let restarted = site.reader();
        restarted.enrol(Membership { is_starting_anew, ..who.clone() });
        assert_eq!(restarted.join().await.is_ok(), is_starting_anew);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resting_node_keeps_its_roots_and_is_not_waited_for() {
    let site = Site::with_garbage().await;
    let (who, _, snapshot) = node_with_snapshot(&site).await;
    who.clone().rest(&site.store, vec![Object::Snapshot(snapshot.id)]).await.unwrap();
    site.collect(FOR_EVER).await;
    assert_eq!(site.reader().catalogue().snapshot(snapshot.id).await.unwrap(), snapshot);
    assert_holds(&site.reader().open_stack(&snapshot.disks[0].layers).await.unwrap(), "xy").await;

    who.rest(&site.store, Vec::new()).await.unwrap();
    site.collect(FOR_EVER).await;
    assert_eq!((site.files_stored(), Card::all(&site.store).await.unwrap()), (2, Vec::new()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_keeps_what_it_has_open_and_not_what_it_once_had() {
    let site = Site::new().await;
    let node = member(site.store.clone(), Role::Node);
    let layers = import(&node, "image", "ab/c").await.unwrap().disks.remove(0).layers;
    let stack = node.open_stack(&layers).await.unwrap();
    site.delete(&["image"]).await;
    assert_eq!(site.collect(FOR_EVER).await.layers.count, 0);
    assert_holds(&stack, "ab/c").await;
    drop(stack);
    assert_eq!((site.collect(FOR_EVER).await.layers.count, site.files_stored()), (2, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn two_collectors_at_once_take_turns() {
    let site = Site::with_garbage().await;
    let (first, second) = tokio::join!(site.collect(FOR_EVER), site.collect(FOR_EVER));
    assert_eq!((first.packs.count + second.packs.count, site.files_stored()), (2, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn members_go_on_after_a_damaged_state_is_deleted() {
    let site = Site::with_garbage().await;
    let node = member(site.store.clone(), Role::Node);
    let (_, _hold) =
        node.open_snapshot(site.reader().catalogue().resolve("kept").await.unwrap().id).await.unwrap();
    site.collect(FOR_EVER).await;
    std::fs::write(site.path("gc/state"), "x").unwrap();
    assert!(gc::collect(&site.store, &options(FOR_EVER)).await.unwrap_err().to_string().contains("gc/state"));

    std::fs::remove_file(site.path("gc/state")).unwrap();
    site.delete(&["kept"]).await;
    assert_eq!((site.collect(FOR_EVER).await.snapshots.count, site.files_stored()), (0, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_make_a_blank_at_once_all_get_the_one_that_is_kept() {
    let site = Site::new().await;
    let catalogue = site.reader().catalogue();
    let make = async |_| {
        let blank = Snapshot { id: SnapshotId::random(), ..image(Vec::new()) };
        catalogue.put_snapshot(&blank).await.unwrap();
        catalogue.offer_blank("kind", blank.id).await.unwrap()
    };
    let got = futures::future::join_all((0..8).map(make)).await;
    assert_eq!(site.collect(FOR_EVER).await.snapshots.count, 7);
    assert_eq!(got, [catalogue.blank("kind").await.unwrap().unwrap().id; 8]);
}
