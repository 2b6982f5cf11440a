//! A bare root filesystem tar, as an image of one layer.

use std::path::Path;

use super::{Image, Layer, Layers, open};
use crate::apply::clean;
use crate::archive::{self, EndMarker, Reader};
use crate::digest::{Hasher, Hashing};
use crate::{Error, Result, stream};

/// Two names at the top of a tar that show it to hold an image, and the kind of source that it then is.
const IMAGE_ARCHIVES: [([&[u8]; 2], &str); 2] = [
    ([b"manifest.json", b"repositories"], "docker-archive"),
    ([b"index.json", b"oci-layout"], "oci-archive"),
];

/// Reads the whole file to learn its digest. That is far quicker than converting it, and lets an unchanged
/// tar, or the same tar as the first layer of an OCI image, find its earlier conversion.
pub(super) fn load(path: &Path, disk_size: u64) -> Result<Image> {
    let label = path.display().to_string();
    let mut blob = open(path)?;
    let mut unseen = IMAGE_ARCHIVES.map(|(names, kind)| (names.to_vec(), kind));
    let mut measure = || {
        let size = blob.metadata()?.len();
        let mut tar = Hashing::new(stream::decompress(&mut blob)?, Hasher::sha256());
        let mut entries = Reader::new(&mut tar, EndMarker::Required, disk_size);
        while let Some(entry) = entries.next_entry()? {
            if let [top] = clean(&entry.path)[..] {
                unseen.iter_mut().for_each(|(names, _)| names.retain(|&name| name != top));
            }
        }
        entries.finish()?;
        Ok::<_, archive::Error>((tar.hasher.finish(), size))
    };
    let (diff_id, size) =
        measure().map_err(|error| Error::Layer { layer: label.clone(), source: error.into() })?;
    if let Some((_, kind)) = unseen.iter().find(|(names, _)| names.is_empty()) {
        return Err(Error::Invalid(format!("{label} holds an image, not a root filesystem; use {kind}:")));
    }
    let path = path.to_owned();
    let open = Box::new(move || Ok(Box::new(open(&path)?) as _));
    let layer = Layer { label, diff_id, descriptor: None, size, end_marker: EndMarker::Required, open };
    Ok(Image { layers: Layers::Tars(vec![layer]), config: Default::default(), name: None })
}
