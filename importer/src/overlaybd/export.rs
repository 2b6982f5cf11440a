//! Writing a stored disk as stock overlaybd layers.
//!
//! Each stored layer becomes one blob, whose bytes depend on that layer alone, so images that share a base
//! share its blobs in a registry too. Layers are merged or split only to stay within overlaybd's limits.

use std::fs::{self, Permissions};
use std::io::BufWriter;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_oci::{Digest, Hasher};
use aenv_overlaybd::{
    Algorithm, Extent, ExtentMap, MAX_LAYERS, SAFE_CALLS, SAFE_LENGTH, SealedWriter, Sliceable, StackError,
    Target,
};
use aenv_registry_cache::{Disk, Layer, Registry, Stack};
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::NamedTempFile;

use super::error::blocking;
use super::{Error, Result, hash};

const PIECE_SIZE: u64 = 4 << 20;
const _: () = assert!(PIECE_SIZE <= SAFE_LENGTH);
const PIECES_IN_FLIGHT: usize = 8;

#[derive(Clone, Debug)]
pub struct ExportedLayer {
    pub path: PathBuf,
    pub digest: Digest,
    pub size: u64,
}

/// A blob in a file that is removed when this is dropped.
pub(super) struct WrittenBlob {
    pub file: NamedTempFile,
    pub digest: Digest,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Data,
    Zero,
}

impl Sliceable for Kind {
    fn skip(self, _: u64) -> Self {
        self
    }
}

/// What one blob is to hold.
pub(super) struct Plan {
    disk_size: u64,
    /// Has the bytes of the pieces that are data.
    source: Arc<Stack>,
    pieces: Vec<Extent<Kind>>,
}

/// Writes `000.overlaybd`, `001.overlaybd` and so on, lowest first, into a folder that is new or empty.
/// They get those names only when all are complete.
pub async fn export_folder(registry: &Registry, disk: &Disk, folder: &Path) -> Result<Vec<ExportedLayer>> {
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::NotEmpty(folder.into()));
    }
    let plans = plan(registry, disk).await?;
    fs::create_dir_all(folder).map_err(Error::write(folder))?;
    let mut blobs = Vec::new();
    for plan in plans {
        blobs.push(plan.write(folder).await?);
    }
    let name = |(number, WrittenBlob { file, digest, size })| {
        let path = folder.join(format!("{number:03}.overlaybd"));
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path).map_err(|error| error.error)?;
        Ok(ExportedLayer { path, digest, size })
    };
    blobs.into_iter().enumerate().map(name).collect::<std::io::Result<_>>().map_err(Error::write(folder))
}

/// The blobs that make up a disk, lowest first. There is at least one.
pub(super) async fn plan(registry: &Registry, disk: &Disk) -> Result<Vec<Plan>> {
    let whole = registry.open_stack(&disk.layers).await?;
    // A new digest must not vouch for bytes that nothing has checked.
    registry.verify(&whole).await?;

    // The lower layers are the likelier to be shared, so it is the top ones that are merged.
    let (mut plans, mut rest) = (Vec::new(), whole.layers());
    let splits = rest.iter().map(most_pieces).sum::<usize>() / SAFE_CALLS;
    let room = (MAX_LAYERS - 1).saturating_sub(splits);
    while let [lowest, above @ ..] = rest
        && !above.is_empty()
        && plans.len() < room
    {
        let source = registry.open_stack(&[lowest.id()]).await?;
        registry.verify(&source).await?;
        plans.push((source, pieces(&rest[..1], disk.size)));
        rest = above;
    }
    plans.push((whole.clone(), pieces(rest, disk.size)));

    let split = |(source, pieces): (Arc<Stack>, Vec<_>)| {
        let parts = pieces.chunks(SAFE_CALLS).map(<[_]>::to_vec).chain(pieces.is_empty().then(Vec::new));
        parts.map(|pieces| Plan { disk_size: disk.size, source: source.clone(), pieces }).collect::<Vec<_>>()
    };
    let plans: Vec<_> = plans.into_iter().flat_map(split).collect();
    if plans.len() > MAX_LAYERS { Err(StackError::TooDeep(plans.len()).into()) } else { Ok(plans) }
}

/// An upper bound on the pieces that a layer adds to any blob: each extent may also split an older one.
fn most_pieces(layer: &Arc<Layer>) -> usize {
    layer.index().extents().iter().map(|extent| extent.length.div_ceil(PIECE_SIZE) as usize + 1).sum()
}

/// What layers change between them, in pieces that each fit one index entry.
fn pieces(layers: &[Arc<Layer>], disk_size: u64) -> Vec<Extent<Kind>> {
    let mut changes = ExtentMap::default();
    for &Extent { start, length, value } in layers.iter().flat_map(|layer| layer.index().extents()) {
        changes.insert(Extent {
            start,
            length,
            value: if value == Target::Zero { Kind::Zero } else { Kind::Data },
        });
    }
    changes.remove(disk_size, u64::MAX);
    let cut = |run: Extent<Kind>| {
        (run.start..run.end()).step_by(PIECE_SIZE as usize).map(move |at| run.clip(at, at + PIECE_SIZE))
    };
    changes.into_sorted().into_iter().flat_map(cut).collect()
}

impl Plan {
    /// Reads ahead of the thread that compresses, by a bounded amount.
    pub async fn write(self, folder: &Path) -> Result<WrittenBlob> {
        let Self { disk_size, source, pieces } = self;
        let read = move |piece: Extent<Kind>| {
            let source = source.clone();
            async move {
                let mut data = vec![0; if piece.value == Kind::Data { piece.length as usize } else { 0 }];
                source.read(piece.start, &mut data).await.map(|()| (piece, data))
            }
        };
        let mut pieces = stream::iter(pieces).map(read).buffered(PIECES_IN_FLIGHT);
        let (folder, runtime) = (folder.to_owned(), tokio::runtime::Handle::current());
        blocking(move || {
            let file =
                NamedTempFile::with_prefix_in(".aenv-export", &folder).map_err(Error::write(&folder))?;
            let out = BufWriter::with_capacity(1 << 20, file.as_file());
            let mut writer =
                SealedWriter::new(out, disk_size, Algorithm::Lz4).map_err(Error::write(&folder))?;
            while let Some((piece, data)) = runtime.block_on(pieces.try_next())? {
                match piece.value {
                    Kind::Data => writer.write(piece.start, &data),
                    Kind::Zero => writer.zero(piece.start, piece.length),
                }
                .map_err(Error::write(&folder))?;
            }
            writer.finish().map_err(Error::write(&folder))?;
            let mut hasher = Hasher::sha256();
            let metadata = hash(file.as_file(), &mut hasher).and_then(|()| file.as_file().metadata());
            Ok(WrittenBlob {
                size: metadata.map_err(Error::write(&folder))?.len(),
                digest: hasher.finish(),
                file,
            })
        })
        .await
    }
}
