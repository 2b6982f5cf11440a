//! Exports a disk block for block.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use aenv_registry_cache::{Disk, Registry};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::blocking;
use crate::{Error, Result};

const PIECE_SIZE: u64 = 4 << 20;
const PIECES_IN_FLIGHT: usize = 8;

/// Writes the whole disk as a sparse file, and returns how many bytes of it are data. The file appears
/// under its name only when it is complete.
pub async fn export_raw(registry: &Registry, disk: &Disk, path: &Path) -> Result<u64> {
    let failed = |source| Error::Write { path: path.to_owned(), source };
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(failed(io::Error::other("it exists and is not a regular file")));
    }
    let stack = registry.open_stack(&disk.layers).await?;
    registry.verify(&stack).await?;

    // Through a symlink, as any other write would go.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let (file, temporary) =
        super::temporary_file(target.parent().unwrap_or(&target)).map_err(failed)?.into_parts();
    file.set_len(disk.size).map_err(failed)?;
    let file = Arc::new(file);

    let ranges = stack.data_ranges();
    let pieces = ranges.iter().flat_map(|range| {
        range.clone().step_by(PIECE_SIZE as usize).map(|offset| (offset, PIECE_SIZE.min(range.end - offset)))
    });
    stream::iter(pieces)
        .map(Ok)
        .try_for_each_concurrent(PIECES_IN_FLIGHT, |(offset, length)| {
            let (stack, file, path) = (&stack, file.clone(), path.to_owned());
            async move {
                let mut piece = vec![0; length as usize];
                stack.read(offset, &mut piece).await?;
                blocking(move || {
                    file.write_all_at(&piece, offset).map_err(|source| Error::Write { path, source })
                })
                .await
            }
        })
        .await?;
    temporary.persist(&target).map_err(|error| failed(error.error))?;
    Ok(ranges.iter().map(|range| range.end - range.start).sum())
}
