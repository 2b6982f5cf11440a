//! A bare root filesystem tar, as an image of one layer.

use std::path::Path;

use super::{Image, Layer, Layers, open};
use crate::archive::{self, EndMarker, Reader};
use crate::digest::{Hasher, Hashing};
use crate::{Error, Result, stream};

/// Reads the whole file to learn its digest. That is far quicker than converting it, and lets an unchanged
/// tar, or the same tar as the first layer of an OCI image, find its earlier conversion.
pub(super) fn load(path: &Path, disk_size: u64) -> Result<Image> {
    let label = path.display().to_string();
    let mut blob = open(path)?;
    let mut measure = || {
        let size = blob.metadata()?.len();
        let mut tar = Hashing::new(stream::decompress(&mut blob)?, Hasher::sha256());
        let mut entries = Reader::new(&mut tar, EndMarker::Required, disk_size);
        while entries.next_entry()?.is_some() {}
        entries.finish()?;
        Ok::<_, archive::Error>((tar.hasher.finish(), size))
    };
    let (diff_id, size) =
        measure().map_err(|error| Error::Layer { layer: label.clone(), source: error.into() })?;
    let path = path.to_owned();
    let open = Box::new(move || Ok(Box::new(open(&path)?) as _));
    let layer = Layer { label, diff_id, descriptor: None, size, end_marker: EndMarker::Required, open };
    Ok(Image { layers: Layers::Tars(vec![layer]), config: Default::default(), name: None })
}
