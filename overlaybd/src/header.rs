//! The 4096-byte record that opens every LSMT file, and closes a sealed one.
//!
//! ```text
//! 0 magic (24)   24 record size (4)   28 flags (4)   32 index position (8)   40 index entries (8)
//! 48 disk size (8)   56 own UUID (37)   93 parent UUID (37)   132 version   133 sub-version
//! ```

pub const SIZE: usize = 4096;
pub const VERSION: u8 = 1;

pub const IS_HEADER: u32 = 1;
pub const IS_DATA_FILE: u32 = 1 << 1;
pub const IS_SEALED: u32 = 1 << 2;
pub const IS_SPARSE: u32 = 1 << 4;
pub const TRAILER_FLAGS: u32 = IS_DATA_FILE | IS_SEALED;

const MAGIC: [u8; 24] = *b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const RECORD_SIZE: u32 = 390;
const NO_UUID: &[u8; 36] = b"00000000-0000-0000-0000-000000000000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub flags: u32,
    /// This and `entries` mean something only in a trailer.
    pub index_position: u64,
    pub entries: u64,
    pub disk_size: u64,
    pub version: u8,
}

impl Header {
    pub fn new(flags: u32, disk_size: u64) -> Self {
        Self { flags, index_position: 0, entries: 0, disk_size, version: VERSION }
    }

    pub fn encode(self) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        bytes[..24].copy_from_slice(&MAGIC);
        bytes[24..28].copy_from_slice(&RECORD_SIZE.to_le_bytes());
        bytes[28..32].copy_from_slice(&self.flags.to_le_bytes());
        bytes[32..40].copy_from_slice(&self.index_position.to_le_bytes());
        bytes[40..48].copy_from_slice(&self.entries.to_le_bytes());
        bytes[48..56].copy_from_slice(&self.disk_size.to_le_bytes());
        bytes[56..92].copy_from_slice(NO_UUID);
        bytes[93..129].copy_from_slice(NO_UUID);
        bytes[132] = self.version;
        bytes[133] = 1;
        bytes
    }

    /// `None` if the bytes are not an LSMT header.
    pub fn decode(bytes: &[u8; SIZE]) -> Option<Self> {
        bytes.starts_with(&MAGIC).then_some(Self {
            flags: u32::from_le_bytes(*bytes[28..].first_chunk()?),
            index_position: u64::from_le_bytes(*bytes[32..].first_chunk()?),
            entries: u64::from_le_bytes(*bytes[40..].first_chunk()?),
            disk_size: u64::from_le_bytes(*bytes[48..].first_chunk()?),
            version: bytes[132],
        })
    }
}
