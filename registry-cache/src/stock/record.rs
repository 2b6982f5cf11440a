//! A stock layer's record, and the locator that it gets once its blob is in the store.
//!
//! ```text
//! "AENVOBDL" record:
//!   salt (4)                          0, unless that ID was condemned
//!   length (4), the blob's digest as text
//!   blob size (8), start (8) and end (8) of the payload in it, disk size (8)
//!   algorithm (1): 0 none, 1 LZ4, 2 zstd; unless it is 0:
//!     blocks have CRCs (1), block size (4), expanded size (8), count (4), count × stored length (4)
//!   LSMT index entries, to the end of the body
//!
//! "AENVOBDC" record:
//!   layer ID (32)
//!   count (4), count × XXH3 (8)       of each window's bytes in the copy, since LSMT has no checksum
//! ```
//!
//! The layer's ID is the hash of the first record, which says nothing of where the blob is.

use aenv_overlaybd::{BlockTable, Coding, Index, Packing, SealedLayer};

use super::RemoteBlob;
use crate::LayerId;
use crate::format::{Cursor, Format, FormatError, put_list};

pub const LAYER: Format = Format { name: "overlaybd layer", magic: *b"AENVOBDL", version: 1 };
pub const LOCATOR: Format = Format { name: "overlaybd locator", magic: *b"AENVOBDC", version: 1 };

pub fn encode(blob: &RemoteBlob) -> (LayerId, Vec<u8>) {
    let SealedLayer { packing, disk_size, index } = &blob.layer;
    let mut body = blob.salt.to_le_bytes().to_vec();
    put_list(&mut body, blob.digest.as_ref().as_bytes(), |out, &byte| out.push(byte));
    for number in [blob.size, packing.payload().start, packing.payload().end, *disk_size] {
        body.extend(number.to_le_bytes());
    }
    body.push(packing.table().map_or(0, |table| table.coding().algorithm as u8));
    if let Some(table) = packing.table() {
        body.push(table.coding().checksums.into());
        body.extend(table.coding().block_size.to_le_bytes());
        body.extend(table.expanded_size().to_le_bytes());
        put_list(&mut body, table.lengths(), |out, length| out.extend(length.to_le_bytes()));
    }
    body.extend(index.encode());
    let bytes = LAYER.seal(&body);
    (LayerId(blake3::hash(&bytes).into()), bytes)
}

pub fn decode(id: LayerId, bytes: &[u8]) -> Result<RemoteBlob, FormatError> {
    let mut cursor = Cursor(LAYER.open(bytes)?);
    if blake3::hash(bytes) != id.0 {
        return Err(FormatError::damaged("the record of another layer"));
    }
    let (salt, length) = (cursor.u32()?, cursor.u32()? as usize);
    let digest = String::from_utf8_lossy(cursor.bytes(length)?).parse().map_err(FormatError::damaged)?;
    let (size, payload, disk_size) = (cursor.u64()?, cursor.u64()?..cursor.u64()?, cursor.u64()?);
    let table = match cursor.array()? {
        [0] => None,
        [algorithm] => {
            let algorithm = algorithm.try_into().map_err(FormatError::damaged)?;
            let coding = Coding { algorithm, checksums: cursor.array()? != [0], block_size: cursor.u32()? };
            let table = BlockTable::new(coding, cursor.u64()?, cursor.list(Cursor::u32)?);
            Some(table.map_err(FormatError::damaged)?)
        }
    };
    let packing = Packing::new(payload, table).map_err(FormatError::damaged)?;
    let index = Index::decode(cursor.0, packing.size()).map_err(FormatError::damaged)?;
    let blob = RemoteBlob::new(digest, size, SealedLayer { packing, disk_size, index });
    Ok(RemoteBlob { salt, ..blob.map_err(FormatError::damaged)? })
}

pub fn encode_locator(layer: LayerId, checksums: &[u64]) -> Vec<u8> {
    let mut body = layer.0.to_vec();
    put_list(&mut body, checksums, |out, checksum| out.extend(checksum.to_le_bytes()));
    LOCATOR.seal(&body)
}

pub fn decode_locator(layer: LayerId, bytes: &[u8]) -> Result<Vec<u64>, FormatError> {
    let mut cursor = Cursor(LOCATOR.open(bytes)?);
    if cursor.array()? != layer.0 {
        return Err(FormatError::damaged("the locator of another layer"));
    }
    cursor.list(Cursor::u64)
}

#[cfg(test)]
mod tests {
    use aenv_overlaybd::{Algorithm, Extent, ExtentMap, Target};

    use super::*;

    #[test]
    fn a_layers_bytes_are_pinned() {
        let coding = Coding { algorithm: Algorithm::Zstd, block_size: 4096, checksums: true };
        let table = BlockTable::new(coding, 8192, vec![16, 32]).unwrap();
        let mut extents = ExtentMap::default();
        extents.insert(Extent { start: 512, length: 512, value: Target::Data(4096) });
        let packing = Packing::new(512..2048, Some(table)).unwrap();
        let layer = SealedLayer { packing, disk_size: 1 << 20, index: extents.into() };
        let digest = format!("sha256:{}", "a".repeat(64));
        let blob = RemoteBlob::new(digest.parse().unwrap(), 4096, layer).unwrap();

        let (id, bytes) = encode(&blob);
        assert_eq!(
            hex::encode(&bytes[..bytes.len() - 16]).replace(&hex::encode(digest), "D"),
            concat!(
                "41454e564f42444c010000000000000047000000D",
                "0010000000000000000200000000000000080000000000000000100000000000", // sizes
                "0201001000000020000000000000020000001000000020000000",             // table
                "01000000000004000800000000000000",                                 // entry
            )
        );
        assert_eq!(decode(id, &bytes), Ok(blob));
        assert!(decode(LayerId([0; 32]), &bytes).is_err());
    }

    #[test]
    fn a_locators_bytes_are_pinned() {
        let bytes = encode_locator(LayerId([9; 32]), &[7]);
        let body = [&[9; 32][..], &[1, 0, 0, 0], &[7, 0, 0, 0, 0, 0, 0, 0]].concat();
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVOBDC\x01\0\0\0", &body[..]].concat());
        assert_eq!(decode_locator(LayerId([9; 32]), &bytes), Ok(vec![7]));
        assert!(decode_locator(LayerId([0; 32]), &bytes).is_err());
    }
}
