//! A layer's record: an LSMT index, and which parts of which chunks make up the layer's data.
//!
//! ```text
//! "AENVLAYR" record:
//!   salt (4)                                                         0, unless that ID was condemned
//!   mergeable (1)                                                    1 for a sandbox's steps, else 0
//!   disk size (8)
//!   count (4), count × { hash (32), blocks (2) }                     chunks, in order of first use
//!   count (4), count × { chunk (4), first block (2), blocks (2) }    pieces; end to end, the LSMT data
//!   LSMT index entries, to the end of the body
//! ```
//!
//! The layer's ID is the hash of these bytes. They say nothing of where a chunk is, so packs can be
//! rewritten under a layer; and a piece may be part of a chunk, so layers can be merged without moving data.

use std::collections::HashMap;

use aenv_overlaybd::{BLOCK_SIZE, DATA_START, Extent, ExtentMap, Index, Sliceable, Target};

use crate::format::{Cursor, Format, FormatError, put_list};
use crate::{ChunkHash, LayerId, MAX_CHUNK_SIZE};

const LAYER: Format = Format { name: "layer", magic: *b"AENVLAYR", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    pub hash: ChunkHash,
    pub size: u32,
}

/// A place in a chunk, which is given by its number in some list of chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InChunk {
    pub chunk: u32,
    pub offset: u32,
}

impl Sliceable for InChunk {
    fn skip(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes as u32, ..self }
    }
}

/// What a range of the disk is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Data(InChunk),
    Zero,
}

impl Sliceable for Content {
    fn skip(self, bytes: u64) -> Self {
        match self {
            Self::Data(place) => Self::Data(place.skip(bytes)),
            Self::Zero => Self::Zero,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct LayerRecord {
    pub is_mergeable: bool,
    pub disk_size: u64,
    pub chunks: Vec<Chunk>,
    /// Over positions in the layer's data, with no gaps from [`DATA_START`] on.
    pub pieces: Vec<Extent<InChunk>>,
    pub index: Index,
}

impl LayerRecord {
    /// Lays the contents out in disk order, keeping only the chunks that are used, each once.
    pub fn new(disk_size: u64, contents: ExtentMap<Content>, written: &[Chunk]) -> Self {
        let (mut chunks, mut numbers, mut pieces) = (Vec::new(), HashMap::new(), Vec::new());
        let (mut targets, mut position) = (ExtentMap::default(), DATA_START);
        for Extent { start, length, value } in contents.into_sorted() {
            let Content::Data(InChunk { chunk, offset }) = value else {
                targets.insert(Extent { start, length, value: Target::Zero });
                continue;
            };
            let chunk = *numbers.entry(written[chunk as usize]).or_insert_with_key(|&chunk| {
                chunks.push(chunk);
                chunks.len() as u32 - 1
            });
            Extent { start: position, length, value: InChunk { chunk, offset } }.append_to(&mut pieces);
            targets.insert(Extent { start, length, value: Target::Data(position) });
            position += length;
        }
        Self { is_mergeable: false, disk_size, chunks, pieces, index: targets.into() }
    }

    pub fn encode(&self, salt: u32) -> (LayerId, Vec<u8>) {
        let blocks = |bytes: u64| ((bytes / BLOCK_SIZE) as u16).to_le_bytes();
        let mut body = salt.to_le_bytes().to_vec();
        body.push(self.is_mergeable.into());
        body.extend(self.disk_size.to_le_bytes());
        put_list(&mut body, &self.chunks, |out, chunk| {
            out.extend(chunk.hash.0);
            out.extend(blocks(chunk.size.into()));
        });
        put_list(&mut body, &self.pieces, |out, piece| {
            out.extend(piece.value.chunk.to_le_bytes());
            out.extend(blocks(piece.value.offset.into()));
            out.extend(blocks(piece.length));
        });
        body.extend(self.index.encode());
        let bytes = LAYER.seal(&body);
        (LayerId(blake3::hash(&bytes).into()), bytes)
    }

    pub fn decode(id: LayerId, bytes: &[u8]) -> Result<Self, FormatError> {
        let mut cursor = Cursor(LAYER.open(bytes)?);
        if blake3::hash(bytes) != id.0 {
            return Err(FormatError::damaged("the record of another layer"));
        }
        let blocks = |c: &mut Cursor| c.array().map(|n| u32::from(u16::from_le_bytes(n)) * BLOCK_SIZE as u32);
        let (_salt, is_mergeable, disk_size) = (cursor.u32()?, cursor.array()? == [1], cursor.u64()?);
        let chunks = cursor.list(|c| Ok(Chunk { hash: ChunkHash(c.array()?), size: blocks(c)? }))?;
        let mut data_end = DATA_START;
        let pieces = cursor.list(|c| {
            let (chunk, offset, length) = (c.u32()?, blocks(c)?, blocks(c)?);
            let size = chunks.get(chunk as usize).map_or(0, |chunk| chunk.size);
            if length == 0 || offset + length > size || size as usize > MAX_CHUNK_SIZE {
                return Err(FormatError::damaged("a piece lies outside its chunk"));
            }
            let piece = Extent { start: data_end, length: length.into(), value: InChunk { chunk, offset } };
            data_end = piece.end();
            Ok(piece)
        })?;
        let index = Index::decode(cursor.0, data_end).map_err(FormatError::damaged)?;
        let whole_blocks = |extent: &Extent<Target>| {
            let position = if let Target::Data(position) = extent.value { position } else { 0 };
            (extent.start | extent.length | position).is_multiple_of(BLOCK_SIZE) && extent.end() <= disk_size
        };
        if !index.extents().iter().all(whole_blocks) {
            return Err(FormatError::damaged("an extent is not whole blocks of the disk"));
        }
        Ok(Self { is_mergeable, disk_size, chunks, pieces, index })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned_and_an_overwritten_chunk_is_left_out() {
        let written = [1, 2].map(|n| Chunk { hash: ChunkHash([n; 32]), size: 3 * 4096 });
        let mut contents = ExtentMap::default();
        for chunk in [0, 1] {
            contents.insert(Extent {
                start: 4096,
                length: 12288,
                value: Content::Data(InChunk { chunk, offset: 0 }),
            });
        }
        contents.insert(Extent { start: 8192, length: 4096, value: Content::Zero });
        let record = LayerRecord::new(1 << 20, contents, &written);
        assert_eq!(record.chunks, written[1..]);

        let (id, bytes) = record.encode(3);
        assert_eq!(
            hex::encode(&bytes[..bytes.len() - 16]),
            concat!(
                "41454e564c4159520100000003000000000000100000000000",
                "0100000002020202020202020202020202020202020202020202020202020202020202020300", // chunks
                "0200000000000000000001000000000002000100",                                     // pieces
                "08000000000020000800000000000000",                                             // entries
                "10000000000020000800000000008000",
                "18000000000020001000000000000000",
            )
        );
        assert_eq!(LayerRecord::decode(id, &bytes), Ok(record));
        assert!(LayerRecord::decode(LayerId([0; 32]), &bytes).is_err());
    }
}
