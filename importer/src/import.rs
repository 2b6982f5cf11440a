//! An import from start to end: each layer found or converted, then the snapshot, then its name.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use aenv_oci::{Client, Digest};
use aenv_registry_cache::gc::Membership;
use aenv_registry_cache::{self as store, Disk, LayerId, Name, Registry, RunConfig, Snapshot, WriteStats};
use tokio::sync::{Mutex, OnceCell, OwnedMutexGuard};

use crate::convert::{self, convert};
use crate::digest::Hasher;
use crate::error::blocking;
use crate::progress::{OnProgress, Progress, watch};
use crate::source::{Image, Layer, Layers};
use crate::{Error, Result, Source, ext4};

pub const DEFAULT_DISK_SIZE: u64 = 64 << 30;

#[derive(Clone, Debug)]
pub struct ImportOptions {
    /// The size of the filesystem.
    pub disk_size: u64,
    /// In place of the image's own.
    pub user: Option<String>,
    /// In place of the image's own.
    pub workdir: Option<String>,
    /// For the sources that are in a registry.
    pub client: Client,
}

impl Default for ImportOptions {
    fn default() -> Self {
        Self { disk_size: DEFAULT_DISK_SIZE, user: None, workdir: None, client: Client::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub name: Name,
    pub snapshot: Snapshot,
    /// Lowest first.
    pub layers: Vec<ImportedLayer>,
}

#[derive(Clone, Debug)]
pub struct ImportedLayer {
    /// Open, so that it is not collected before the image has a name.
    pub stored: Arc<store::Layer>,
    /// The digest of its uncompressed tar.
    pub diff_id: String,
    /// What converting it wrote; `None` if an earlier import's layer was used.
    pub converted: Option<WriteStats>,
}

impl Imported {
    pub fn stats(&self) -> WriteStats {
        let mut total = WriteStats::default();
        self.layers.iter().filter_map(|layer| layer.converted).for_each(|stats| total += stats);
        total
    }
}

/// Runs any number of imports at once. Of those that share a layer, one converts it and the others wait.
///
/// It enrols its registry with the garbage collectors, who wait for it until [`Importer::finish`] is called.
pub struct Importer {
    pub(crate) registry: Registry,
    pub(crate) options: ImportOptions,
    ready: OnceCell<()>,
    /// A lock for each conversion that is under way, by its key.
    converting: Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

/// Imports one image and points `name` at it. When this returns, the image is durable.
/// The registry stays enrolled until it is told to [`Registry::leave`].
pub async fn import(
    registry: &Registry,
    source: &Source,
    name: &Name,
    options: &ImportOptions,
) -> Result<Imported> {
    Importer::new(registry.clone(), options.clone()).import(source, Some(name), Arc::new(drop)).await
}

impl Importer {
    pub fn new(registry: Registry, options: ImportOptions) -> Self {
        Self { registry, options, ready: OnceCell::new(), converting: Mutex::default() }
    }

    /// Checks the options and the store, once.
    pub async fn check(&self) -> Result<()> {
        let check = async || {
            ext4::check_disk_size(self.options.disk_size).map_err(Error::DiskSize)?;
            self.registry.store().check().await?;
            self.registry.enrol(Membership::import());
            Ok(self.registry.join().await?)
        };
        self.ready.get_or_try_init(check).await.copied()
    }

    /// Best effort: an importer that does not say that it has ended is fenced after a while.
    pub async fn finish(&self) {
        if let Err(error) = self.registry.leave().await {
            tracing::warn!(%error, "garbage collection will wait for this import until its grace is over");
        }
    }

    /// With no `name`, the image gets the one that its source has for it.
    pub async fn import(&self, source: &Source, name: Option<&Name>, report: OnProgress) -> Result<Imported> {
        self.check().await?;
        let (own, client, disk_size) = (source.clone(), self.options.client.clone(), self.options.disk_size);
        let Image { layers, config, name: inner_name } =
            blocking(move || own.load(&client, disk_size)).await?;
        let name = match name {
            Some(name) => name.clone(),
            None => {
                let inner_name = inner_name.filter(|_| source.prefers_inner_name());
                inner_name
                    .or_else(|| source.default_name())
                    .unwrap_or_default()
                    .parse()
                    .map_err(Error::Unnamed)?
            }
        };
        let (size, layers) = match layers {
            Layers::Tars(layers) => (disk_size, self.convert_all(layers, report).await?),
            Layers::Overlaybd(blobs) => {
                let disk = blobs.import(&self.registry, report).await?;
                let layers = disk.layers.into_iter().map(|layer| ImportedLayer {
                    stored: layer.stored,
                    diff_id: layer.digest.to_string(),
                    converted: layer.stats,
                });
                (disk.size, layers.collect())
            }
        };

        let disk = Disk { size, layers: layers.iter().map(|layer| layer.stored.id()).collect() };
        let snapshot = self.registry.publish(&name, Snapshot::image(disk, self.overridden(config))).await?;
        Ok(Imported { name, snapshot, layers })
    }

    async fn convert_all(&self, mut layers: Vec<Layer>, report: OnProgress) -> Result<Vec<ImportedLayer>> {
        if layers.is_empty() {
            layers.push(Layer::empty());
        }
        let total_bytes = layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add);
        let mut progress = Progress { total_bytes, layers: layers.len(), ..Progress::default() };
        let mut imported: Vec<ImportedLayer> = Vec::new();
        let mut chain = None;
        for layer in layers {
            progress.layer += 1;
            report(progress);
            let layer = watch(layer, progress, report.clone());
            progress.done_bytes = progress.done_bytes.saturating_add(layer.size);

            let next = chain_id(chain.as_ref(), &layer.diff_id);
            let key = format!("ext4 v{} {} {}", convert::VERSION, self.options.disk_size, chain.insert(next));
            let below: Vec<_> = imported.iter().map(|layer| layer.stored.id()).collect();
            imported.push(self.find_or_convert(&key, &below, layer).await?);
        }
        report(progress);
        Ok(imported)
    }

    async fn find_or_convert(&self, key: &str, below: &[LayerId], layer: Layer) -> Result<ImportedLayer> {
        let diff_id = layer.diff_id.to_string();
        // Looked for before the lock too, so that images on a finished base do not queue for it.
        let mut found = self.registry.kept_conversion(key).await?;
        let mut _turn = None;
        if found.is_none() {
            _turn = Some(self.wait_for_turn(key).await);
            found = self.registry.kept_conversion(key).await?;
        }
        if let Some(stored) = found {
            return Ok(ImportedLayer { stored, diff_id, converted: None });
        }
        tracing::debug!("converting {}", layer.label);
        let below = self.registry.open_stack(below).await?;
        let (registry, disk_size) = (self.registry.clone(), self.options.disk_size);
        let (stored, stats) = blocking(move || convert(&registry, &below, &layer, disk_size)).await?;
        self.registry.catalogue().put_conversion(key, stored.id()).await?;
        Ok(ImportedLayer { stored, diff_id, converted: Some(stats) })
    }

    async fn wait_for_turn(&self, key: &str) -> OwnedMutexGuard<()> {
        let mut converting = self.converting.lock().await;
        converting.retain(|_, lock| lock.strong_count() > 0);
        let lock = converting.get(key).and_then(Weak::upgrade).unwrap_or_default();
        converting.insert(key.into(), Arc::downgrade(&lock));
        drop(converting);
        lock.lock_owned().await
    }

    fn overridden(&self, config: RunConfig) -> RunConfig {
        let choose =
            |given: &Option<String>, own| given.clone().or(own).filter(|text: &String| !text.is_empty());
        RunConfig {
            user: choose(&self.options.user, config.user),
            workdir: choose(&self.options.workdir, config.workdir),
            ..config
        }
    }
}

/// The OCI specification's name for a layer together with all those below it.
fn chain_id(below: Option<&Digest>, diff_id: &Digest) -> Digest {
    below.map_or_else(|| diff_id.clone(), |below| Hasher::digest(format!("{below} {diff_id}").as_bytes()))
}
