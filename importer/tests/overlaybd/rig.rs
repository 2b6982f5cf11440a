//! A folder store with nodes on it, and blobs to import.

use std::future::ready;
use std::io::{self, Cursor};
use std::path::PathBuf;

use aenv_importer::overlaybd::{self, import_image};
use aenv_overlaybd::{Algorithm, LayerError, SealedLayer, SealedWriter};
use aenv_registry_cache::{Cache, Disk, Origin, Registry, Store};
use aenv_snapshotter::{Content, Layers, Scratch, Volume};
use futures::FutureExt;
use oci_spec::image::Descriptor;
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;
pub const DISK_SIZE: u64 = 16 << 20;

pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A process that knows only the store and the cache of this name.
    pub async fn node(&self, cache: &str) -> Registry {
        let store = Store::open(&format!("file://{}", self.path("store").display())).await.unwrap();
        Registry::new(store, Some(Cache::open(&self.path(cache), 64 << 20).unwrap()))
    }

    /// The files in a folder of the store, and in those under it.
    pub fn objects(&self, folder: &str) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.path("store").join(folder)).into_iter().flatten();
        let within =
            |path: PathBuf| if path.is_dir() { self.objects(path.to_str().unwrap()) } else { vec![path] };
        entries.flat_map(|entry| within(entry.unwrap().path())).collect()
    }

    /// What a sandbox's capture holds after one write.
    pub async fn written(&self, node: &Registry, disk: &Disk, offset: usize, data: &[u8]) -> Layers {
        let scratch = Scratch::new(&self.path("deltas")).unwrap();
        let layers = Layers::new(disk.size, node.open_stack(&disk.layers).await.unwrap());
        let volume = Volume::new(&layers, Some(scratch.create(disk.size).unwrap()));
        volume.write(offset as u64, data).await.unwrap();
        volume.seal(scratch.create(disk.size).unwrap()).await
    }
}

/// Stores a capture, as must happen before it is published.
pub async fn store(node: &Registry, layers: &Layers) -> aenv_snapshotter::Result<Disk> {
    let (stack, _) = layers.store(node, &Content::Disk).await?;
    Ok(Disk { size: layers.size(), layers: stack.layer_ids() })
}

/// Imports an image that must be read in place.
pub async fn register(node: &Registry, origin: &Origin, layers: &[Descriptor]) -> overlaybd::Result<Disk> {
    let whole = |_: &Descriptor| Err::<io::Empty, _>(io::Error::other("a whole blob was asked for"));
    Ok(import_image(node, layers, Some(origin), whole).await?.disk())
}

pub async fn try_read(
    node: &Registry,
    disk: &Disk,
    offset: usize,
    length: usize,
) -> aenv_registry_cache::Result<Vec<u8>> {
    let mut buffer = vec![0xee; length];
    node.open_stack(&disk.layers).await?.read(offset as u64, &mut buffer).await.map(|()| buffer)
}

pub async fn read(node: &Registry, disk: &Disk, offset: usize, length: usize) -> Vec<u8> {
    try_read(node, disk, offset, length).await.unwrap()
}

/// Incompressible bytes that depend only on the seed.
pub fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

/// A compressed blob with these writes, of which those that are all zeros become zeroed entries.
pub fn blob(writes: &[(usize, &[u8])]) -> Vec<u8> {
    let mut writer = SealedWriter::new(Cursor::new(Vec::new()), DISK_SIZE, Algorithm::Lz4).unwrap();
    for &(offset, data) in writes {
        if data.iter().all(|&byte| byte == 0) {
            writer.zero(offset as u64, data.len() as u64).unwrap();
        } else {
            writer.write(offset as u64, data).unwrap();
        }
    }
    writer.finish().unwrap().into_inner()
}

/// The same as a bare LSMT file, which has no checksum. Its data starts at byte 4096.
pub fn bare_blob(writes: &[(usize, &[u8])]) -> Vec<u8> {
    let blob = blob(writes);
    let slice = |range: std::ops::Range<u64>| &blob[range.start as usize..range.end as usize];
    let layer = SealedLayer::read(blob.len() as u64, |range| ready(Ok::<_, LayerError>(slice(range))));
    let packing = layer.now_or_never().unwrap().unwrap().packing;
    packing.unpack(0..packing.size(), slice(packing.stored_range(0..packing.size()))).unwrap()
}

/// Two layers whose extents start and end inside blocks, and the disk that they make.
pub fn two_layers() -> ([Vec<u8>; 2], Vec<u8>) {
    let (base, patch, zeros) = (noise(1, 9 * MIB), noise(2, 5120), vec![0; 20480]);
    let lower = [(512, &base[..])];
    let upper = [
        (3584, &patch[..]),
        (MIB + 512, &zeros[..]),
        (2 * MIB + 512, &zeros[..512]),
        (12 * MIB, &patch[..512]),
    ];
    let mut disk = vec![0; DISK_SIZE as usize];
    lower.iter().chain(&upper).for_each(|(offset, data)| disk[*offset..][..data.len()].copy_from_slice(data));
    ([blob(&lower), blob(&upper)], disk)
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl std::error::Error>, words: &str) {
    let message = aenv_registry_cache::describe(&outcome.err().expect("it should fail"));
    assert!(message.contains(words), "{message}");
}
