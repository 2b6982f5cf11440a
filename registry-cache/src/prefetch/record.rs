//! A layer's startup record, and the copy of its chunks.
//!
//! ```text
//! startup/xx/LAYER, an "AENVSTRT" record:
//!   layer ID (32), revision (4), when it was written, in Unix seconds (8)
//!   count (4), count × { chunk's number (4), its frame's length in the copy, or 0 (4), age (1) }
//!   length (4), bytes                              the copy, if it is small
//!   count (4), count × { length (4), bytes }       with a copy: the layer's record and locator, as they were
//! startup/xx/LAYER.copy:
//!   "AENVSCPY", version (4), the frames in the record's order
//! ```
//!
//! The copy is written first, and under a fixed name so that none is left behind. A reader may thus find a
//! record and a copy that do not belong together; the chunks' hashes show that, and it reads the packs.

use std::sync::Arc;

use bytes::Bytes;

use crate::fetch::{Copied, Wanted};
use crate::format::{Cursor, Format, FormatError, put_list};
use crate::{Layer, LayerId};

const STARTUP: Format = Format { name: "startup", magic: *b"AENVSTRT", version: 1 };
pub const COPY: Format = Format { name: "startup copy", magic: *b"AENVSCPY", version: 1 };

pub fn record_key(layer: LayerId) -> String {
    format!("startup/{:02x}/{layer}", layer.0[0])
}

pub fn copy_key(layer: LayerId) -> String {
    format!("{}.copy", record_key(layer))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub chunk: u32,
    pub frame_length: u32,
    /// How many revisions in a row were made by starts that did not read it.
    pub age: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub layer: LayerId,
    pub revision: u32,
    pub written_at: u64,
    /// In the order in which they were first read.
    pub entries: Vec<Entry>,
    /// Empty if there is no copy, or if it is an object of its own.
    pub inline_copy: Bytes,
}

impl Record {
    pub fn has_copy(&self) -> bool {
        self.entries.iter().any(|entry| entry.frame_length > 0)
    }

    /// Its entries that are chunks of the layer.
    pub fn chunks<'a>(&'a self, layer: &'a Arc<Layer>) -> impl Iterator<Item = (Entry, Wanted)> + 'a {
        let valid = self.entries.iter().filter(|entry| entry.chunk < layer.chunk_count());
        valid.map(|entry| (*entry, Wanted::new(layer.clone(), entry.chunk)))
    }

    pub fn copy(&self, layer: &Arc<Layer>) -> Option<Copied> {
        let mut end = COPY.header().len() as u64;
        let frames = self.chunks(layer).map(|(entry, wanted)| {
            end += u64::from(entry.frame_length);
            (wanted.chunk.hash, end - u64::from(entry.frame_length)..end)
        });
        let frames = frames.filter(|(_, frame)| !frame.is_empty());
        let inline = Some(self.inline_copy.clone()).filter(|copy| !copy.is_empty());
        self.has_copy().then(|| Copied { key: copy_key(self.layer), inline, frames: frames.collect() })
    }

    pub fn encode(&self, objects: &[Vec<u8>]) -> Vec<u8> {
        let mut body =
            [&self.layer.0[..], &self.revision.to_le_bytes(), &self.written_at.to_le_bytes()].concat();
        put_list(&mut body, &self.entries, |out, entry| {
            out.extend(entry.chunk.to_le_bytes());
            out.extend(entry.frame_length.to_le_bytes());
            out.push(entry.age);
        });
        put_bytes(&mut body, &self.inline_copy);
        put_list(&mut body, objects, |out, bytes| put_bytes(out, bytes));
        STARTUP.seal(&body)
    }

    pub fn decode(layer: LayerId, bytes: &[u8]) -> Result<(Self, Vec<&[u8]>), FormatError> {
        let mut cursor = Cursor(STARTUP.open(bytes)?);
        if cursor.array()? != layer.0 {
            return Err(FormatError::damaged("the startup record of another layer"));
        }
        let (revision, written_at) = (cursor.u32()?, cursor.u64()?);
        let entries = cursor
            .list(|c| Ok(Entry { chunk: c.u32()?, frame_length: c.u32()?, age: c.array::<1>()?[0] }))?;
        let (inline_copy, objects) =
            (Bytes::copy_from_slice(take_bytes(&mut cursor)?), cursor.list(take_bytes)?);
        Ok((Self { layer, revision, written_at, entries, inline_copy }, objects))
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend(bytes);
}

fn take_bytes<'a>(cursor: &mut Cursor<'a>) -> Result<&'a [u8], FormatError> {
    cursor.u32().and_then(|length| cursor.bytes(length as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_and_keys_are_pinned() {
        let layer = LayerId([0x0a; 32]);
        let entries = vec![Entry { chunk: 4, frame_length: 5, age: 1 }];
        let record = Record { layer, revision: 2, written_at: 3, entries, inline_copy: "c".into() };
        let bytes = record.encode(&[b"xy".to_vec()]);
        let body = b"\x02\0\0\0\x03\0\0\0\0\0\0\0\x01\0\0\0\x04\0\0\0\x05\0\0\0\x01\
                     \x01\0\0\0c\x01\0\0\0\x02\0\0\0xy";
        assert_eq!(bytes[..bytes.len() - 16], [&b"AENVSTRT\x01\0\0\0"[..], &layer.0, body].concat());
        assert_eq!(Record::decode(layer, &bytes), Ok((record, vec![&b"xy"[..]])));
        assert!(Record::decode(LayerId([0; 32]), &bytes).is_err());
        assert_eq!(COPY.header(), b"AENVSCPY\x01\0\0\0");
        assert_eq!(copy_key(layer), format!("startup/0a/{layer}.copy"));
    }
}
