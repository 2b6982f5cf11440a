//! Where images come from. Every kind of source is reduced to an [`Image`]: a list of layers that can each
//! be opened as a stream, and the settings to run it with. The rest of the importer sees only that.

mod configuration;
mod docker_archive;
mod files;
mod layout;
mod manifest;
mod overlaybd;
mod remote;
mod rootfs;
mod spelling;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use aenv_oci::{Client, Reference};
use aenv_registry_cache::RunConfig;
use files::Files;
pub(crate) use manifest::check_blob;
use oci_spec::image::{Descriptor, Digest};
use overlaybd::Overlaybd;

use crate::archive::EndMarker;
use crate::digest::Hasher;
use crate::{Error, LayerError, Result};

/// A tag may be left out if the choice is clear, and any tar may be compressed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `REF` or `docker://REF`.
    Registry(Reference),
    /// `oci:DIR[:TAG]`, an OCI image layout.
    Layout { dir: PathBuf, tag: Option<String> },
    /// `oci-archive:FILE[:TAG]`, a tar of a layout.
    OciArchive { path: PathBuf, tag: Option<String> },
    /// `docker-archive:FILE[:REF]`, from `docker save`.
    DockerArchive { path: PathBuf, tag: Option<String> },
    /// `rootfs:TAR`, a root filesystem as one tar.
    Rootfs(PathBuf),
    /// `overlaybd:LOWEST,…,TOP`, the files of stock overlaybd layers.
    Overlaybd(Vec<PathBuf>),
}

pub(crate) type Blob = Box<dyn Read + Send>;

pub(crate) struct Image {
    pub layers: Layers,
    pub config: RunConfig,
    /// What the source itself calls it.
    pub name: Option<String>,
}

/// Lowest first.
pub(crate) enum Layers {
    Tars(Vec<Layer>),
    Overlaybd(Overlaybd),
}

pub(crate) struct Layer {
    /// What messages call it.
    pub label: String,
    /// The digest of the uncompressed tar.
    pub diff_id: Digest,
    /// The size and digest of the blob, if the source declares them.
    pub descriptor: Option<Descriptor>,
    /// Of the blob, for showing progress.
    pub size: u64,
    pub end_marker: EndMarker,
    /// Not called if the layer has been converted before.
    pub open: Box<dyn Fn() -> Result<Blob> + Send + Sync>,
}

impl Layer {
    /// Stands in for the layers of an image that has none, which still needs a filesystem.
    pub fn empty() -> Self {
        const TAR: &[u8] = &[0; 1024];
        Self {
            label: "an empty layer".into(),
            diff_id: Hasher::digest(TAR),
            descriptor: None,
            size: TAR.len() as u64,
            end_marker: EndMarker::Required,
            open: Box::new(|| Ok(Box::new(TAR))),
        }
    }

    pub fn error(&self, source: impl Into<LayerError>) -> Error {
        Error::Layer { layer: self.label.clone(), source: source.into() }
    }
}

impl Source {
    /// Reads the image's description. This blocks, so it must run on a blocking thread of the runtime.
    pub(crate) fn load(&self, client: &Client, disk_size: u64) -> Result<Image> {
        match self {
            Self::Registry(reference) => remote::load(client, reference),
            Self::Layout { dir, tag } => layout::load(Files::Folder(dir.clone()), tag.as_deref()),
            Self::OciArchive { path, tag } => layout::load(Files::archive(path)?, tag.as_deref()),
            Self::DockerArchive { path, tag } => docker_archive::load(Files::archive(path)?, tag.as_deref()),
            Self::Rootfs(path) => rootfs::load(path, disk_size),
            Self::Overlaybd(paths) => {
                let layers = Layers::Overlaybd(Overlaybd::Files(paths.clone()));
                Ok(Image { layers, config: RunConfig::default(), name: None })
            }
        }
    }
}

fn open(path: &Path) -> Result<File> {
    let failed = |source| Error::Read { what: path.display().to_string(), source };
    // Opening a FIFO would wait for ever, and a pipe cannot be read twice.
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::Invalid(format!("{} is not a regular file", path.display())));
    }
    File::open(path).map_err(failed)
}
