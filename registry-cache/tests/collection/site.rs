//! A store, small images that share files, and the processes that work on them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::audit::{self, Depth};
use aenv_registry_cache::gc::{self, Membership, Options, Pace, Report, Role};
use aenv_registry_cache::{
    Disk, Durability, Error, Layer, LayerId, MemberId, Registry, Snapshot, Stack, Store,
};
use tempfile::TempDir;

use crate::gate::{Gate, Plan};

pub const FILE_SIZE: usize = 16 << 10;
const DISK_SIZE: u64 = 1 << 30;
pub const FOR_EVER: Duration = Duration::from_secs(3600);
pub const PACE: Pace = Pace {
    node_poll: Duration::from_millis(8),
    busy_poll: Duration::from_millis(8),
    heartbeat: FOR_EVER,
    least_patience: Duration::from_millis(40),
    node_patience: Duration::from_secs(60),
};

/// A disk in which each letter is a file, and each space a hole of the same size. `/` starts a new layer.
pub fn contents(recipe: &str) -> Vec<u8> {
    let file = |letter: u8| {
        let mut bytes = vec![0; FILE_SIZE];
        if letter != b' ' {
            blake3::Hasher::new().update(&[letter]).finalize_xof().fill(&mut bytes);
        }
        bytes
    };
    recipe.bytes().filter(|&letter| letter != b'/').flat_map(file).collect()
}

/// Writes the last layer of a recipe.
pub async fn write_layer(registry: &Registry, below: &Stack, recipe: &str) -> Result<Arc<Layer>, Error> {
    let (all, count) = (contents(recipe), recipe.rsplit('/').next().unwrap().len());
    let mut writer = registry.layer_writer(DISK_SIZE, Some(below));
    let write = move || {
        for at in (all.len() - count * FILE_SIZE..all.len()).step_by(FILE_SIZE) {
            writer.write(at as u64, &all[at..][..FILE_SIZE])?;
            writer.cut();
        }
        Ok(writer.finish()?.0)
    };
    tokio::task::spawn_blocking(write).await.unwrap()
}

pub fn image(layers: Vec<LayerId>) -> Snapshot {
    Snapshot::image(Disk { size: DISK_SIZE, layers }, Default::default())
}

/// Takes the steps that the importer does.
pub async fn import(registry: &Registry, name: &str, recipe: &str) -> Result<Snapshot, Error> {
    let mut layers: Vec<Arc<Layer>> = Vec::new();
    let ids = |layers: &[Arc<Layer>]| layers.iter().map(|layer| layer.id()).collect::<Vec<_>>();
    for end in recipe.match_indices('/').map(|(at, _)| at).chain([recipe.len()]) {
        let key = &recipe[..end];
        let layer = match registry.kept_conversion(key).await? {
            Some(layer) => layer,
            None => {
                let layer = write_layer(registry, &*registry.open_stack(&ids(&layers)).await?, key).await?;
                registry.catalogue().put_conversion(key, layer.id()).await?;
                layer
            }
        };
        layers.push(layer);
    }
    registry.publish(&name.parse().unwrap(), image(ids(&layers))).await
}

pub async fn assert_holds(stack: &Stack, recipe: &str) {
    let expected = contents(recipe);
    let mut found = vec![1; expected.len()];
    stack.read(0, &mut found).await.unwrap_or_else(|error| panic!("{recipe:?}: {error}"));
    assert!(found == expected, "{recipe:?} has other bytes");
}

pub fn member(store: Store, role: Role) -> Registry {
    let registry = Registry::new(store, None);
    registry.enrol(Membership {
        id: MemberId::random(),
        role,
        place: "test".into(),
        pace: PACE,
        is_starting_anew: false,
    });
    registry
}

pub fn options(grace: Duration) -> Options {
    Options { grace, pace: PACE, ..Options::default() }
}

pub struct Site {
    folder: TempDir,
    pub store: Store,
}

impl Site {
    pub async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::open_with(&format!("file://{}", folder.path().display()), Durability::Unsynced).await;
        Self { folder, store: store.unwrap() }
    }

    /// `kept` is all that has a name. Half of one pack is dead, and all of another.
    pub async fn with_garbage() -> Self {
        let site = Self::new().await;
        site.import(&[("old", "abcd"), ("kept", "ab"), ("gone", "ef")]).await;
        site.delete(&["old", "gone"]).await;
        site
    }

    pub fn gated(&self, plan: Plan) -> (Store, Gate) {
        let gate = Gate::new(self.store.objects(), plan);
        (Store::over(Arc::new(gate.clone()), self.store.url()), gate)
    }

    /// A process that is no member, and knows nothing yet.
    pub fn reader(&self) -> Registry {
        Registry::new(self.store.clone(), None)
    }

    /// In one process, so that each finds the files of those before it.
    pub async fn import(&self, images: &[(&str, &str)]) {
        let importer = member(self.store.clone(), Role::Import);
        for (name, recipe) in images {
            import(&importer, name, recipe).await.unwrap();
        }
        importer.leave().await.unwrap();
    }

    pub async fn delete(&self, names: &[&str]) {
        for name in names {
            self.reader().catalogue().delete(name).await.unwrap();
        }
    }

    pub async fn collect(&self, grace: Duration) -> Report {
        gc::collect(&self.store, &options(grace)).await.unwrap().unwrap()
    }

    pub async fn assert_whole(&self, images: &[(&str, &str)]) {
        for (name, recipe) in images {
            let reader = self.reader();
            let snapshot = reader.catalogue().resolve(name).await.unwrap();
            assert_holds(&reader.open_stack(&snapshot.disks[0].layers).await.unwrap(), recipe).await;
        }
    }

    pub async fn assert_sound(&self) {
        let found = audit::fsck(&self.store, Depth::Bytes).await.unwrap();
        assert!(found.problems.is_empty(), "{found:?}");
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.path().join(key)
    }

    /// The keys of the files under a folder, in order.
    pub fn keys(&self, folder: &str) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(self.path(folder)) else { return Vec::new() };
        let within = |entry: std::io::Result<std::fs::DirEntry>| {
            let path = entry.unwrap().path();
            let key = path.strip_prefix(self.folder.path()).unwrap().to_str().unwrap();
            if path.is_dir() { self.keys(key) } else { vec![key.into()] }
        };
        let mut keys: Vec<_> = entries.flat_map(within).collect();
        keys.sort();
        keys
    }

    pub fn bytes(&self, folder: &str) -> u64 {
        self.keys(folder).iter().map(|key| self.path(key).metadata().unwrap().len()).sum()
    }

    /// How many files' worth the packs hold.
    pub fn files_stored(&self) -> u64 {
        self.bytes("packs") / FILE_SIZE as u64
    }
}
