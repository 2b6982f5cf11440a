//! Sources whose layers are overlaybd blobs: a disk already, with nothing to convert.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_registry_cache::Registry;
use oci_spec::image::Descriptor;

use super::manifest::Blobs;
use crate::overlaybd::{self, StoredDisk};
use crate::progress::watch_blob;
use crate::{OnProgress, Progress, Result};

pub(crate) enum Overlaybd {
    Files(Vec<PathBuf>),
    Image(Vec<Descriptor>, Arc<dyn Blobs>),
}

impl Overlaybd {
    /// A blob that is left in its registry is never read whole, so it counts only at the end.
    pub async fn import(self, registry: &Registry, report: OnProgress) -> Result<StoredDisk> {
        let sizes = self.sizes();
        let total = |sizes: &[u64]| sizes.iter().copied().fold(0, u64::saturating_add);
        let start = Progress { done_bytes: 0, total_bytes: total(&sizes), layer: 1, layers: sizes.len() };
        report(start);
        let disk = match self {
            Self::Files(paths) => overlaybd::import_files(registry, &paths).await?,
            Self::Image(layers, blobs) => {
                let (origin, all, report) = (blobs.origin(), layers.clone(), report.clone());
                let open = move |layer: &Descriptor| {
                    let below = all.iter().take_while(|other| *other != layer).count();
                    let before = Progress { done_bytes: total(&sizes[..below]), layer: below + 1, ..start };
                    let blob = blobs.open(layer).map_err(io::Error::other)?;
                    Ok(watch_blob(blob, layer.size(), before, report.clone()))
                };
                overlaybd::import_image(registry, &layers, origin.as_ref(), open).await?
            }
        };
        report(Progress { done_bytes: start.total_bytes, layer: start.layers, ..start });
        Ok(disk)
    }

    /// A file that cannot be read is reported when it is opened.
    fn sizes(&self) -> Vec<u64> {
        match self {
            Self::Files(paths) => {
                paths.iter().map(|path| path.metadata().map_or(0, |file| file.len())).collect()
            }
            Self::Image(layers, _) => layers.iter().map(Descriptor::size).collect(),
        }
    }
}
