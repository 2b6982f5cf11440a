//! `gc/members/ID`: what a member has told the collectors. An "AENVMEMB" record, in JSON.

use std::fmt;

use futures::{StreamExt, TryStreamExt, future};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::CONCURRENT_REQUESTS;
use super::object::Object;
use crate::format::{Format, FormatError};
use crate::store::{Version, Versioned, keys};
use crate::{MemberId, Name, Result, Store};

const MEMBER: Format = Format { name: "member", magic: *b"AENVMEMB", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It may be away for any time, so only an operator fences it.
    Node,
    /// A collector fences it once it has been silent for the grace.
    Import,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Nothing is deleted until it has answered.
    Active,
    /// Its roots are all that it needs, and it will join again before it uses anything.
    Resting,
    /// Its roots count for nothing, and it can publish nothing.
    Fenced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub id: MemberId,
    pub role: Role,
    /// For people: its host, and its home or process.
    pub place: String,
    pub standing: Standing,
    /// The latest call that it has answered.
    pub call: u64,
    pub roots: Vec<Object>,
    /// The names that it may be writing now.
    pub publishing: Vec<Name>,
    pub written_at: Timestamp,
    /// Makes each version differ from all before it.
    stamp: u64,
}

impl Card {
    pub(super) fn new(id: MemberId, role: Role, place: String) -> Self {
        let (roots, publishing, written_at) = Default::default();
        Self { id, role, place, standing: Standing::Active, call: 0, roots, publishing, written_at, stamp: 0 }
    }

    pub(crate) async fn read(store: &Store, id: MemberId) -> Result<Option<(Self, Version)>> {
        let decode = |bytes: &[u8]| match MEMBER.open_json::<Self>(bytes)? {
            card if card.id == id => Ok(card),
            _ => Err(FormatError::damaged("the record of another member")),
        };
        let found = store.get_versioned(&keys::member(id), decode).await?;
        found.map(|Versioned { value, version }| Ok((value?, version))).transpose()
    }

    /// Everyone who is registered in a store.
    pub async fn all(store: &Store) -> Result<Vec<Self>> {
        store
            .list_ids(keys::MEMBERS)
            .map_ok(|(id, _)| Self::read(store, id))
            .try_buffered(CONCURRENT_REQUESTS)
            .try_filter_map(|found| future::ok(found.map(|(card, _)| card)))
            .boxed()
            .try_collect()
            .await
    }

    /// Returns false, and writes nothing, if it has changed since it was read.
    pub(super) async fn write(&mut self, store: &Store, read: Option<&Version>) -> Result<bool> {
        (self.stamp, self.written_at) = (rand::random(), Timestamp::now());
        store.swap(&keys::member(self.id), read, MEMBER.seal_json(self)).await
    }

    /// Writes it over whatever is there.
    pub(super) async fn put(&mut self, store: &Store) -> Result<()> {
        (self.stamp, self.written_at) = (rand::random(), Timestamp::now());
        store.put(&keys::member(self.id), MEMBER.seal_json(self)).await
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = if self.role == Role::Node { "node" } else { "import" };
        write!(f, "the {role} {} ({})", self.id, self.place.escape_debug())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let body = concat!(
            r#"{"id":"0101010101010101","role":"node","place":"p","standing":"resting","call":2,"#,
            r#""roots":[{"pack":"02020202020202020202020202020202"}],"publishing":["a:b"],"#,
            r#""written_at":"1970-01-01T00:00:00Z","stamp":3}"#
        );
        let bytes = MEMBER.seal_json(&serde_json::from_str::<Card>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVMEMB\x01\0\0\0", body.as_bytes()].concat());
    }
}
