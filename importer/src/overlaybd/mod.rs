//! Images that are in stock overlaybd form already, and disks that leave in it.
//!
//! Such an image is a stack of block layers, so there is no filesystem to build. In a registry its blobs are
//! left where they are and read by range. Local blobs are stored as chunks, which other images can share.

mod annotations;
mod error;
mod export;
mod local;
mod push;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::sync::Arc;

use aenv_oci::{Digest, Hasher};
use aenv_overlaybd::{SealedLayer, stacked_size};
use aenv_registry_cache::{BLOCK_SIZE, Disk, Layer, Origin, Registry, RemoteBlob, WriteStats};
use futures::{StreamExt, TryStreamExt, stream};
use oci_spec::image::Descriptor;

pub use annotations::is_overlaybd;
pub use error::{Error, Result};
pub use export::{ExportedLayer, export_folder};
pub use local::import_files;
pub use push::{PushedImage, push};

const CONCURRENT_LAYERS: usize = 16;

#[derive(Clone, Debug)]
pub struct StoredDisk {
    pub size: u64,
    /// Lowest first.
    pub layers: Vec<StoredLayer>,
}

#[derive(Clone, Debug)]
pub struct StoredLayer {
    pub stored: Arc<Layer>,
    /// Of its blob.
    pub digest: Digest,
    /// `None` if an earlier import's layer was used.
    pub stats: Option<WriteStats>,
}

impl StoredDisk {
    pub fn disk(&self) -> Disk {
        Disk { size: self.size, layers: self.layers.iter().map(|layer| layer.stored.id()).collect() }
    }
}

/// Stores the disk of an image whose manifest lists `layers`. `origin` is the registry that it is in, if any.
/// `open` gives a whole blob, unchecked, and is called on a blocking thread if blobs cannot be read in place.
pub async fn import_image<R: Read>(
    registry: &Registry,
    layers: &[Descriptor],
    origin: Option<&Origin>,
    open: impl Fn(&Descriptor) -> io::Result<R> + Send + 'static,
) -> Result<StoredDisk> {
    let layers = annotations::disk_layers(layers)?;
    match origin.filter(|_| !layers.iter().any(annotations::was_recompressed)) {
        Some(origin) => register(registry, layers, origin).await,
        None => local::import_blobs(registry, layers, open).await,
    }
}

async fn register(registry: &Registry, layers: Vec<Descriptor>, origin: &Origin) -> Result<StoredDisk> {
    let describe =
        async |layer: Descriptor| registry.describe_blob(origin, layer.digest(), layer.size()).await;
    let blobs: Vec<_> = stream::iter(layers).map(describe).buffered(CONCURRENT_LAYERS).try_collect().await?;
    let size = disk_size(blobs.iter().map(RemoteBlob::layer))?;

    let store = async |blob: RemoteBlob| {
        let digest = blob.digest().clone();
        let (stored, bytes_stored) = registry.register_blob(origin, blob).await?;
        let stats = (bytes_stored > 0).then_some(WriteStats { bytes_stored, ..WriteStats::default() });
        Ok::<_, Error>(StoredLayer { stored, digest, stats })
    };
    let layers = stream::iter(blobs).map(store).buffered(CONCURRENT_LAYERS).try_collect().await?;
    Ok(StoredDisk { size, layers })
}

/// In whole blocks, as devices are served; overlaybd counts in sectors.
fn disk_size<'a>(layers: impl Iterator<Item = &'a SealedLayer>) -> Result<u64> {
    match stacked_size(&layers.collect::<Vec<_>>())? {
        size if size > crate::MAX_DISK_SIZE => Err(Error::DiskSize(size)),
        size => Ok(size.next_multiple_of(BLOCK_SIZE)),
    }
}

/// Feeds a hasher a whole file.
fn hash(mut file: &File, hasher: &mut Hasher) -> io::Result<()> {
    file.rewind()?;
    let mut input = BufReader::with_capacity(1 << 20, file);
    while let piece @ [_, ..] = input.fill_buf()? {
        hasher.update(piece);
        input.consume(input.buffer().len());
    }
    Ok(())
}
