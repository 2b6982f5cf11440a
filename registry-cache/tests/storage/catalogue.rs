use aenv_registry_cache::{Disk, Error, Name, RunConfig, Snapshot, SnapshotId};
use futures::{StreamExt, TryStreamExt};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn an_id_then_default_then_latest_is_resolved_and_names_list_by_prefix() {
    let site = Site::new();
    let catalogue = site.node(None).await.catalogue();
    let mut ids = Vec::new();
    for (size, name) in
        (1..).zip(["team/app", "team/app:latest", "docker.io/library/debian:latest", "team/b:1"])
    {
        let image = Snapshot::image(Disk { size, layers: vec![] }, RunConfig::default());
        catalogue.put_snapshot(&image).await.unwrap();
        catalogue.set_name(&name.parse().unwrap(), image.id).await.unwrap();
        ids.push(image.id);
    }
    for (reference, index) in
        [("team/app", 0), ("team/app:latest", 1), ("debian", 2), (&ids[3].to_string(), 3)]
    {
        assert_eq!(catalogue.resolve(reference).await.unwrap().id, ids[index]);
    }
    assert!(matches!(catalogue.resolve("team/b").await, Err(Error::UnknownName(_))));

    for (prefix, count) in [("", 4), ("team/", 3), ("team/a", 2), ("team/app:l", 1), ("x/", 0)] {
        assert_eq!(catalogue.names(prefix).try_collect::<Vec<_>>().await.unwrap().len(), count, "{prefix}");
    }

    std::fs::copy(site.path("store/names/team/b/!1"), site.path("store/names/debian/!latest")).unwrap();
    assert!(matches!(catalogue.resolve("debian").await, Err(Error::Format { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_prefix_lists_its_names_in_pages_that_miss_and_repeat_none() {
    let site = Site::new();
    let catalogue = site.node(None).await.catalogue();
    let digest = format!("a@sha256:{}", "0".repeat(64));
    let names = [
        "a:1",
        "a:10",
        &digest,
        "a-b:1",
        "a.b:50/c:1",
        "a.b/c:50",
        "a/b:1",
        "a/b/c:1",
        "a0:1",
        "ab:1",
        "b:1",
    ];
    for name in names {
        catalogue.set_name(&name.parse().unwrap(), SnapshotId::random()).await.unwrap();
    }
    let prefixes = names.iter().flat_map(|name| (0..=name.len().min(12)).map(|length| &name[..length]));
    for prefix in prefixes.chain(["/", "a//", "..", "../", "a/../", "a b", "é", "a!"]) {
        let mut found: Vec<Name> = Vec::new();
        loop {
            let page = catalogue.names_after(prefix, found.last()).take(2).map_ok(|named| named.name);
            match page.try_collect::<Vec<_>>().await.unwrap() {
                page if page.is_empty() => break,
                page => found.extend(page),
            }
        }
        let mut found: Vec<_> = found.iter().map(Name::to_string).collect();
        let mut expected: Vec<_> = names.into_iter().filter(|name| name.starts_with(prefix)).collect();
        found.sort();
        expected.sort();
        assert_eq!(found, expected, "{prefix:?}");
    }
}
