//! A layer's locator: where each of its chunks is. Unlike the layer, it may be replaced.
//!
//! ```text
//! "AENVLOCR" record:
//!   layer ID (32)
//!   stamp (8)                                                  random, so that no two versions are equal
//!   count (4), count × pack ID (16)                
//!   count (4), count × { pack (4), offset (4), length (4) }    one for each chunk of the layer, in order
//! ```

use crate::format::{Cursor, Format, FormatError, put_list};
use crate::pack::Location;
use crate::{LayerId, PackId};

const LOCATOR: Format = Format { name: "locator", magic: *b"AENVLOCR", version: 1 };

pub fn encode(layer: LayerId, locations: &[Location]) -> Vec<u8> {
    encode_stamped(layer, rand::random(), locations)
}

fn encode_stamped(layer: LayerId, stamp: u64, locations: &[Location]) -> Vec<u8> {
    let mut packs: Vec<PackId> = locations.iter().map(|location| location.pack).collect();
    packs.sort_unstable();
    packs.dedup();
    let mut body = layer.0.to_vec();
    body.extend(stamp.to_le_bytes());
    put_list(&mut body, &packs, |out, pack| out.extend(pack.0));
    put_list(&mut body, locations, |out, location| {
        out.extend((packs.partition_point(|pack| *pack < location.pack) as u32).to_le_bytes());
        out.extend(location.offset.to_le_bytes());
        out.extend(location.length.to_le_bytes());
    });
    LOCATOR.seal(&body)
}

pub fn decode(layer: LayerId, bytes: &[u8]) -> Result<Vec<Location>, FormatError> {
    let mut cursor = Cursor(LOCATOR.open(bytes)?);
    if cursor.array()? != layer.0 {
        return Err(FormatError::damaged("the locator of another layer"));
    }
    let _stamp = cursor.u64()?;
    let packs = cursor.list(|c| c.array().map(PackId))?;
    cursor.list(|c| {
        let pack = *packs.get(c.u32()? as usize).ok_or_else(|| FormatError::damaged("an unlisted pack"))?;
        Ok(Location { pack, offset: c.u32()?, length: c.u32()? })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let layer = LayerId([9; 32]);
        let locations = [2, 1, 2].map(|n| Location { pack: PackId([n; 16]), offset: 12, length: n.into() });
        let bytes = encode_stamped(layer, 5, &locations);
        assert_eq!(
            hex::encode(&bytes[..bytes.len() - 16]),
            concat!(
                "41454e564c4f435201000000",
                "0909090909090909090909090909090909090909090909090909090909090909", // layer
                "0500000000000000",
                "020000000101010101010101010101010101010102020202020202020202020202020202", // packs
                "03000000010000000c00000002000000000000000c00000001000000010000000c00000002000000",
            )
        );
        assert_eq!(decode(layer, &bytes).unwrap(), locations);
        assert!(decode(LayerId([0; 32]), &bytes).is_err());
    }
}
