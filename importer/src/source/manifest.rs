//! From indexes to a manifest, its configuration and its layers, wherever the blobs are kept. OCI's and
//! Docker's documents have the same shape, so they are told apart by their fields and not by media types.

use std::io::{self, Read};
use std::sync::Arc;

use aenv_oci::MAX_MANIFEST_SIZE;
use aenv_registry_cache::Origin;
use oci_spec::image::Descriptor;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::configuration::{self, Configuration, runs_here};
use super::{Blob, Image, Layer, Layers, Overlaybd};
use crate::archive::EndMarker;
use crate::digest::{Hasher, Hashing};
use crate::overlaybd::is_overlaybd;
use crate::{Error, Result};

const MAX_NESTED_INDEXES: usize = 8;
const MANIFEST: &str = "the manifest";

pub(crate) trait Blobs: Send + Sync {
    /// The caller checks what it reads against the digest.
    fn open(&self, descriptor: &Descriptor) -> Result<Blob>;

    /// A manifest or an index, checked. Registries keep those apart from blobs.
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        fetch(MANIFEST, descriptor, self.open(descriptor)?)
    }

    /// Where another process can read the blobs later, if there is such a place.
    fn origin(&self) -> Option<Origin> {
        None
    }
}

#[derive(Deserialize)]
pub(super) struct Index {
    /// `None` if the document is a manifest.
    pub manifests: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Manifest {
    config: Descriptor,
    /// Builders write `null` for an image that has none.
    layers: Option<Vec<Descriptor>>,
}

/// The linux/amd64 image that `document`, a manifest or an index, leads to.
pub(super) fn load(blobs: Arc<dyn Blobs>, mut document: Vec<u8>) -> Result<Image> {
    for _ in 0..MAX_NESTED_INDEXES {
        match parse::<Index>(MANIFEST, &document)?.manifests {
            Some(candidates) => document = blobs.manifest(choose_platform(&candidates)?)?,
            None => return image(blobs, parse(MANIFEST, &document)?),
        }
    }
    Err(Error::Invalid(format!("the image has more than {MAX_NESTED_INDEXES} indexes inside one another")))
}

pub(super) fn choose_platform(candidates: &[Descriptor]) -> Result<&Descriptor> {
    let images = || candidates.iter().filter(|candidate| !is_attachment(candidate));
    let platforms = || images().filter_map(|image| Some((image, image.platform().as_ref()?)));
    platforms()
        .filter(|(_, platform)| runs_here(&platform.os().to_string(), &platform.architecture().to_string()))
        // No variant, or the lowest, runs on the most CPUs.
        .min_by_key(|(_, platform)| platform.variant())
        .map(|(image, _)| image)
        .or_else(|| images().find(|image| image.platform().is_none()))
        .ok_or_else(|| {
            let found: Vec<_> =
                platforms().map(|(_, found)| format!("{}/{}", found.os(), found.architecture())).collect();
            if found.is_empty() {
                Error::Invalid("the index lists no image".into())
            } else {
                Error::Platform(found.join(", "))
            }
        })
}

/// An attestation, a signature or the like, listed beside the image that it is about.
pub(super) fn is_attachment(entry: &Descriptor) -> bool {
    let image_types =
        ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
    entry.annotations().as_ref().is_some_and(|keys| keys.contains_key("vnd.docker.reference.type"))
        || entry.platform().is_none()
            && entry.artifact_type().as_ref().is_some_and(|kind| !image_types.contains(&kind.as_ref()))
}

fn image(blobs: Arc<dyn Blobs>, manifest: Manifest) -> Result<Image> {
    let descriptors = manifest.layers.unwrap_or_default();
    let document = fetch(configuration::WHAT, &manifest.config, blobs.open(&manifest.config)?)?;
    let configuration = Configuration::parse(&document)?;
    if is_overlaybd(&descriptors) {
        let layers = Layers::Overlaybd(Overlaybd::Image(descriptors, blobs));
        return Ok(Image { layers, config: configuration.run_config(), name: None });
    }
    let diff_ids = configuration.diff_ids(descriptors.len())?;

    let mut layers = Vec::new();
    for (descriptor, diff_id) in descriptors.iter().zip(diff_ids) {
        if descriptor.media_type().as_ref().ends_with("+encrypted") {
            return Err(Error::Unsupported("an image with encrypted layers".into()));
        }
        let (blobs, own) = (blobs.clone(), descriptor.clone());
        layers.push(Layer {
            label: format!("layer {} ({})", layers.len() + 1, descriptor.digest()),
            diff_id,
            descriptor: Some(descriptor.clone()),
            size: descriptor.size(),
            end_marker: EndMarker::Optional,
            open: Box::new(move || blobs.open(&own)),
        });
    }
    Ok(Image { layers: Layers::Tars(layers), config: configuration.run_config(), name: None })
}

fn fetch(what: &'static str, descriptor: &Descriptor, blob: Blob) -> Result<Vec<u8>> {
    let mut blob = Hashing::new(blob, Hasher::like(descriptor.digest())?);
    let document = read_document(what, &mut blob)?;
    check_blob(what, descriptor, blob)?;
    Ok(document)
}

/// Checks a blob that has been read to its end.
pub(crate) fn check_blob<R>(what: &'static str, descriptor: &Descriptor, blob: Hashing<R>) -> Result<()> {
    if blob.length != descriptor.size() {
        let digest = descriptor.digest().to_string();
        return Err(Error::Size { what, digest, expected: descriptor.size(), actual: blob.length });
    }
    Ok(blob.hasher.verify(what, descriptor.digest())?)
}

pub(super) fn read_document(what: &str, input: impl Read) -> Result<Vec<u8>> {
    let mut document = Vec::new();
    match input.take(MAX_MANIFEST_SIZE as u64 + 1).read_to_end(&mut document) {
        Ok(length) if length > MAX_MANIFEST_SIZE => Err(io::Error::other("it is over 16 MiB")),
        result => result.map(|_| document),
    }
    .map_err(|source| Error::Read { what: what.into(), source })
}

pub(super) fn parse<T: DeserializeOwned>(what: &'static str, document: &[u8]) -> Result<T> {
    serde_json::from_slice(document).map_err(|source| Error::Document { what, source })
}
