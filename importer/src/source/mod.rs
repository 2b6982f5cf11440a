//! Where images come from. Every kind of source is reduced to an [`Image`]: a list of layers that can each
//! be opened as a stream, and the settings to run it with. The rest of the importer sees only that.

mod layout;
mod manifest;
mod rootfs;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_spec::image::{Config, Descriptor, Digest};

pub(crate) use manifest::check_blob;

use crate::digest::Hasher;
use crate::{Error, LayerError, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `oci:DIR[:TAG]`, an OCI image layout. The tag may be left out if the choice is clear.
    Layout { dir: PathBuf, tag: Option<String> },
    /// `rootfs:TAR`, a root filesystem as one tar, compressed or not.
    Rootfs(PathBuf),
}

pub(crate) type Blob = Box<dyn Read + Send>;

pub(crate) struct Image {
    /// Lowest first.
    pub layers: Vec<Layer>,
    pub config: Config,
}

pub(crate) struct Layer {
    /// What messages call it.
    pub label: String,
    /// The digest of the uncompressed tar.
    pub diff_id: Digest,
    /// The size and digest of the blob, if the source declares them.
    pub descriptor: Option<Descriptor>,
    /// Not called if the layer has been converted before.
    pub open: Box<dyn Fn() -> Result<Blob> + Send + Sync>,
}

impl Layer {
    /// Stands in for the layers of an image that has none, which still needs a filesystem.
    pub fn empty() -> Self {
        const TAR: &[u8] = &[0; 1024];
        let mut hasher = Hasher::sha256();
        hasher.update(TAR);
        Self {
            label: "an empty layer".into(),
            diff_id: hasher.finish(),
            descriptor: None,
            open: Box::new(|| Ok(Box::new(TAR))),
        }
    }

    pub fn error(&self, source: impl Into<LayerError>) -> Error {
        Error::Layer { layer: self.label.clone(), source: source.into() }
    }
}

impl Source {
    /// Reads the image's description. This blocks.
    pub(crate) fn load(&self) -> Result<Image> {
        match self {
            Self::Layout { dir, tag } => layout::load(dir, tag.as_deref()),
            Self::Rootfs(path) => rootfs::load(path),
        }
    }

    /// A name for the image when the user gives none: that of the folder or file, with the layout's tag.
    pub fn default_name(&self) -> Option<String> {
        let last = |path: &Path| Some(std::path::absolute(path).ok()?.file_name()?.to_str()?.to_lowercase());
        match self {
            Self::Layout { tag: Some(reference), .. } if reference.contains([':', '/']) => {
                Some(reference.clone())
            }
            Self::Layout { dir, tag: Some(tag) } => Some(format!("{}:{tag}", last(dir)?)),
            Self::Layout { dir, tag: None } => last(dir),
            Self::Rootfs(path) => {
                let suffixes = [".gz", ".zst", ".tgz", ".tar"];
                let name = last(path)?;
                Some(suffixes.iter().fold(name.as_str(), |name, suffix| name.trim_end_matches(suffix)).into())
            }
        }
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unsupported = |kind: &str| Err(Error::UnsupportedSource(kind.into()));
        match text.split_once(':') {
            Some(("oci" | "rootfs", "")) => Err(Error::Invalid(format!("the source {text:?} has no path"))),
            Some(("oci", rest)) => {
                // As in skopeo, the folder ends at the first colon, since a tag may be a whole reference.
                let (dir, tag) =
                    rest.split_once(':').filter(|_| !Path::new(rest).is_dir()).unwrap_or((rest, ""));
                Ok(Self::Layout { dir: dir.into(), tag: Some(tag.to_owned()).filter(|tag| !tag.is_empty()) })
            }
            Some(("rootfs", path)) => Ok(Self::Rootfs(path.into())),
            Some((kind @ ("oci-archive" | "docker-archive" | "overlaybd"), _)) => {
                unsupported(&format!("`{kind}:`"))
            }
            _ if Path::new(text).exists() => unsupported("a path without `oci:` or `rootfs:` before it"),
            _ => unsupported("a registry"),
        }
    }
}

fn open(path: &Path) -> Result<Blob> {
    let failed = |source| Error::Read { what: path.display().to_string(), source };
    // Opening a FIFO would wait for ever, and a pipe cannot be read twice.
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::Invalid(format!("{} is not a regular file", path.display())));
    }
    Ok(Box::new(File::open(path).map_err(failed)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_have_default_names() {
        for (source, name) in [
            ("oci:/images/Debian/", "debian"),
            ("oci:images/debian:12", "debian:12"),
            ("oci:images:example.com/app:1", "example.com/app:1"),
            ("rootfs:/tmp/alpine-3.20.tar.gz", "alpine-3.20"),
        ] {
            assert_eq!(source.parse::<Source>().unwrap().default_name().as_deref(), Some(name));
        }
    }

    #[test]
    fn other_sources_are_refused_by_name() {
        for (source, cause) in [
            ("debian:12", "registry"),
            ("docker://debian", "registry"),
            ("docker-archive:a.tar", "`docker-archive:`"),
            ("oci:", "no path"),
        ] {
            let message = source.parse::<Source>().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
