//! A folder of records, one file each.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use aenv_registry_cache::format::Format;
use serde::de::DeserializeOwned;

/// A damaged record, as a power cut can leave, is set aside and named to `lost`. One that is too new stops the server.
pub fn read_all<T: DeserializeOwned>(
    folder: &Path,
    format: Format,
    mut lost: impl FnMut(&str),
) -> io::Result<Vec<T>> {
    fs::create_dir_all(folder)?;
    let mut records = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if let Some(extension) = path.extension() {
            // A write that was cut short.
            if extension == "new" {
                remove(&path)?;
            }
            continue;
        }
        match format.read_file(&path) {
            Ok(record) => records.push(record),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::error!(path = %path.display(), %error, "a {} is lost", format.name);
                lost(&path.file_name().unwrap_or_default().to_string_lossy());
                fs::rename(&path, path.with_extension("damaged"))?;
            }
            Err(error) => {
                return Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())));
            }
        }
    }
    Ok(records)
}

/// Removing what is not there succeeds.
pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Waits until a record, and its name, are on the disk. It blocks.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()?;
    File::open(path.with_file_name(""))?.sync_all()
}
