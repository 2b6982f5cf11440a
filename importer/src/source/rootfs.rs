//! A bare root filesystem tar, as an image of one layer.

use std::io;
use std::path::Path;

use super::{Image, Layer, open};
use crate::digest::{Hasher, Hashing};
use crate::{Error, Result, archive, stream};

/// Reads the whole file to learn its digest. That is far quicker than converting it, and lets an unchanged
/// tar, or the same tar as the first layer of an OCI image, find its earlier conversion.
pub(super) fn load(path: &Path) -> Result<Image> {
    let label = path.display().to_string();
    let blob = open(path)?;
    let digest = || {
        let mut tar = Hashing::new(stream::decompress(blob)?, Hasher::sha256());
        io::copy(&mut tar, &mut io::sink())?;
        Ok::<_, archive::Error>(tar.hasher.finish())
    };
    let diff_id = digest().map_err(|error| Error::Layer { layer: label.clone(), source: error.into() })?;
    let path = path.to_owned();
    let layer = Layer { label, diff_id, descriptor: None, open: Box::new(move || open(&path)) };
    Ok(Image { layers: vec![layer], config: Default::default() })
}
