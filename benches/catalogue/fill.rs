//! Writing the catalogue.

use std::ops::Range;
use std::sync::Arc;

use aenv_registry_cache::{Durability, Registry, Snapshot, Store};
use aenv_settings::Settings;
use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::images::{self, BLOCK, Base};

const WRITERS: usize = 8;
/// Free space of the filesystem, so that the image still starts.
const FRAGMENTS_AT: u64 = (32 << 30) + (16 << 20);

pub async fn fill(settings: &Settings, numbers: Range<u64>, fragments: u64) -> Result<Value> {
    let registry = Registry::new(Store::open_with(&settings.store, Durability::Unsynced).await?, None);
    let base = Arc::new(Base::open(&registry).await?);
    let write = |number| {
        let (registry, base) = (registry.clone(), base.clone());
        tokio::task::spawn_blocking(move || write(&registry, &base, number, fragments))
    };
    let written = stream::iter(numbers).map(write).buffer_unordered(WRITERS).map(|joined| joined?);
    let chunks = written.try_fold(0, async |sum, chunks| Ok(sum + chunks)).await?;
    Ok(json!({ "chunks": chunks }))
}

/// Returns how many chunks the image's own layer has.
fn write(registry: &Registry, base: &Base, number: u64, fragments: u64) -> Result<u64> {
    let (mut disk, (offset, blocks)) = (base.snapshot.disks[0].clone(), base.task);
    let mut writer = registry.layer_writer(disk.size, Some(&base.stack)).without_store_search();
    writer.write(offset, &images::text(number, 0..blocks))?;
    for fragment in 0..fragments {
        writer.cut();
        let block = blocks + fragment;
        writer.write(FRAGMENTS_AT + fragment * BLOCK as u64, &images::text(number, block..block + 1))?;
    }
    let (layer, stats) = writer.finish()?;
    disk.layers.push(layer.id());
    let (image, catalogue) = (Snapshot::image(disk, base.snapshot.config.clone()), registry.catalogue());
    tokio::runtime::Handle::current().block_on(async {
        catalogue.put_snapshot(&image).await?;
        catalogue.set_name(&images::name(number).parse()?, image.id).await?;
        Ok(stats.new_chunks)
    })
}
