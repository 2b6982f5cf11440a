//! Publishing a stored disk as an overlaybd image in a registry.

use aenv_oci::{Digest, Hasher, Pushed, Repository, Version};
use aenv_registry_cache::{Disk, Registry, RunConfig};
use serde_json::json;

use super::export::{WrittenBlob, plan};
use super::{Result, annotations};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

#[derive(Clone, Debug)]
pub struct PushedImage {
    /// Of its manifest.
    pub digest: Digest,
    pub layers: usize,
    /// Not counting blobs that the repository had already.
    pub bytes_uploaded: u64,
}

/// The manifest goes last, so a push that fails sets no tag. One blob at a time lies in the temporary
/// folder, because its digest and its tar header depend on all of it.
pub async fn push(
    registry: &Registry,
    disk: &Disk,
    config: &RunConfig,
    repository: &Repository,
    version: &Version,
) -> Result<PushedImage> {
    let (mut layers, mut diff_ids, mut bytes_uploaded) = (Vec::new(), Vec::new(), 0);
    for plan in plan(registry, disk).await? {
        let WrittenBlob { file, digest, size } = plan.write(&crate::scratch_dir()).await?;
        if repository.push_file(&digest, file.path()).await? == Pushed::Uploaded {
            bytes_uploaded += size;
        }
        let annotations = annotations::of_layer(&digest, size);
        layers.push(
            json!({ "mediaType": LAYER_TYPE, "digest": digest, "size": size, "annotations": annotations }),
        );
        // The blob is labelled an uncompressed tar, so its diff ID is its own digest.
        diff_ids.push(digest);
    }

    let config = crate::export::configuration(config, &diff_ids).to_string();
    let (digest, size) = (Hasher::digest(config.as_bytes()), config.len());
    repository.push_blob(&digest, config.into()).await?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": { "mediaType": CONFIG_TYPE, "digest": digest, "size": size },
        "layers": layers,
    });
    let digest = repository.push_manifest(version, MANIFEST_TYPE, manifest.to_string().into()).await?;
    Ok(PushedImage { digest, layers: layers.len(), bytes_uploaded })
}
