//! Packs: immutable objects that hold many chunks, in the order in which they were written.
//!
//! ```text
//! "AENVPACK", version (4)
//! one zstd frame per chunk, so that any run of chunks is one ranged read
//! index, an "AENVPIDX" record:  pack ID (16), count (4), count × { hash (32), offset (4), length (4) }
//! the index's offset (4)
//! ```
//!
//! Readers never need the index, since locators tell them the ranges. It lets writers find duplicates.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use zstd::zstd_safe::compress_bound;

use crate::format::{Cursor, Format, FormatError, put_list};
use crate::{ChunkHash, MAX_CHUNK_SIZE, PackId};

const PACK: Format = Format { name: "pack", magic: *b"AENVPACK", version: 1 };
const PACK_INDEX: Format = Format { name: "pack index", magic: *b"AENVPIDX", version: 1 };
const INDEX_ENTRY_SIZE: usize = 40;
/// zstd's default: higher levels cost a pause's upload far more time than they save space.
const COMPRESSION_LEVEL: i32 = 3;

/// Where one chunk's zstd frame lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    pub pack: PackId,
    pub offset: u32,
    pub length: u32,
}

impl Location {
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.length)
    }
}

pub struct Pack {
    pub bytes: Vec<u8>,
    pub chunks: Vec<(ChunkHash, Location)>,
    /// Where the index lies.
    pub index: Location,
}

impl Pack {
    /// `bytes` is only a buffer, such as an earlier pack's.
    pub fn build(id: PackId, chunks: &[(ChunkHash, Bytes)], mut bytes: Vec<u8>) -> Self {
        let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL).expect("the level is valid");
        // Sized at once and compressed into, since copies and fresh memory would cost more than zstd does.
        let most =
            chunks.iter().map(|(_, data)| compress_bound(data.len()) + INDEX_ENTRY_SIZE).sum::<usize>();
        bytes.clear();
        bytes.extend(PACK.header());
        bytes.reserve_exact(most + 64);
        let mut compress = |data| {
            append(id, &mut bytes, |bytes| {
                let mut end = io::Cursor::new(bytes);
                end.set_position(end.get_ref().len() as u64);
                compressor.compress_to_buffer(data, &mut end).expect("there is room for the worst case");
            })
        };
        let chunks = chunks.iter().map(|(hash, data)| (*hash, compress(data))).collect();
        Self::with_index(id, bytes, chunks)
    }

    /// From chunks that are compressed already.
    pub fn of_frames(id: PackId, frames: impl Iterator<Item = (ChunkHash, impl AsRef<[u8]>)>) -> Self {
        let mut bytes = PACK.header();
        let mut copy = |frame: &[u8]| append(id, &mut bytes, |bytes| bytes.extend_from_slice(frame));
        let chunks = frames.map(|(hash, frame)| (hash, copy(frame.as_ref()))).collect();
        Self::with_index(id, bytes, chunks)
    }

    fn with_index(id: PackId, mut bytes: Vec<u8>, chunks: Vec<(ChunkHash, Location)>) -> Self {
        let mut body = id.0.to_vec();
        put_list(&mut body, &chunks, |out, (hash, location)| {
            out.extend(hash.0);
            out.extend(location.offset.to_le_bytes());
            out.extend(location.length.to_le_bytes());
        });
        let index = append(id, &mut bytes, |bytes| bytes.extend(PACK_INDEX.seal(&body)));
        bytes.extend(index.offset.to_le_bytes());
        Self { bytes, chunks, index }
    }
}

/// Returns where the bytes lie that `write` adds.
fn append(pack: PackId, bytes: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) -> Location {
    let offset = u32::try_from(bytes.len()).expect("a pack is one batch, far below 4 GiB");
    write(bytes);
    Location { pack, offset, length: bytes.len() as u32 - offset }
}

pub fn decode_index(pack: PackId, bytes: &[u8]) -> Result<Vec<(ChunkHash, Location)>, FormatError> {
    let mut cursor = Cursor(PACK_INDEX.open(bytes)?);
    if cursor.array()? != pack.0 {
        return Err(FormatError::damaged("the index of another pack"));
    }
    cursor.list(|c| Ok((ChunkHash(c.array()?), Location { pack, offset: c.u32()?, length: c.u32()? })))
}

/// The bytes of a pack of this size that say where its index is.
pub fn tail(size: u64) -> Range<u64> {
    size.saturating_sub(4)..size
}

pub fn index_range(size: u64, tail_bytes: &[u8]) -> Result<Range<u64>, FormatError> {
    let range = Cursor(tail_bytes).u32()?.into()..tail(size).start;
    if range.is_empty() { Err(FormatError::damaged("its index is not inside it")) } else { Ok(range) }
}

/// The index of a whole pack.
pub fn index_of(pack: PackId, bytes: &[u8]) -> Result<Vec<(ChunkHash, Location)>, FormatError> {
    let size = bytes.len() as u64;
    let Range { start, end } = index_range(size, &bytes[tail(size).start as usize..])?;
    let index = decode_index(pack, &bytes[start as usize..end as usize])?;
    if bytes.starts_with(&PACK.header()) {
        Ok(index)
    } else {
        Err(FormatError::damaged("not a pack's header"))
    }
}

/// A frame of a whole pack, if it expands to the chunk that it should be.
pub fn checked_frame<'a>(
    decompressor: &mut zstd::bulk::Decompressor,
    pack: &'a [u8],
    hash: ChunkHash,
    location: Location,
) -> Result<&'a [u8], FormatError> {
    let frame = pack.get(location.offset as usize..location.range().end as usize).unwrap_or_default();
    match decompressor.decompress(frame, MAX_CHUNK_SIZE) {
        Ok(data) if ChunkHash::of(&data) == hash => Ok(frame),
        _ => Err(FormatError::damaged(format!("chunk {hash} has another hash"))),
    }
}

/// Expands one frame, and returns it only if it is the chunk that was asked for.
pub fn decode_chunk(
    decompressor: &mut zstd::bulk::Decompressor,
    frame: &[u8],
    hash: ChunkHash,
    size: usize,
) -> Result<Bytes, FormatError> {
    match decompressor.decompress(frame, size) {
        Ok(data) if data.len() == size && ChunkHash::of(&data) == hash => Ok(data.into()),
        Ok(_) => Err(FormatError::damaged(format!("chunk {hash} has another hash"))),
        Err(error) => Err(FormatError::damaged(format!("chunk {hash}: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One chunk of 4096 sevens. Reading is what is pinned: another zstd may write other, equally good frames.
    const PINNED: &str = concat!(
        "41454e565041434b01000000",
        "28b52ffd60000f4d00001007070100fbf70116", // the frame
        "41454e5650494458010000000101010101010101010101010101010101000000", // the index
        "8d906a7714de7b7787d6f1656dd0b98c5be0c7cbbee4f4648e96a96f695918370c00000013000000",
        "37535cb320c3b84002b97bc9f401ea82",
        "1f000000", // where the index starts
    );

    #[test]
    fn the_pinned_pack_and_a_new_one_read_alike() {
        let (id, data) = (PackId([1; 16]), Bytes::from(vec![7; 4096]));
        let hash = ChunkHash::of(&data);
        let built = Pack::build(id, &[(hash, data.clone())], b"an earlier pack".into()).bytes;
        for pack in [hex::decode(PINNED).unwrap(), built] {
            assert_eq!(pack[..12], *b"AENVPACK\x01\0\0\0");
            let (rest, offset) = pack.split_last_chunk().unwrap();
            let index = decode_index(id, &rest[u32::from_le_bytes(*offset) as usize..]).unwrap();
            let [(found, location)] = index[..] else { panic!("{index:?}") };
            let frame = &pack[location.offset as usize..][..location.length as usize];
            let mut decompressor = zstd::bulk::Decompressor::default();
            assert_eq!(decode_chunk(&mut decompressor, frame, found, 4096), Ok(data.clone()));
            assert!(decode_chunk(&mut decompressor, frame, ChunkHash([0; 32]), 4096).is_err());
        }
    }
}
