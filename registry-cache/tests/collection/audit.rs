use std::fs;

use aenv_registry_cache::audit::{self, Depth};

use crate::site::*;

const IMAGES: [(&str, &str); 4] = [("base", "ab"), ("derived", "ab/cd"), ("cousin", "de"), ("stranger", "f")];

async fn affected(site: &Site, depth: Depth) -> (Vec<String>, Vec<String>) {
    let found = audit::fsck(&site.store, depth).await.unwrap();
    let names = found.affected.into_iter().map(|it| it.name.replace(":default", "")).collect();
    (found.problems.into_iter().map(|it| it.key).collect(), names)
}

/// The images that a reader cannot get whole.
async fn unreadable(site: &Site) -> Vec<String> {
    let mut names = Vec::new();
    for (name, recipe) in IMAGES {
        let reader = site.reader();
        let read = async {
            let layers = reader.catalogue().resolve(name).await?.disks.remove(0).layers;
            reader.open_stack(&layers).await?.read(0, &mut contents(recipe)).await
        };
        names.extend(read.await.is_err().then(|| name.to_owned()));
    }
    names.sort();
    names
}

#[tokio::test(flavor = "multi_thread")]
async fn fsck_names_each_damaged_object_and_exactly_the_images_that_cannot_be_read() {
    let site = Site::new().await;
    site.import(&IMAGES).await;
    site.collect(FOR_EVER).await;
    let sound = audit::fsck(&site.store, Depth::Bytes).await.unwrap();
    assert_eq!(
        (sound.names, sound.snapshots, sound.layers, sound.packs, sound.problems.len()),
        (4, 4, 4, 4, 0)
    );

    for key in site.keys("") {
        let (path, is_pack) = (site.path(&key), key.starts_with("packs"));
        let original = fs::read(&path).unwrap();
        for at in [0, original.len() / 4, original.len() * 3 / 4, original.len() - 1] {
            let mut damaged = original.clone();
            damaged[at] ^= 1;
            fs::write(&path, damaged).unwrap();
            let mut expected = (vec![key.clone()], unreadable(&site).await);
            assert_eq!(affected(&site, Depth::Bytes).await, expected, "byte {at}");
            if is_pack {
                expected = Default::default();
            }
            assert_eq!(affected(&site, Depth::References).await, expected, "byte {at}");
        }
        if ["packs", "layers", "locators", "snapshots"].iter().any(|kind| key.starts_with(kind)) {
            fs::write(&path, &original[..original.len() / 3]).unwrap();
            assert_eq!(
                affected(&site, Depth::References).await,
                (vec![key.clone()], unreadable(&site).await)
            );
            fs::remove_file(&path).unwrap();
            assert_eq!(
                affected(&site, Depth::References).await,
                (vec![key.clone()], unreadable(&site).await)
            );
        }
        fs::write(&path, original).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn importing_again_mends_what_is_missing_and_any_damaged_record() {
    let site = Site::new().await;
    site.import(&IMAGES).await;
    for kind in ["packs", "layers", "locators", "snapshots", "conversions", "names"] {
        for key in site.keys(kind) {
            if kind == "packs" { fs::remove_file(site.path(&key)) } else { fs::write(site.path(&key), "x") }
                .unwrap();
            site.import(&IMAGES).await;
            site.assert_whole(&IMAGES).await;
            site.assert_sound().await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn du_counts_as_exclusive_what_deleting_a_name_frees() {
    let site = Site::new().await;
    site.import(
        &[&IMAGES[..], &[("twice", "gg h"), ("twin1", "x"), ("twin2", "x"), ("deleted", "ce")]].concat(),
    )
    .await;
    site.delete(&["deleted"]).await;
    let files = async |prefix| {
        let (reader, mut found) = (site.reader(), Vec::new());
        let each = |it: audit::ImageUsage| {
            let counts =
                [it.logical_bytes, it.stored_bytes, it.exclusive_bytes].map(|bytes| bytes / FILE_SIZE as u64);
            found.push(format!("{} {counts:?}", it.name.repository()));
        };
        reader.usage(reader.catalogue().names(prefix), each).await.unwrap();
        found
    };
    let all =
        ["base [2, 2, 0]", "cousin [2, 2, 1]", "derived [4, 4, 1]", "stranger [1, 1, 1]", "twice [3, 2, 2]"];
    assert_eq!(files("").await, [&all[..], &["twin1 [1, 1, 0]", "twin2 [1, 1, 0]"]].concat());
    assert_eq!(files("der").await, [all[2]]);
    assert_eq!(audit::store_usage(&site.store).await.unwrap().total.bytes, site.bytes(""));

    let before = site.files_stored();
    site.delete(&["derived"]).await;
    site.collect(FOR_EVER).await;
    assert_eq!(before - site.files_stored(), 1);
}
