//! What `docker save` writes: `manifest.json`, which lists each image's configuration and layers by path.

use std::sync::Arc;

use aenv_oci::{Digest, Reference};
use oci_spec::image::{Descriptor, MediaType};
use serde::Deserialize;

use super::configuration::{self, Configuration};
use super::files::Files;
use super::manifest::{parse, read_document};
use super::{Image, Layer, Layers};
use crate::archive::EndMarker;
use crate::digest::Hasher;
use crate::{Error, Result};

const MANIFEST: &str = "manifest.json";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub(super) fn load(files: Files, wanted: Option<&str>) -> Result<Image> {
    if !files.has(MANIFEST) {
        let other =
            if files.has("index.json") { "oci-archive:" } else { "rootfs: if it is from `docker export`" };
        let path = files.path().display();
        return Err(Error::Invalid(format!(
            "{path} has no {MANIFEST}, so it is not from `docker save`; use {other}"
        )));
    }
    let saved = choose(parse(MANIFEST, &read_document(MANIFEST, files.open(MANIFEST)?.0)?)?, wanted)?;

    let document = read_document(configuration::WHAT, files.open(&saved.config)?.0)?;
    if let Some(digest) = digest_in_name(&saved.config) {
        let mut hasher = Hasher::sha256();
        hasher.update(&document);
        hasher.verify(configuration::WHAT, &digest)?;
    }
    let configuration = Configuration::parse(&document)?;
    let paths = saved.layers.unwrap_or_default();

    let files = Arc::new(files);
    let mut layers = Vec::new();
    for (diff_id, path) in configuration.diff_ids(paths.len())?.into_iter().zip(paths) {
        let (files, size) = (files.clone(), files.open(&path)?.1);
        let digest = digest_in_name(&path).filter(|_| path.starts_with("blobs/"));
        layers.push(Layer {
            label: format!("layer {} ({path})", layers.len() + 1),
            diff_id,
            descriptor: digest.map(|digest| Descriptor::new(MediaType::ImageLayer, size, digest)),
            size,
            end_marker: EndMarker::Optional,
            open: Box::new(move || Ok(files.open(&path)?.0)),
        });
    }
    let name = saved.repo_tags.into_iter().flatten().next();
    Ok(Image { layers: Layers::Tars(layers), config: configuration.run_config(), name })
}

fn choose(mut images: Vec<Saved>, wanted: Option<&str>) -> Result<Saved> {
    let tags: Vec<_> = images.iter().flat_map(|image| image.repo_tags.iter().flatten().cloned()).collect();
    let known = if tags.is_empty() { "none".into() } else { tags.join(", ") };
    let Some(wanted) = wanted else {
        return match images.len() {
            1 => Ok(images.remove(0)),
            count => Err(Error::Invalid(format!(
                "the archive holds {count} images; choose one with docker-archive:FILE:TAG; its tags are: {known}"
            ))),
        };
    };
    let reference: Reference = wanted.parse()?;
    let matches = |tag: &String| tag.parse::<Reference>().is_ok_and(|tag| tag == reference);
    let found = images.into_iter().find(|image| image.repo_tags.iter().flatten().any(matches));
    found.ok_or(Error::NoSuchTag { tag: wanted.into(), known })
}

/// Tools call a file `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX`.
fn digest_in_name(path: &str) -> Option<Digest> {
    format!("sha256:{}", path.rsplit(['/', ':']).next()?.trim_end_matches(".json")).parse().ok()
}
