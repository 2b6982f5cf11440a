//! Adds an image to an OCI layout. Every file appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aenv_oci::{Digest, Hasher};
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, MediaType};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{Error, Result};

const MARKER: &str = "oci-layout";

pub(super) struct Layout(PathBuf);

impl Layout {
    pub fn create(dir: PathBuf) -> Result<Self> {
        let layout = Self(dir);
        let failed = |source| Error::Write { path: layout.0.clone(), source };
        fs::create_dir_all(&layout.0).map_err(failed)?;
        let _lock = layout.lock()?;
        if !layout.0.join(MARKER).exists() {
            if fs::read_dir(&layout.0).map_err(failed)?.next().is_some() {
                return Err(failed(io::Error::other("it has files in it and is not an OCI layout")));
            }
            layout.put(&layout.0.join(MARKER), br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        }
        fs::create_dir_all(layout.0.join("blobs/sha256")).map_err(failed)?;
        Ok(layout)
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// `file` must be in [`Self::dir`].
    pub fn adopt_blob(&self, digest: &Digest, file: NamedTempFile) -> Result<()> {
        let path = self.blob_path(digest);
        persist(file, &path).map_err(|source| Error::Write { path, source })
    }

    pub fn put_blob(&self, media_type: MediaType, bytes: &[u8]) -> Result<Descriptor> {
        let digest = Hasher::digest(bytes);
        self.put(&self.blob_path(&digest), bytes)?;
        Ok(Descriptor::new(media_type, bytes.len() as u64, digest))
    }

    /// Edits the index as plain JSON, so that fields which other tools wrote survive.
    pub fn set_tag(&self, tag: &str, mut manifest: Descriptor) -> Result<()> {
        let _lock = self.lock()?;
        let path = self.0.join("index.json");
        let mut index: serde_json::Map<String, Value> = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .map_err(|source| Error::Document { what: "index.json", source })?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                [("schemaVersion".into(), 2.into())].into_iter().collect()
            }
            Err(source) => return Err(Error::Read { what: path.display().to_string(), source }),
        };
        let mut manifests = index.get("manifests").and_then(Value::as_array).cloned().unwrap_or_default();
        manifests.retain(|other| other["annotations"][ANNOTATION_REF_NAME] != tag);
        manifest.set_annotations(Some([(ANNOTATION_REF_NAME.into(), tag.into())].into()));
        manifests.push(json!(manifest));
        index.insert("manifests".into(), manifests.into());
        self.put(&path, Value::from(index).to_string().as_bytes())
    }

    /// Keeps exports that run at the same time from losing each other's tags.
    fn lock(&self) -> Result<File> {
        let locked = File::open(&self.0).and_then(|folder| folder.lock().map(|()| folder));
        locked.map_err(|source| Error::Write { path: self.0.clone(), source })
    }

    fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.digest())
    }

    fn put(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let write = || {
            let mut file = super::temporary_file(&self.0)?;
            file.write_all(bytes)?;
            persist(file, path)
        };
        write().map_err(|source| Error::Write { path: path.into(), source })
    }
}

fn persist(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_data()?;
    Ok(file.persist(path).map(drop)?)
}
