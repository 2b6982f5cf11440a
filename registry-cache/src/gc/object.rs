//! The three kinds of thing that a collection decides about.

use serde::{Deserialize, Serialize};

use crate::{LayerId, PackId, SnapshotId};

/// In the order in which they are deleted, so that nothing ever refers to what is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Snapshot(SnapshotId),
    /// Its record and its locator, and for a stock layer its origin and its blob.
    Layer(LayerId),
    Pack(PackId),
}

/// The start of an object's ID, which is random or a hash. Among ten million, a chance match has odds of
/// one in 10¹², and makes a writer avoid something that it could have used.
pub type Tag = u64;

impl Object {
    pub fn tag(self) -> Tag {
        let id: &[u8] = match &self {
            Self::Snapshot(id) => &id.0,
            Self::Layer(id) => &id.0,
            Self::Pack(id) => &id.0,
        };
        Tag::from_be_bytes(*id.first_chunk().expect("every ID has 16 bytes or more"))
    }
}
