//! Identifiers. Each has its own type, and is written as lower-case hex.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text:?} is not {digits} hex digits")]
pub struct IdError {
    text: String,
    digits: usize,
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $bytes:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(#[serde(with = "hex")] pub [u8; $bytes]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = IdError;

            fn from_str(text: &str) -> Result<Self, IdError> {
                hex::FromHex::from_hex(text).map(Self).map_err(|_| IdError { text: text.into(), digits: 2 * $bytes })
            }
        }
    };
}

id!(
    /// The BLAKE3 hash of a chunk's uncompressed bytes.
    ChunkHash,
    32
);
id!(
    /// The BLAKE3 hash of a layer's record: its extents and chunk hashes, never their locations.
    LayerId,
    32
);
id!(
    /// Random, so that the name of a deleted pack is never used again.
    PackId,
    16
);
id!(
    /// From the content for an image; random for a capture, which is named before its bytes are hashed.
    SnapshotId,
    16
);
id!(
    /// What a client calls an archive that it uploads for a build. It is not a hash of those bytes.
    ContextId,
    32
);
id!(
    /// A node or an import, as garbage collection knows it. Random.
    MemberId,
    8
);

impl MemberId {
    pub fn random() -> Self {
        Self(rand::random())
    }
}

impl ChunkHash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl PackId {
    pub fn random() -> Self {
        Self(rand::random())
    }
}

impl SnapshotId {
    /// The ID that an image takes when a collection has condemned this one.
    pub(crate) fn successor(self) -> Self {
        Self(*blake3::hash(&self.0).as_bytes().first_chunk().expect("a hash is longer than an ID"))
    }

    pub fn random() -> Self {
        Self(rand::random())
    }
}
