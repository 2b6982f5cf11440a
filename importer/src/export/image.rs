//! Exports a disk as a plain OCI image of one layer, to a layout or to a registry.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use aenv_oci::{Client, Digest, Hasher, Reference, Version};
use aenv_registry_cache::{Disk, Registry, RunConfig};
use flate2::Compression;
use flate2::write::GzEncoder;
use oci_spec::image::{Descriptor, MediaType};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::layout::Layout;
use super::tree::{TreeError, TreeReport, write_tar};
use crate::digest::Hashing;
use crate::error::blocking;
use crate::stored_disk::StoredDisk;
use crate::{Error, Result, scratch_dir};

const BUFFER_SIZE: usize = 256 << 10;

#[derive(Clone, Debug)]
pub enum Destination {
    /// Made if it is missing. The layout's other tags stay.
    Layout {
        dir: PathBuf,
        tag: String,
    },
    Registry {
        client: Client,
        reference: Reference,
    },
}

#[derive(Clone, Debug)]
pub struct Exported {
    pub manifest: Digest,
    /// Compressed.
    pub layer_size: u64,
    pub tree: TreeReport,
}

/// An image that is ready to be published.
struct Packed {
    layer_file: NamedTempFile,
    layer: Digest,
    config: Vec<u8>,
    manifest: Vec<u8>,
    exported: Exported,
}

/// The tag is set last, so an export that fails or is killed leaves the destination's images as they were.
pub async fn export_oci(
    registry: &Registry,
    disk: &Disk,
    config: &RunConfig,
    destination: &Destination,
) -> Result<Exported> {
    let stored = StoredDisk::open(registry, disk).await?;
    registry.verify(&stored.stack).await?;
    let config = config.clone();
    match destination.clone() {
        Destination::Layout { dir, tag } => {
            blocking(move || {
                let layout = Layout::create(dir)?;
                let packed = pack(&stored, &config, layout.dir())?;
                layout.adopt_blob(&packed.layer, packed.layer_file)?;
                layout.put_blob(MediaType::ImageConfig, &packed.config)?;
                layout.set_tag(&tag, layout.put_blob(MediaType::ImageManifest, &packed.manifest)?)?;
                Ok(packed.exported)
            })
            .await
        }
        Destination::Registry { client, reference } => {
            if matches!(reference.version(), Version::Digest(_)) {
                return Err(Error::Invalid("export to a tag: the digest is known only afterwards".into()));
            }
            let Packed { layer_file, layer, config, manifest, exported } =
                blocking(move || pack(&stored, &config, &scratch_dir())).await?;
            let repository = client.repository(&reference);
            repository.push_blob(&Hasher::digest(&config), config.into()).await?;
            repository.push_file(&layer, layer_file.path()).await?;
            repository
                .push_manifest(reference.version(), MediaType::ImageManifest.as_ref(), manifest.into())
                .await?;
            Ok(exported)
        }
    }
}

/// Writes the layer to a temporary file in `folder`, and describes it.
fn pack(disk: &StoredDisk, run: &RunConfig, folder: &Path) -> Result<Packed> {
    let layer_file =
        super::temporary_file(folder).map_err(|source| Error::Write { path: folder.into(), source })?;
    let write = || {
        let blob = Hashing::new(layer_file.as_file(), Hasher::sha256());
        let tar = Hashing::new(GzEncoder::new(blob, Compression::default()), Hasher::sha256());
        let (tar, tree) = write_tar(disk, disk.size, BufWriter::with_capacity(BUFFER_SIZE, tar))?;
        let tar = tar.into_inner().map_err(io::IntoInnerError::into_error)?;
        let mut blob = tar.inner.finish()?;
        blob.flush()?;
        Ok::<_, TreeError>((tar.hasher.finish(), blob.hasher.finish(), blob.length, tree))
    };
    let (diff_id, layer, layer_size, tree) = write()?;

    let mut config = configuration(run, &[diff_id]);
    config["history"] = json!([{ "created_by": "aenv-image export" }]);
    let config = config.to_string().into_bytes();
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MediaType::ImageManifest,
        "config": Descriptor::new(MediaType::ImageConfig, config.len() as u64, Hasher::digest(&config)),
        "layers": [Descriptor::new(MediaType::ImageLayerGzip, layer_size, layer.clone())],
    });
    let manifest = manifest.to_string().into_bytes();
    let exported = Exported { manifest: Hasher::digest(&manifest), layer_size, tree };
    Ok(Packed { layer_file, layer, config, manifest, exported })
}

pub(crate) fn configuration(run: &RunConfig, diff_ids: &[Digest]) -> Value {
    let RunConfig { env, user, workdir, entrypoint, cmd, .. } = run;
    let env: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Env": env,
            "User": user.as_deref().unwrap_or_default(),
            "WorkingDir": workdir.as_deref().unwrap_or_default(),
            "Entrypoint": entrypoint,
            "Cmd": cmd,
        },
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
    })
}
