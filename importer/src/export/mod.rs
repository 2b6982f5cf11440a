//! Writes a stored disk out: block for block, or as an image of the files on it.

mod image;
mod layout;
mod raw;
pub(crate) mod tree;

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub(crate) use image::configuration;
pub use image::{Destination, Exported, export_oci};
pub use raw::export_raw;
use tempfile::NamedTempFile;
pub use tree::{TreeError, TreeReport};

/// With the mode of an ordinary file, since it is meant to be renamed into one.
fn temporary_file(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".aenv-export")
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(folder)
}
