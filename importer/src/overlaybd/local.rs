//! Storing overlaybd blobs that are at hand as chunked layers, one for each.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_oci::{Digest, Hasher};
use aenv_overlaybd::{FileStack, Index, LayerFile, MAX_LAYERS, StackError, Target};
use aenv_registry_cache::{BLOCK_SIZE, Layer, LayerId, Registry, WriteStats};
use oci_spec::image::Descriptor;
use tokio::runtime::Handle;

use super::error::blocking;
use super::{Error, Result, StoredDisk, StoredLayer, disk_size, hash};
use crate::{scratch_dir, stream};

/// Part of the key of every kept conversion. Raise it with any change to the layer that a blob becomes.
const VERSION: u32 = 1;
const STRIDE: u64 = 1 << 20;
/// What a compressed blob may grow to in the temporary folder.
const MAX_EXPANDED_GIB: u64 = 64;

struct Blob {
    /// What messages call it.
    label: String,
    digest: Digest,
    file: LayerFile,
}

/// Stores the disk that layer files make. They are given lowest first.
pub async fn import_files(registry: &Registry, paths: &[PathBuf]) -> Result<StoredDisk> {
    if paths.len() > MAX_LAYERS {
        return Err(StackError::TooDeep(paths.len()).into());
    }
    let (registry, paths) = (registry.clone(), paths.to_vec());
    blocking(move || store_blobs(&registry, paths.iter().map(|path| open_file(path)).collect::<Result<_>>()?))
        .await
}

pub(super) async fn import_blobs<R: Read>(
    registry: &Registry,
    layers: Vec<Descriptor>,
    open: impl Fn(&Descriptor) -> io::Result<R> + Send + 'static,
) -> Result<StoredDisk> {
    let registry = registry.clone();
    blocking(move || {
        let blobs = layers.iter().map(|layer| spool(layer, open(layer)));
        store_blobs(&registry, blobs.collect::<Result<_>>()?)
    })
    .await
}

fn open_file(path: &Path) -> Result<Blob> {
    let (label, mut hasher) = (path.display().to_string(), Hasher::sha256());
    let mut open = || {
        // Opening a FIFO would wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        File::open(path).and_then(|file| hash(&file, &mut hasher).map(|()| file))
    };
    let file = open().map_err(Error::read(&label))?;
    Blob::new(label, hasher.finish(), file)
}

/// A layer is read from its end and in no order, so a stream has to become a file.
fn spool(layer: &Descriptor, blob: io::Result<impl Read>) -> Result<Blob> {
    let (label, mut hasher) = (format!("the layer {}", layer.digest()), Hasher::like(layer.digest())?);
    let copy = || {
        let mut file = tempfile::tempfile_in(scratch_dir())?;
        io::copy(&mut blob?.take(layer.size()), &mut file)?;
        hash(&file, &mut hasher).map(|()| file)
    };
    let file = copy().map_err(Error::read(&label))?;
    hasher.verify("an overlaybd layer", layer.digest())?;
    Blob::new(label, layer.digest().clone(), file)
}

impl Blob {
    fn new(label: String, digest: Digest, file: File) -> Result<Self> {
        let file = expanded(file).map_err(Error::read(&label))?;
        let file = LayerFile::open(file).map_err(Error::read(&label))?;
        Ok(Self { label, digest, file })
    }
}

fn expanded(mut file: File) -> io::Result<File> {
    if !stream::is_compressed(&file)? {
        return Ok(file);
    }
    file.rewind()?;
    let (mut plain, limit) = (tempfile::tempfile_in(scratch_dir())?, MAX_EXPANDED_GIB << 30);
    if io::copy(&mut stream::decompress(file)?.take(limit + 1), &mut plain)? > limit {
        return Err(io::Error::other(format!("it expands to more than the limit of {MAX_EXPANDED_GIB} GiB")));
    }
    Ok(plain)
}

/// Blocks, so it must run on a blocking thread of the runtime.
fn store_blobs(registry: &Registry, blobs: Vec<Blob>) -> Result<StoredDisk> {
    let size = disk_size(blobs.iter().map(|blob| blob.file.layer()))?;
    let (runtime, catalogue) = (Handle::current(), registry.catalogue());
    let (mut files, mut layers, mut chain) = (Vec::new(), Vec::<StoredLayer>::new(), Hasher::digest(&[]));
    for Blob { label, digest, file } in blobs {
        files.push(file);
        chain = Hasher::digest(format!("{chain} {digest}").as_bytes());
        let key = format!("overlaybd v{VERSION} {size} {chain}");
        let (stored, stats) = match runtime.block_on(registry.kept_conversion(&key))? {
            Some(stored) => (stored, None),
            None => {
                let below: Vec<_> = layers.iter().map(|layer| layer.stored.id()).collect();
                let (stored, stats) = convert(registry, &below, &files, &label, size)?;
                runtime.block_on(catalogue.put_conversion(&key, stored.id()))?;
                (stored, Some(stats))
            }
        };
        layers.push(StoredLayer { stored, digest, stats });
    }
    Ok(StoredDisk { size, layers })
}

/// Converts the last of `files`. The others supply the rest of any block that it changes only in part.
fn convert(
    registry: &Registry,
    below: &[LayerId],
    files: &[LayerFile],
    label: &str,
    size: u64,
) -> Result<(Arc<Layer>, WriteStats)> {
    let below = Handle::current().block_on(registry.open_stack(below))?;
    let (disk, mut writer) = (FileStack::new(files), registry.layer_writer(size, Some(&below)));
    let (zeroed, changed) = blocks(&files[files.len() - 1].layer().index);
    for range in zeroed {
        writer.zero(range.start, range.end - range.start)?;
    }
    let mut buffer = vec![0; STRIDE as usize];
    for range in changed {
        // A new run is usually a new file.
        writer.cut();
        for offset in range.clone().step_by(STRIDE as usize) {
            let blocks = &mut buffer[..STRIDE.min(range.end - offset) as usize];
            disk.read(offset, blocks).map_err(Error::read(label))?;
            writer.write(offset, blocks)?;
        }
    }
    Ok(writer.finish()?)
}

/// The runs of blocks that an index zeroes wholly, and those that it touches otherwise.
fn blocks(index: &Index) -> (Vec<Range<u64>>, Vec<Range<u64>>) {
    let (mut zeroed, mut changed) = (Vec::new(), Vec::<Range<u64>>::new());
    let (down, up) = (|at: u64| at - at % BLOCK_SIZE, |at: u64| at.next_multiple_of(BLOCK_SIZE));
    let mut change = |range: Range<u64>| match changed.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.end >= range.start => last.end = range.end,
        _ => changed.push(range),
    };
    for extent in index.extents() {
        let (outer, inner) = (down(extent.start)..up(extent.end()), up(extent.start)..down(extent.end()));
        if extent.value == Target::Zero && !inner.is_empty() {
            change(outer.start..inner.start);
            change(inner.end..outer.end);
            zeroed.push(inner);
        } else {
            change(outer);
        }
    }
    (zeroed, changed)
}
