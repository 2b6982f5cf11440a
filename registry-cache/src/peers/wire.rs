//! What peers say to each other. A connection carries one request at a time. Numbers are little-endian.
//!
//! ```text
//! request   "AENVPEER", version (4), length (4), the secret,
//!           layer ID (32), rank (8), from a startup copy (1), count (4), count × { number (4), hash (32) }
//! answer    any number, in any order, of
//!             0                                                 still at work
//!             1, place in the request (4), length (4), bytes    a chunk
//!           and then one of
//!             2                                                 that is all; the rest is not to be had here
//!             3                                                 wrong secret
//!             4, version (4)                                    it speaks only this version
//! ```
//!
//! The request's first twelve bytes and the last answer are the same in every version.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use super::Rank;
use crate::format::{Format, put_list};
use crate::{ChunkHash, LayerId};

pub const PEER: Format = Format { name: "peer", magic: *b"AENVPEER", version: 1 };
pub const MAX_CHUNKS: usize = 2048;
const MAX_SECRET: u32 = 16 << 10;

pub const WORKING: u8 = 0;
pub const CHUNK: u8 = 1;
pub const END: u8 = 2;
pub const WRONG_SECRET: u8 = 3;
pub const OTHER_VERSION: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub layer: LayerId,
    pub rank: Rank,
    /// Whether the asker would have read these from the layer's startup copy.
    pub from_copy: bool,
    /// Each with its number in the layer.
    pub chunks: Vec<(u32, ChunkHash)>,
}

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("it showed a wrong secret")]
    Secret,
    #[error("it speaks version {0} of the peer protocol")]
    Version(u32),
    #[error("its request is malformed")]
    Malformed,
    #[error(transparent)]
    Connection(#[from] io::Error),
}

impl Rejection {
    pub fn answer(&self) -> Vec<u8> {
        match self {
            Self::Secret => vec![WRONG_SECRET],
            Self::Version(_) => [&[OTHER_VERSION][..], &PEER.version.to_le_bytes()].concat(),
            Self::Malformed | Self::Connection(_) => Vec::new(),
        }
    }
}

impl Request {
    pub fn encode(&self, secret: &str) -> Vec<u8> {
        let mut bytes = PEER.header();
        put_list(&mut bytes, secret.as_bytes(), |out, byte| out.push(*byte));
        bytes.extend(self.layer.0);
        bytes.extend(self.rank.to_le_bytes());
        bytes.push(self.from_copy.into());
        put_list(&mut bytes, &self.chunks, |out, (number, hash)| {
            out.extend(number.to_le_bytes());
            out.extend(hash.0);
        });
        bytes
    }

    /// Nothing past the secret is read unless that is accepted.
    pub async fn read(
        from: &mut (impl AsyncRead + Unpin),
        accepts: impl FnOnce(&[u8]) -> bool,
    ) -> Result<Self, Rejection> {
        if array(from).await? != PEER.magic {
            return Err(Rejection::Malformed);
        }
        let version = from.read_u32_le().await?;
        if version != PEER.version {
            return Err(Rejection::Version(version));
        }
        let mut secret = vec![0; count(from, MAX_SECRET).await?];
        from.read_exact(&mut secret).await?;
        if !accepts(&secret) {
            return Err(Rejection::Secret);
        }
        let (layer, rank) = (LayerId(array(from).await?), from.read_u64_le().await?);
        let (from_copy, mut chunks) = (from.read_u8().await? != 0, Vec::new());
        for _ in 0..count(from, MAX_CHUNKS as u32).await? {
            chunks.push((from.read_u32_le().await?, ChunkHash(array(from).await?)));
        }
        Ok(Self { layer, rank, from_copy, chunks })
    }
}

pub fn put_chunk(out: &mut Vec<u8>, place: usize, data: &[u8]) {
    out.push(CHUNK);
    out.extend((place as u32).to_le_bytes());
    out.extend((data.len() as u32).to_le_bytes());
    out.extend_from_slice(data);
}

async fn count(from: &mut (impl AsyncRead + Unpin), most: u32) -> Result<usize, Rejection> {
    let count = from.read_u32_le().await?;
    if count <= most { Ok(count as usize) } else { Err(Rejection::Malformed) }
}

async fn array<const N: usize>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).await.map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bytes_are_pinned_and_bounded_and_another_version_is_told_ours() {
        let chunks = vec![(5, ChunkHash([7; 32]))];
        let request = Request { layer: LayerId([9; 32]), rank: 3, from_copy: true, chunks };
        let (start, fields) =
            (b"AENVPEER\x01\0\0\0\x02\0\0\0pw", b"\x03\0\0\0\0\0\0\0\x01\x01\0\0\0\x05\0\0\0");
        let bytes = [&start[..], &[9; 32], fields, &[7; 32]].concat();
        assert_eq!(request.encode("pw"), bytes);
        assert_eq!(Request::read(&mut &bytes[..], |secret| secret == b"pw").await.unwrap(), request);
        assert_eq!(Request::read(&mut &bytes[..], |_| false).await.unwrap_err().answer(), [3]);
        let changed = async |at: usize| {
            let mut bytes = bytes.clone();
            bytes[at] = 0xff;
            Request::read(&mut &bytes[..], |_| true).await.unwrap_err()
        };
        assert_eq!(changed(8).await.answer(), [4, 1, 0, 0, 0]);
        for magic_or_count in [0, 15, 62] {
            assert!(matches!(changed(magic_or_count).await, Rejection::Malformed));
        }
        let mut answer = Vec::new();
        put_chunk(&mut answer, 2, b"x");
        assert_eq!(answer, b"\x01\x02\0\0\0\x01\0\0\0x");
    }
}
