//! One LSMT index entry: two little-endian words, in sectors.
//!
//! ```text
//! word 0   bits 0-49 start on the disk      bits 50-63 length
//! word 1   bits 0-54 position of the data   bit 55 zeroed   bits 56-63 tag (unused)
//! ```

use crate::{BLOCK_SIZE, DATA_START, Extent, SECTOR_SIZE, Sliceable};

pub const ENTRY_SIZE: usize = 16;

const START_MASK: u64 = (1 << 50) - 1;
const POSITION_MASK: u64 = (1 << 55) - 1;
const ZEROED: u64 = 1 << 55;
/// The longest run of whole blocks that fits the 14-bit length.
pub const MAX_LENGTH: u64 = 16383 * SECTOR_SIZE / BLOCK_SIZE * BLOCK_SIZE;
/// Pads an index.
pub const FILLER: [u8; ENTRY_SIZE] = (START_MASK as u128).to_le_bytes();

/// What a layer holds for a range of the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Bytes at this position in the layer, counted from the start of its header.
    Data(u64),
    /// Zeros, which hide the layers below.
    Zero,
}

impl Sliceable for Target {
    fn skip(self, bytes: u64) -> Self {
        match self {
            Self::Data(position) => Self::Data(position + bytes),
            Self::Zero => Self::Zero,
        }
    }
}

/// Appends as many entries as the extent's length needs.
pub fn encode(extent: Extent<Target>, out: &mut Vec<u8>) {
    for start in (extent.start..extent.end()).step_by(MAX_LENGTH as usize) {
        let part = extent.clip(start, start + MAX_LENGTH);
        let place = match part.value {
            Target::Data(position) => position / SECTOR_SIZE,
            // overlaybd refuses a zeroed entry whose position lies inside the header.
            Target::Zero => ZEROED | (DATA_START / SECTOR_SIZE),
        };
        out.extend(((part.start / SECTOR_SIZE) | ((part.length / SECTOR_SIZE) << 50)).to_le_bytes());
        out.extend(place.to_le_bytes());
    }
}

/// Decodes one entry; `None` for the filler with which overlaybd pads an index.
pub fn decode(bytes: &[u8; ENTRY_SIZE]) -> Option<Extent<Target>> {
    let words = u128::from_le_bytes(*bytes);
    let (range, place) = (words as u64, (words >> 64) as u64);
    let position = (place & POSITION_MASK) * SECTOR_SIZE;
    (range & START_MASK != START_MASK).then_some(Extent {
        start: (range & START_MASK) * SECTOR_SIZE,
        length: (range >> 50) * SECTOR_SIZE,
        value: if place & ZEROED == 0 { Target::Data(position) } else { Target::Zero },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_those_of_overlaybd() {
        let mut bytes = Vec::new();
        encode(Extent { start: 8192, length: 4096, value: Target::Data(12288) }, &mut bytes);
        encode(Extent { start: 512, length: 512, value: Target::Zero }, &mut bytes);
        #[rustfmt::skip]
        assert_eq!(bytes, [
            16, 0, 0, 0, 0, 0, 0x20, 0,   24, 0, 0, 0, 0, 0, 0, 0,
            1, 0, 0, 0, 0, 0, 0x04, 0,    8, 0, 0, 0, 0, 0, 0x80, 0,
        ]);
    }

    #[test]
    fn a_long_extent_is_split_on_block_edges() {
        let whole = Extent { start: 0, length: 20 << 20, value: Target::Data(DATA_START) };
        let mut bytes = Vec::new();
        encode(whole, &mut bytes);
        let parts: Vec<_> = bytes.as_chunks().0.iter().filter_map(decode).collect();
        assert_eq!(parts.len(), 3);
        assert!(parts.iter().all(|part| part.length % BLOCK_SIZE == 0));
        let mut joined = Vec::new();
        parts.into_iter().for_each(|part| part.append_to(&mut joined));
        assert_eq!(joined, [whole]);
    }

    #[test]
    fn filler_is_skipped() {
        assert_eq!(decode(&[0xff; ENTRY_SIZE]), None);
    }
}
