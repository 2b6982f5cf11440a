//! overlaybd layers have no media type of their own: a manifest marks them by annotations.

use std::collections::BTreeMap;

use aenv_oci::Digest;
use aenv_overlaybd::{MAX_LAYERS, StackError};
use oci_spec::image::Descriptor;

use super::{Error, Result};

const PREFIX: &str = "containerd.io/snapshot/overlaybd/";
const BLOB_DIGEST: &str = "blob-digest";
const BLOB_SIZE: &str = "blob-size";
const VERSION: &str = "version";
const FILESYSTEM: &str = "blob-fs-type";

/// Whether a manifest's layers are blocks of a disk, or turboOCI, and so not tars of files.
pub fn is_overlaybd(layers: &[Descriptor]) -> bool {
    layers.iter().any(|layer| is_turbo(layer) || get(layer, BLOB_DIGEST).and(get(layer, BLOB_SIZE)).is_some())
}

/// The layers that hold the disk: all but a prefetch trace.
pub(super) fn disk_layers(layers: &[Descriptor]) -> Result<Vec<Descriptor>> {
    if layers.iter().any(is_turbo) {
        return Err(Error::TurboOci);
    }
    let is_trace = |layer: &Descriptor| get(layer, "acceleration-layer") == Some("yes");
    let layers: Vec<_> = layers.iter().filter(|layer| !is_trace(layer)).cloned().collect();
    if layers.len() > MAX_LAYERS {
        return Err(StackError::TooDeep(layers.len()).into());
    }
    match layers.last().and_then(|top| get(top, FILESYSTEM)) {
        None | Some("" | "ext4") => Ok(layers),
        Some(other) => Err(Error::Filesystem(other.into())),
    }
}

/// Copy tools gzip whatever is labelled a tar, and keep its annotations. No range of that is usable.
pub(super) fn was_recompressed(layer: &Descriptor) -> bool {
    get(layer, BLOB_DIGEST).is_some_and(|digest| digest != layer.digest().as_ref())
}

/// What marks a blob as a native layer.
pub(super) fn of_layer(digest: &Digest, size: u64) -> BTreeMap<String, String> {
    let (digest, size) = (digest.to_string(), size.to_string());
    [(BLOB_DIGEST, digest), (BLOB_SIZE, size), (VERSION, "0.1.0".into()), (FILESYSTEM, "ext4".into())]
        .map(|(key, value)| (format!("{PREFIX}{key}"), value))
        .into()
}

fn is_turbo(layer: &Descriptor) -> bool {
    get(layer, "turbo-oci/target-digest").or(get(layer, "fastoci/target-digest")).is_some()
        || matches!(get(layer, VERSION), Some("0.1.0-turbo.ociv1" | "0.1.0-fastoci"))
}

fn get<'a>(layer: &'a Descriptor, key: &str) -> Option<&'a str> {
    layer.annotations().as_ref()?.get(&format!("{PREFIX}{key}")).map(String::as_str)
}
