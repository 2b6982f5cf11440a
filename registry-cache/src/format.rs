//! The envelope around every record that aenv keeps, in the store or on a node.
//!
//! ```text
//! magic (8)   version (4, little-endian)   body   the first 16 bytes of the BLAKE3 hash of all before
//! ```
//!
//! The envelope itself never changes, so a reader can tell a newer record from a damaged one.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

const CHECKSUM_SIZE: usize = 16;

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
pub enum FormatError {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it has version {found} of the {format} format, and this aenv reads up to {known}; upgrade aenv")]
    Newer { format: &'static str, found: u32, known: u32 },
}

impl FormatError {
    pub(crate) fn damaged(reason: impl ToString) -> Self {
        Self::Damaged(reason.to_string())
    }
}

/// One kind of record, at the version that this program writes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub magic: [u8; 8],
    pub version: u32,
}

impl Format {
    pub(crate) fn header(self) -> Vec<u8> {
        [&self.magic[..], &self.version.to_le_bytes()].concat()
    }

    pub fn seal(self, body: &[u8]) -> Vec<u8> {
        let mut bytes = self.header();
        bytes.extend_from_slice(body);
        let checksum = blake3::hash(&bytes);
        bytes.extend_from_slice(&checksum.as_bytes()[..CHECKSUM_SIZE]);
        bytes
    }

    /// Checks the envelope and returns the body.
    pub fn open(self, bytes: &[u8]) -> Result<&[u8], FormatError> {
        let (sealed, checksum) =
            bytes.split_last_chunk::<CHECKSUM_SIZE>().ok_or_else(|| FormatError::damaged("too short"))?;
        let mut cursor = Cursor(sealed);
        if cursor.array()? != self.magic {
            return Err(FormatError::damaged(format!("not a {} record", self.name)));
        }
        if !blake3::hash(sealed).as_bytes().starts_with(checksum) {
            return Err(FormatError::damaged("wrong checksum"));
        }
        match cursor.u32()? {
            found if found > self.version => {
                Err(FormatError::Newer { format: self.name, found, known: self.version })
            }
            _ => Ok(cursor.0),
        }
    }

    pub fn seal_json(self, value: &impl Serialize) -> Vec<u8> {
        self.seal(&serde_json::to_vec(value).expect("records have only string keys and UTF-8 text"))
    }

    pub fn open_json<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, FormatError> {
        serde_json::from_slice(self.open(bytes)?).map_err(FormatError::damaged)
    }

    /// Replaces a private local file in one step. It is not synced.
    pub fn write_file(self, path: &Path, value: &impl Serialize) -> io::Result<()> {
        let staged = path.with_extension("new");
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
        let written = file.write_all(&self.seal_json(value)).and_then(|()| fs::rename(&staged, path));
        written.inspect_err(|_| drop(fs::remove_file(&staged)))
    }

    /// A damaged file gives [`io::ErrorKind::InvalidData`], a newer one [`io::ErrorKind::Unsupported`].
    pub fn read_file<T: DeserializeOwned>(self, path: &Path) -> io::Result<T> {
        self.open_json(&fs::read(path)?).map_err(|error| match error {
            FormatError::Damaged(_) => io::Error::new(io::ErrorKind::InvalidData, error),
            FormatError::Newer { .. } => io::Error::new(io::ErrorKind::Unsupported, error),
        })
    }
}

/// Checks that a record of any format is whole.
pub(crate) fn check_envelope(bytes: &[u8]) -> Result<(), FormatError> {
    let magic = Cursor(bytes).array()?;
    Format { name: "whole", magic, version: u32::MAX }.open(bytes).map(drop)
}

/// Reads little-endian fields from the front of a body.
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], FormatError> {
        self.0.split_off(..count).ok_or_else(|| FormatError::damaged("too short"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        Ok(self.bytes(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32, FormatError> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, FormatError> {
        self.array().map(u64::from_le_bytes)
    }

    /// A 4-byte count and that many items.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, FormatError>,
    ) -> Result<Vec<T>, FormatError> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }
}

/// The counterpart of [`Cursor::list`].
pub(crate) fn put_list<T>(out: &mut Vec<u8>, items: &[T], mut put: impl FnMut(&mut Vec<u8>, &T)) {
    out.extend(u32::try_from(items.len()).expect("lists are bounded by a disk's blocks").to_le_bytes());
    items.iter().for_each(|item| put(out, item));
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEST: Format = Format { name: "test", magic: *b"AENVTEST", version: 1 };

    #[test]
    fn bytes_are_pinned() {
        assert_eq!(
            hex::encode(TEST.seal(b"hi")),
            "41454e5654455354010000006869b1b071c26f5bae767ec5d892cef8c7dc"
        );
    }

    #[test]
    fn every_flipped_or_missing_byte_is_noticed() {
        let sealed = TEST.seal(b"some body");
        assert_eq!(TEST.open(&sealed), Ok(&b"some body"[..]));
        for at in 0..sealed.len() {
            let mut flipped = sealed.clone();
            flipped[at] ^= 2;
            assert!(matches!(TEST.open(&flipped), Err(FormatError::Damaged(_))));
            assert!(matches!(TEST.open(&sealed[..at]), Err(FormatError::Damaged(_))));
        }
    }

    #[test]
    fn a_newer_version_is_refused_by_name() {
        let sealed = Format { version: 2, ..TEST }.seal(b"");
        assert_eq!(TEST.open(&sealed), Err(FormatError::Newer { format: "test", found: 2, known: 1 }));
    }
}
