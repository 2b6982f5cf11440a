//! An OCI image layout: a folder with `index.json`, and blobs named by their digests.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, Digest, ImageIndex};

use super::manifest::{self, Blobs};
use super::{Blob, Image, open};
use crate::{Error, Result};

struct Layout(PathBuf);

impl Blobs for Layout {
    fn open(&self, digest: &Digest) -> Result<Blob> {
        // A parsed digest has no slashes, so this stays inside the folder.
        open(&self.0.join("blobs").join(digest.algorithm().as_ref()).join(digest.digest()))
    }
}

pub(super) fn load(dir: &Path, tag: Option<&str>) -> Result<Image> {
    let path = dir.join("index.json");
    if dir.is_dir() && !path.exists() {
        return Err(Error::Invalid(format!("{} is not an OCI layout: it has no index.json", dir.display())));
    }
    let index: ImageIndex =
        manifest::parse("index.json", &manifest::read_document("index.json", open(&path)?)?)?;
    manifest::load(Arc::new(Layout(dir.to_owned())), tagged(index.manifests(), tag)?)
}

/// The manifests that have the tag. With no tag given, that is the only tag there is, or else `latest`.
fn tagged(manifests: &[Descriptor], tag: Option<&str>) -> Result<Vec<Descriptor>> {
    let mut tags: Vec<_> = manifests.iter().filter_map(tag_of).collect();
    tags.sort_unstable();
    tags.dedup();
    let wanted = match (tag, &tags[..]) {
        (None, []) => return Ok(manifests.to_vec()),
        (Some(tag), _) | (None, &[tag]) => tag,
        (None, _) => "latest",
    };
    if !tags.contains(&wanted) {
        let known = if tags.is_empty() { "none".into() } else { tags.join(", ") };
        return Err(Error::NoSuchTag { tag: wanted.into(), known });
    }
    Ok(manifests.iter().filter(|manifest| tag_of(manifest) == Some(wanted)).cloned().collect())
}

fn tag_of(manifest: &Descriptor) -> Option<&str> {
    manifest.annotations().as_ref()?.get(ANNOTATION_REF_NAME).map(String::as_str)
}
