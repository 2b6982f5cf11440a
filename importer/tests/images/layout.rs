//! Writes OCI layouts, a piece at a time so that a test can spoil any of them.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use aenv_importer::Source;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const MEDIA_TYPE: &str = "application/vnd.oci.image";

pub struct Layout {
    pub dir: TempDir,
    pub config: Value,
    /// The layers' descriptors.
    pub layers: Vec<Value>,
}

impl Layout {
    /// A finished layout of these uncompressed layers, tagged `latest`.
    pub fn of(tars: &[Vec<u8>]) -> Self {
        let rootfs = json!({ "type": "layers", "diff_ids": [] });
        let config = json!({ "os": "linux", "architecture": "amd64", "rootfs": rootfs });
        let mut layout = Self { dir: tempfile::tempdir().unwrap(), config, layers: Vec::new() };
        fs::create_dir_all(layout.dir.path().join("blobs/sha256")).unwrap();
        fs::write(layout.dir.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        tars.iter().for_each(|tar| layout.push(tar, tar));
        layout.publish();
        layout
    }

    /// Adds a layer whose blob is `blob` and whose configuration says that it unpacks to `tar`.
    pub fn push(&mut self, tar: &[u8], blob: &[u8]) {
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(tar).into());
        self.layers.push(self.blob("layer.v1.tar", blob));
    }

    /// Writes the configuration, the manifest and the index as they now are.
    pub fn publish(&self) {
        self.tag(&[("latest", self.manifest())]);
    }

    pub fn manifest(&self) -> Value {
        let config = self.blob("config.v1+json", self.config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": self.layers });
        self.blob("manifest.v1+json", manifest.to_string().as_bytes())
    }

    pub fn tag(&self, tags: &[(&str, Value)]) {
        let mut manifests = Vec::new();
        for (tag, mut descriptor) in tags.iter().cloned() {
            descriptor["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
            manifests.push(descriptor);
        }
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        fs::write(self.dir.path().join("index.json"), index.to_string()).unwrap();
    }

    /// Stores a blob and returns its descriptor.
    pub fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        let descriptor = json!({ "mediaType": format!("{MEDIA_TYPE}.{kind}"), "digest": digest(bytes), "size": bytes.len() });
        fs::write(self.path_of(&descriptor), bytes).unwrap();
        descriptor
    }

    pub fn path_of(&self, descriptor: &Value) -> PathBuf {
        self.dir.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn source(&self) -> Source {
        Source::Layout { dir: self.dir.path().into(), tag: None }
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
