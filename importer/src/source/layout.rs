//! An OCI image layout: `index.json`, and blobs named by their digests.

use std::sync::Arc;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor};

use super::files::Files;
use super::manifest::{self, Blobs, Index};
use super::{Blob, Image};
use crate::{Error, Result};

const INDEX: &str = "index.json";
/// Docker and containerd keep the whole reference here, and only its tag under the standard key.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

impl Blobs for Files {
    fn open(&self, descriptor: &Descriptor) -> Result<Blob> {
        // A parsed digest has no slashes, so this stays inside a folder.
        let digest = descriptor.digest();
        Ok(Files::open(self, &format!("blobs/{}/{}", digest.algorithm(), digest.digest()))?.0)
    }
}

pub(super) fn load(files: Files, tag: Option<&str>) -> Result<Image> {
    if files.path().exists() && !files.has(INDEX) {
        let hint = match &files {
            Files::Folder(path) if path.is_file() => "; for a tar of one, use oci-archive:",
            Files::Archive { .. } if files.has("manifest.json") => "; use docker-archive:",
            _ => "",
        };
        let path = files.path().display();
        return Err(Error::Invalid(format!("{path} is not an OCI layout: it has no {INDEX}{hint}")));
    }
    let index: Index = manifest::parse(INDEX, &manifest::read_document(INDEX, files.open(INDEX)?.0)?)?;
    let candidates = tagged(&index.manifests.unwrap_or_default(), tag)?;
    let chosen = manifest::choose_platform(&candidates)?;
    let is_rival = |other: &Descriptor| {
        other.digest() != chosen.digest()
            && other.platform() == chosen.platform()
            && !manifest::is_attachment(other)
    };
    if candidates.iter().any(is_rival) {
        return Err(Error::Invalid(format!(
            "{} holds several images that no tag tells apart; write each with a tag of its own",
            files.path().display()
        )));
    }
    let name = names(chosen).find(|name| name.contains([':', '/'])).map(Into::into);
    let document = files.manifest(chosen)?;
    Ok(Image { name, ..manifest::load(Arc::new(files), document)? })
}

/// The manifests that have the tag. With no tag given, that is the only tag there is, or else `latest`.
fn tagged(manifests: &[Descriptor], tag: Option<&str>) -> Result<Vec<Descriptor>> {
    let mut tags: Vec<_> = manifests.iter().filter_map(|manifest| names(manifest).next()).collect();
    tags.sort_unstable();
    tags.dedup();
    let wanted = match (tag, &tags[..]) {
        (None, []) => return Ok(manifests.to_vec()),
        (Some(tag), _) | (None, &[tag]) => tag,
        (None, _) => "latest",
    };
    let found: Vec<_> =
        manifests.iter().filter(|manifest| names(manifest).any(|name| name == wanted)).collect();
    let known = || if tags.is_empty() { "none".into() } else { tags.join(", ") };
    match found.first() {
        None => Err(Error::NoSuchTag { tag: wanted.into(), known: known() }),
        Some(first) if found.iter().any(|other| names(other).next() != names(first).next()) => {
            Err(Error::Invalid(format!(
                "several images have the tag {wanted:?}; give one of these as the tag: {}",
                known()
            )))
        }
        Some(_) => Ok(found.into_iter().cloned().collect()),
    }
}

/// The fullest first.
fn names(manifest: &Descriptor) -> impl Iterator<Item = &str> {
    let annotation = |key| manifest.annotations().as_ref()?.get(key).map(String::as_str);
    [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME].into_iter().filter_map(annotation)
}
