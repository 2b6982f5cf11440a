//! The 512-byte record that opens and closes a ZFile.
//!
//! ```text
//! 0 magic (24)   24 record size (4)   28 its own CRC (4)   32 flags (8)   40 table position (8)
//! 48 blocks (8)   56 expanded size (8)   64 table CRC (4)   72 block size (4)   76 algorithm
//! 78 has a dictionary   84 dictionary size (4)   88 blocks have CRCs
//! ```
//!
//! Old writers left stray bytes in whatever they did not use, so nothing else is required to be zero.

use super::{Algorithm, Coding, crc};
use crate::LayerError;

pub const SIZE: usize = 512;

pub const IS_HEADER: u64 = 1;
pub const IS_DATA_FILE: u64 = 1 << 1;
pub const IS_SEALED: u64 = 1 << 2;
/// A header that was rewritten once the file was complete, so that the trailer need not be read.
pub const IS_FINAL: u64 = 1 << 3;
pub const HAS_CRCS: u64 = 1 << 4;
const COMPRESSED_TABLE: u64 = 1 << 5;

const MAGIC: [u8; 24] = *b"ZFile\0\x01\0\x74\x75\x6a\x69\x2e\x79\x79\x66\x40\x41\x6c\x69\x62\x61\x62\x61";
const RECORD_SIZE: u32 = 96;

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub flags: u64,
    pub table_position: u64,
    pub blocks: u64,
    pub expanded_size: u64,
    pub table_crc: u32,
    pub coding: Coding,
}

impl Record {
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(&MAGIC)
    }

    pub fn encode(self) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        bytes[..24].copy_from_slice(&MAGIC);
        bytes[24..28].copy_from_slice(&RECORD_SIZE.to_le_bytes());
        bytes[32..40].copy_from_slice(&self.flags.to_le_bytes());
        bytes[40..48].copy_from_slice(&self.table_position.to_le_bytes());
        bytes[48..56].copy_from_slice(&self.blocks.to_le_bytes());
        bytes[56..64].copy_from_slice(&self.expanded_size.to_le_bytes());
        bytes[64..68].copy_from_slice(&self.table_crc.to_le_bytes());
        bytes[72..76].copy_from_slice(&self.coding.block_size.to_le_bytes());
        bytes[76] = self.coding.algorithm as u8;
        bytes[88] = self.coding.checksums.into();
        let own = crc(0, &bytes);
        bytes[28..32].copy_from_slice(&own.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, LayerError> {
        let mut bytes =
            *bytes.first_chunk::<SIZE>().filter(|_| Self::starts(bytes)).ok_or(LayerError::Cut)?;
        let own = u32::from_le_bytes(field(&bytes, 28));
        bytes[28..32].fill(0);
        let flags = u64::from_le_bytes(field(&bytes, 32));
        if flags & HAS_CRCS != 0 && crc(0, &bytes) != own {
            return Err(LayerError::Damaged("ZFile header or trailer"));
        }
        if flags & COMPRESSED_TABLE != 0 {
            return Err(LayerError::Unsupported("a compressed block table"));
        }
        if bytes[78] != 0 || field(&bytes, 84) != [0; 4] {
            return Err(LayerError::Unsupported("a compression dictionary"));
        }
        Ok(Self {
            flags,
            table_position: u64::from_le_bytes(field(&bytes, 40)),
            blocks: u64::from_le_bytes(field(&bytes, 48)),
            expanded_size: u64::from_le_bytes(field(&bytes, 56)),
            table_crc: u32::from_le_bytes(field(&bytes, 64)),
            coding: Coding {
                algorithm: Algorithm::try_from(bytes[76])?,
                block_size: u32::from_le_bytes(field(&bytes, 72)),
                checksums: bytes[88] != 0,
            },
        })
    }
}

fn field<const N: usize>(bytes: &[u8; SIZE], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("fields lie inside the record")
}
