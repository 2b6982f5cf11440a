//! An import from start to end: each layer found or converted, then the snapshot, then its name.

use aenv_registry_cache::{self as store, Disk, LayerId, Name, Registry, RunConfig, Snapshot, WriteStats};
use oci_spec::image::{Config, Digest};

use crate::convert::{self, convert};
use crate::digest::Hasher;
use crate::error::blocking;
use crate::source::{Image, Layer};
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
}

impl Default for ImportOptions {
    fn default() -> Self {
        Self { disk_size: DEFAULT_DISK_SIZE, user: None, workdir: None }
    }
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub snapshot: Snapshot,
    /// Lowest first.
    pub layers: Vec<ImportedLayer>,
}

#[derive(Clone, Debug)]
pub struct ImportedLayer {
    pub id: LayerId,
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

/// Imports an image and points `name` at it. When this returns, the image is durable.
pub async fn import(
    registry: &Registry,
    source: &Source,
    name: &Name,
    options: &ImportOptions,
) -> Result<Imported> {
    let disk_size = options.disk_size;
    ext4::check_disk_size(disk_size).map_err(Error::DiskSize)?;
    registry.store().check().await?;
    let source = source.clone();
    let Image { mut layers, config } = blocking(move || source.load()).await?;
    if layers.is_empty() {
        layers.push(Layer::empty());
    }

    let mut imported: Vec<ImportedLayer> = Vec::new();
    let mut chain = None;
    for layer in layers {
        let next = chain_id(chain.as_ref(), &layer.diff_id);
        let chain = chain.insert(next);
        let key = format!("ext4 v{} {disk_size} {chain}", convert::VERSION);
        let below: Vec<_> = imported.iter().map(|layer| layer.id).collect();
        imported.push(find_or_convert(registry, &key, &below, layer, disk_size).await?);
    }

    let disk = Disk { size: disk_size, layers: imported.iter().map(|layer| layer.id).collect() };
    let snapshot = Snapshot::image(disk, run_config(&config, options));
    let catalogue = registry.catalogue();
    catalogue.put_snapshot(&snapshot).await?;
    if catalogue.name(name).await?.is_none_or(|named| named.snapshot != snapshot.id) {
        catalogue.set_name(name, snapshot.id).await?;
    }
    Ok(Imported { snapshot, layers: imported })
}

async fn find_or_convert(
    registry: &Registry,
    key: &str,
    below: &[LayerId],
    layer: Layer,
    disk_size: u64,
) -> Result<ImportedLayer> {
    let diff_id = layer.diff_id.to_string();
    if let Some(id) = registry.catalogue().conversion(key).await? {
        match registry.open_layer(id).await {
            Ok(_) => return Ok(ImportedLayer { id, diff_id, converted: None }),
            // A kept conversion is a hint, and does not keep its layer alive.
            Err(store::Error::Missing { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    tracing::info!("converting {}", layer.label);
    let below = registry.open_stack(below).await?;
    let writer = registry.clone();
    let (id, stats) = blocking(move || convert(&writer, &below, &layer, disk_size)).await?;
    registry.catalogue().put_conversion(key, id).await?;
    Ok(ImportedLayer { id, diff_id, converted: Some(stats) })
}

/// The OCI specification's name for a layer together with all those below it.
fn chain_id(below: Option<&Digest>, diff_id: &Digest) -> Digest {
    let Some(below) = below else { return diff_id.clone() };
    let mut hasher = Hasher::sha256();
    hasher.update(format!("{below} {diff_id}").as_bytes());
    hasher.finish()
}

fn run_config(config: &Config, options: &ImportOptions) -> RunConfig {
    let variables = config.env().iter().flatten().filter_map(|variable| variable.split_once('='));
    // Docker writes an empty string for "not set".
    let choose = |given: &Option<String>, own: &Option<String>| {
        given.clone().or(own.clone()).filter(|text| !text.is_empty())
    };
    RunConfig {
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        user: choose(&options.user, config.user()),
        workdir: choose(&options.workdir, config.working_dir()),
    }
}
