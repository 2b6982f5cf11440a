use aenv_registry_cache::{Disk, Error, RunConfig, Snapshot};
use futures::TryStreamExt;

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
