//! From indexes to a manifest, its configuration and its layers, wherever the blobs are kept. OCI's and
//! Docker's documents have the same shape, so media types are not looked at.

use std::io::{self, Read};
use std::sync::Arc;

use oci_spec::image::{Arch, Descriptor, Digest, ImageConfiguration, ImageManifest, Os};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Blob, Image, Layer};
use crate::digest::{Hasher, Hashing};
use crate::{Error, Result};

/// Registries commonly refuse manifests over 4 MiB; a configuration with a long history can be larger.
const MAX_DOCUMENT_SIZE: u64 = 16 << 20;
const MAX_NESTED_INDEXES: usize = 8;

/// Marks a layer that is overlaybd data, not a tar of files.
const OVERLAYBD_ANNOTATION: &str = "containerd.io/snapshot/overlaybd/blob-digest";

pub(super) trait Blobs: Send + Sync {
    /// The caller checks what it reads against the digest.
    fn open(&self, digest: &Digest) -> Result<Blob>;
}

#[derive(Deserialize)]
struct MaybeIndex {
    manifests: Option<Vec<Descriptor>>,
}

/// The linux/amd64 image among `candidates`, which may be manifests or indexes.
pub(super) fn load(blobs: Arc<dyn Blobs>, mut candidates: Vec<Descriptor>) -> Result<Image> {
    for _ in 0..MAX_NESTED_INDEXES {
        let document = fetch(&*blobs, "the manifest", choose_platform(&candidates)?)?;
        match parse::<MaybeIndex>("the manifest", &document)?.manifests {
            Some(manifests) => candidates = manifests,
            None => return image(blobs, &parse("the manifest", &document)?),
        }
    }
    Err(Error::Invalid(format!("the image has more than {MAX_NESTED_INDEXES} indexes inside one another")))
}

fn choose_platform(candidates: &[Descriptor]) -> Result<&Descriptor> {
    let platforms =
        || candidates.iter().filter_map(|candidate| Some((candidate, candidate.platform().as_ref()?)));
    platforms()
        .filter(|(_, platform)| runs_here(platform.os(), platform.architecture()))
        // No variant, or the lowest, runs on the most CPUs.
        .min_by_key(|(_, platform)| platform.variant())
        .map(|(candidate, _)| candidate)
        .or_else(|| candidates.iter().find(|candidate| candidate.platform().is_none()))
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

fn runs_here(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::Amd64
}

fn image(blobs: Arc<dyn Blobs>, manifest: &ImageManifest) -> Result<Image> {
    let what = "the image's configuration";
    let configuration: ImageConfiguration = parse(what, &fetch(&*blobs, what, manifest.config())?)?;
    if !runs_here(configuration.os(), configuration.architecture()) {
        return Err(Error::Platform(format!("{}/{}", configuration.os(), configuration.architecture())));
    }
    let (descriptors, diff_ids) = (manifest.layers(), configuration.rootfs().diff_ids());
    if descriptors.len() != diff_ids.len() {
        let (listed, described) = (descriptors.len(), diff_ids.len());
        return Err(Error::Invalid(format!(
            "the manifest has {listed} layers, but the configuration {described}"
        )));
    }

    let mut layers = Vec::new();
    for (descriptor, diff_id) in descriptors.iter().zip(diff_ids) {
        if descriptor.annotations().as_ref().is_some_and(|keys| keys.contains_key(OVERLAYBD_ANNOTATION)) {
            return Err(Error::Unsupported("an image in overlaybd or turboOCI form".into()));
        }
        let (blobs, digest) = (blobs.clone(), descriptor.digest().clone());
        layers.push(Layer {
            label: format!("layer {} ({digest})", layers.len() + 1),
            diff_id: diff_id
                .parse()
                .map_err(|_| Error::Invalid(format!("{diff_id:?} in {what} is not a digest")))?,
            descriptor: Some(descriptor.clone()),
            open: Box::new(move || blobs.open(&digest)),
        });
    }
    Ok(Image { layers, config: configuration.config().clone().unwrap_or_default() })
}

fn fetch(blobs: &dyn Blobs, what: &'static str, descriptor: &Descriptor) -> Result<Vec<u8>> {
    let mut blob = Hashing::new(blobs.open(descriptor.digest())?, Hasher::like(descriptor.digest())?);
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
    blob.hasher.verify(what, descriptor.digest())
}

pub(super) fn read_document(what: &str, input: impl Read) -> Result<Vec<u8>> {
    let mut document = Vec::new();
    match input.take(MAX_DOCUMENT_SIZE + 1).read_to_end(&mut document) {
        Ok(length) if length as u64 > MAX_DOCUMENT_SIZE => Err(io::Error::other("it is over 16 MiB")),
        result => result.map(|_| document),
    }
    .map_err(|source| Error::Read { what: what.into(), source })
}

pub(super) fn parse<T: DeserializeOwned>(what: &'static str, document: &[u8]) -> Result<T> {
    serde_json::from_slice(document).map_err(|source| Error::Document { what, source })
}
