//! Reading from a store that lies, hangs, is down, or has moved what is asked for.

use std::fs;
use std::sync::Arc;

use aenv_registry_cache::{Error, Stack, Tenant};
use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::Semaphore;

use super::cache::cached;
use super::tap::{Answer, Tap};
use super::*;

/// Gives this answer to the next `count` reads.
fn next(tap: &Tap, mut count: usize, answer: impl Fn() -> Answer + Send + 'static) {
    tap.answer(move |_| {
        let answer = if count > 0 { answer() } else { Answer::True };
        count = count.saturating_sub(1);
        answer
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_or_wrong_body_is_read_again_and_never_served_or_cached() {
    let lies: [fn(&mut Vec<u8>); 3] = [|body| body.truncate(100), |body| body[100] ^= 1, |body| body.fill(0)];
    for lie in lies {
        let (site, data) = (Site::new(), noise(1, MIB));
        let (layer, _) = site.write(0, &data).await;
        let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
        next(&tap, 2, move || Answer::Spoiled(lie));
        let stack = node.open_stack(&[layer]).await.unwrap();

        tap.answer(move |_| Answer::Spoiled(lie));
        assert!(matches!(stack.read(0, &mut [0; 4096]).await, Err(Error::Format { .. })));
        assert!(!stack.read_cached(0, &mut [0; 4096]));

        let before = tap.reads("packs");
        next(&tap, 2, move || Answer::Spoiled(lie));
        assert!(read(&node, &[layer], 0, MIB).await == data);
        assert!(tap.reads("packs") >= before + 3);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_is_never_answered_is_sent_again_but_not_every_one() {
    let (site, data) = (Site::new(), noise(2, 40 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let (node, tap) = Tap::node(&site, "cache", 64 * MIB);
    node.open_stack(&[layer]).await.unwrap();
    next(&tap, 1, || Answer::After(Arc::new(Semaphore::new(0))));
    assert!(read(&node, &[layer], 0, 4096).await == data[..4096]);
    assert_eq!(tap.reads("packs"), 2);

    // A store that answers nobody gets only a few more requests, and each reader an error in the end.
    tap.answer(|_| Answer::After(Arc::new(Semaphore::new(0))));
    let stack = node.open_stack(&[layer]).await.unwrap();
    let reads = (1..80).map(async |at| stack.read(at * MIB as u64 / 2, &mut [0; 4096]).await);
    for outcome in join_all(reads).await {
        assert!(matches!(outcome, Err(Error::Unavailable { .. })), "{outcome:?}");
    }
    assert!(tap.reads("packs") <= 2 + 79 + 16);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_cached_is_served_while_the_store_is_down_and_the_rest_when_it_is_back() {
    let (site, data) = (Site::new(), noise(3, 4 * MIB));
    let (layer, _) = site.write(0, &data).await;
    let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
    read(&node, &[layer], 0, MIB).await;

    tap.answer(|_| Answer::Refused);
    assert!(read(&node, &[layer], 0, MIB).await == data[..MIB]);
    let stack = node.open_stack(&[layer]).await.unwrap();
    assert!(matches!(stack.read(0, &mut vec![0; 2 * MIB]).await, Err(Error::Unavailable { .. })));

    tap.answer(|_| Answer::True);
    assert!(read(&node, &[layer], 0, 4 * MIB).await == data);
    assert_eq!(cached(&stack, 0..4), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_follows_chunks_that_move_again_while_it_looks_for_them() {
    let (site, data) = (Site::new(), noise(4, MIB));
    let (layer, _) = site.write(0, &data).await;
    let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
    let stack = node.open_stack(&[layer]).await.unwrap();
    let mut locators = Vec::new();
    for _ in 0..3 {
        fs::remove_dir_all(site.path("store")).unwrap();
        assert_eq!(site.write(0, &data).await.0, layer);
        locators.insert(0, fs::read(&site.files("store/locators")[0]).unwrap());
    }
    tap.answer(move |key| {
        locators.pop_if(|_| key.starts_with("locators")).map_or(Answer::True, Answer::Other)
    });
    assert!(read(&node, &[layer], 0, MIB / 2).await == data[..MIB / 2]);
    assert_eq!(tap.reads("locators"), 1 + 3);

    fs::remove_dir_all(site.path("store/packs")).unwrap();
    assert!(matches!(stack.read(0, &mut vec![0; MIB]).await, Err(Error::Missing { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_misses_that_never_end_leaves_room_for_another_tenant() {
    const FLOOD: usize = 200;
    let (site, data) = (Site::new(), noise(5, FLOOD * 4096));
    let mut writer = site.node(None).await.layer_writer(DISK_SIZE, None);
    let slow = tokio::task::block_in_place(|| {
        for (number, block) in (0..).zip(data.chunks(4096)) {
            writer.write(number * 4096, block).unwrap();
            writer.cut();
        }
        writer.finish().unwrap().0.id()
    });
    let slow_pack = site.files("store/packs")[0].file_name().unwrap().to_str().unwrap().to_owned();
    let (shared, _) = site.write(data.len(), &noise(6, 4096)).await;
    let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
    let (stack, gate) = (node.open_stack(&[slow, shared]).await.unwrap(), Arc::new(Semaphore::new(0)));
    let held = gate.clone();
    tap.answer(move |key| if key.ends_with(&slow_pack) { Answer::After(held.clone()) } else { Answer::True });
    let block = async |number: usize| {
        let mut block = vec![0; 4096];
        stack.read(number as u64 * 4096, &mut block).await.map(|()| block)
    };

    // The last in its queue is the very block that the other one wants.
    let flooder = Tenant::unique();
    let mut flood: Vec<_> = (0..=FLOOD).map(|number| Box::pin(flooder.scope(block(number)))).collect();
    assert!(flood.iter_mut().all(|read| read.now_or_never().is_none()));
    assert!(Tenant::unique().scope(block(FLOOD)).await.unwrap() == noise(6, 4096));

    // Had it waited for room, the requests ahead of it would have had to time out first.
    gate.close();
    let blocks: Vec<_> = join_all(flood).await.into_iter().map(Result::unwrap).collect();
    assert!(blocks[..FLOOD].concat() == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deferred_stack_is_never_taken_for_zeros_and_opens_when_the_store_is_back() {
    let (site, data) = (Site::new(), noise(7, 8192));
    let (layer, _) = site.write(0, &data).await;
    let (node, tap) = Tap::node(&site, "cache", 16 * MIB);
    tap.answer(|_| Answer::Refused);
    let (stack, mut found) = (Stack::deferred(&node, &[layer]), vec![0; 8192]);
    assert!(matches!(stack.read(0, &mut found).await, Err(Error::Unavailable { .. })));
    assert!(node.verify(&stack).await.is_err());
    assert!(!stack.read_cached(0, &mut found) && !stack.plan_cached(0..4096, |_, _| ()));
    assert!(stack.has_data(0..4096) && stack.layer_ids() == [layer]);

    tap.answer(|_| Answer::True);
    stack.read(0, &mut found).await.unwrap();
    assert!(found == data && stack.read_cached(0, &mut found) && !stack.has_data(8192..MIB as u64));
}
