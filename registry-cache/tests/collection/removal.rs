use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use aenv_registry_cache::gc::{self, CollectError, Options, Role};

use crate::site::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_dry_run_writes_nothing_and_says_what_the_real_one_then_frees() {
    let site = Site::with_garbage().await;
    let (keys, bytes) = (site.keys(""), site.bytes(""));
    let dry =
        gc::collect(&site.store, &Options { dry_run: true, ..options(FOR_EVER) }).await.unwrap().unwrap();
    assert_eq!((site.keys(""), site.bytes("")), (keys, bytes));

    let real = site.collect(FOR_EVER).await;
    assert_eq!(
        (real.snapshots.count, real.layers.count, real.packs.count, real.packs_rewritten),
        (2, 2, 2, 1)
    );
    assert_eq!((dry.snapshots, dry.layers, dry.packs), (real.snapshots, real.layers, real.packs));
    assert!(dry.bytes_freed().abs_diff(real.bytes_freed()) < 2048, "{dry:?} {real:?}");
    assert!((bytes - site.bytes("")).abs_diff(real.bytes_freed()) < 1024);
    assert_eq!(site.files_stored(), 2);
    site.assert_whole(&[("kept", "ab")]).await;
    site.assert_sound().await;
    assert_eq!(site.collect(FOR_EVER).await.bytes_freed(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_names_left_only_the_state_and_strangers_files_stay() {
    let site = Site::with_garbage().await;
    let kept = site.reader().catalogue().resolve("kept").await.unwrap();
    let (snapshot, layer) = (kept.id.to_string(), kept.disks[0].layers[0].to_string());
    let hints =
        [format!("startup/{}/{snapshot}", &snapshot[..2]), format!("startup/{}/{layer}.x", &layer[..2])];
    let strangers = ["README", "hooks/ab/notes", "other/file#1", "packs/notes.txt"];
    let staged = format!("packs/ab/{}#1", "ab".repeat(16));
    for key in hints.iter().map(String::as_str).chain(strangers).chain([&*staged]) {
        fs::create_dir_all(site.path(key).parent().unwrap()).unwrap();
        File::create(site.path(key))
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(60))
            .unwrap();
    }
    assert_eq!(site.collect(FOR_EVER).await.abandoned_uploads.count, 0, "its writer may be alive");
    assert_eq!(site.keys("startup").len(), 2);

    site.delete(&["kept"]).await;
    assert_eq!(site.collect(Duration::from_secs(30)).await.abandoned_uploads.count, 1);
    assert_eq!(site.keys(""), ["README", "gc/state", "hooks/ab/notes", "other/file#1", "packs/notes.txt"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_and_a_writer_that_knew_the_old_packs_go_on() {
    let site = Site::new().await;
    let node = member(site.store.clone(), Role::Node);
    import(&node, "old", "abcd").await.unwrap();
    import(&node, "gone", "ef").await.unwrap();
    let layers = import(&node, "kept", "ab").await.unwrap().disks.remove(0).layers;
    let stack = node.open_stack(&layers).await.unwrap();
    site.delete(&["old", "gone"]).await;
    assert_eq!(site.collect(FOR_EVER).await.packs.count, 2);

    // Its parent's locator, and its memory of chunks, both lead to packs that are gone.
    let top = write_layer(&node, &stack, "ab/ace").await.unwrap();
    node.publish(&"new".parse().unwrap(), image(vec![layers[0], top.id()])).await.unwrap();
    assert_holds(&stack, "ab").await;
    site.assert_whole(&[("new", "ab/ace")]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn moved_chunks_are_found_as_duplicates_and_kept_once() {
    let site = Site::new().await;
    site.import(&[("old", "abcd"), ("one", "ab")]).await;
    fs::remove_dir_all(site.path("hooks")).unwrap();
    site.import(&[("older", "abef"), ("two", " ab")]).await;
    site.delete(&["old", "older"]).await;
    assert_eq!((site.files_stored(), site.collect(FOR_EVER).await.packs_rewritten), (8, 2));
    site.import(&[("three", "  ab")]).await;
    assert_eq!(site.files_stored(), 2);
    site.assert_whole(&[("one", "ab"), ("two", " ab"), ("three", "  ab")]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_goes_while_what_a_name_needs_cannot_be_known() {
    for (kind, remove) in
        [("names", false), ("snapshots", false), ("snapshots", true), ("locators", false), ("locators", true)]
    {
        let site = Site::with_garbage().await;
        for key in site.keys(kind) {
            if remove { fs::remove_file(site.path(&key)) } else { fs::write(site.path(&key), "x") }.unwrap();
        }
        let error = gc::collect(&site.store, &options(FOR_EVER)).await.unwrap_err();
        assert!(matches!(&error, CollectError::Unknowable { root, .. } if root == "kept:default"), "{error}");
        assert_eq!(site.files_stored(), 6);

        site.delete(&["kept"]).await;
        site.collect(FOR_EVER).await;
        assert_eq!(site.keys(""), ["gc/state"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_chunk_is_not_moved() {
    let site = Site::with_garbage().await;
    let pack =
        site.keys("packs").into_iter().max_by_key(|key| site.path(key).metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(site.path(&pack)).unwrap();
    bytes[1000] ^= 1;
    fs::write(site.path(&pack), bytes).unwrap();
    assert_eq!(site.collect(FOR_EVER).await.packs_rewritten, 0);
    assert_eq!(site.keys("packs"), [pack]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scheduled_collection_is_skipped_after_a_recent_one() {
    let site = Site::with_garbage().await;
    let scheduled = Options { unless_within: Some(FOR_EVER), ..options(FOR_EVER) };
    assert!(gc::collect(&site.store, &scheduled).await.unwrap().is_some());
    assert!(gc::collect(&site.store, &scheduled).await.unwrap().is_none());
}
