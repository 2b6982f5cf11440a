//! Sources whose layers are overlaybd blobs: a disk already, with nothing to convert.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_registry_cache::Registry;
use oci_spec::image::Descriptor;

use super::manifest::Blobs;
use crate::Result;
use crate::overlaybd::{self, StoredDisk};

pub(crate) enum Overlaybd {
    Files(Vec<PathBuf>),
    Image(Vec<Descriptor>, Arc<dyn Blobs>),
}

impl Overlaybd {
    pub async fn import(self, registry: &Registry) -> Result<StoredDisk> {
        Ok(match self {
            Self::Files(paths) => overlaybd::import_files(registry, &paths).await?,
            Self::Image(layers, blobs) => {
                let origin = blobs.origin();
                let open = move |layer: &Descriptor| blobs.open(layer).map_err(io::Error::other);
                overlaybd::import_image(registry, &layers, origin.as_ref(), open).await?
            }
        })
    }
}
