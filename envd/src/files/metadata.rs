//! The keys and values that clients attach to files, kept as extended attributes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use http::HeaderMap;

use crate::error::{Error, Result};

const HEADER_PREFIX: &str = "x-metadata-";
const ATTRIBUTE_PREFIX: &str = "user.e2b.";

/// ext4 keeps all of a file's attributes in one block.
const MAX_TOTAL_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 255;

pub type Metadata = BTreeMap<String, String>;

pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let metadata: Metadata = headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix(HEADER_PREFIX)?, value)))
        .map(|(key, value)| (key.into(), String::from_utf8_lossy(value.as_bytes()).into()))
        .collect();
    if let Some(key) = metadata.keys().find(|key| key.is_empty() || attribute(key).len() > MAX_NAME_BYTES) {
        return Err(Error::invalid(format_args!("the metadata key '{key}' is empty or too long")));
    }
    if metadata.iter().map(|(key, value)| attribute(key).len() + value.len()).sum::<usize>() > MAX_TOTAL_BYTES
    {
        return Err(Error::invalid(format_args!("the metadata is longer than {MAX_TOTAL_BYTES} bytes")));
    }
    Ok(metadata)
}

/// A filesystem that has no attributes has no metadata.
pub fn read(path: &Path) -> Metadata {
    keys(path)
        .filter_map(|key| {
            let value = xattr::get_deref(path, attribute(&key)).ok()??;
            Some((key, String::from_utf8_lossy(&value).into()))
        })
        .collect()
}

pub fn replace(path: &Path, metadata: &Metadata) -> io::Result<()> {
    keys(path).try_for_each(|key| xattr::remove_deref(path, attribute(&key)))?;
    metadata.iter().try_for_each(|(key, value)| xattr::set_deref(path, attribute(key), value.as_bytes()))
}

fn keys(path: &Path) -> impl Iterator<Item = String> {
    let names = xattr::list_deref(path).into_iter().flatten();
    names.filter_map(|name| Some(name.to_str()?.strip_prefix(ATTRIBUTE_PREFIX)?.to_owned()))
}

fn attribute(key: &str) -> String {
    format!("{ATTRIBUTE_PREFIX}{key}")
}
