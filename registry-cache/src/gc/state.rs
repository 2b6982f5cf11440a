//! `gc/state`, the one object through which collectors and members agree, and the lists that it names.
//!
//! ```text
//! "AENVGCST" record: JSON
//! "AENVGCLS" record: the list's ID (16), count (4), count × tag (8), ascending
//! ```

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::object::{Object, Tag};
use crate::format::{Cursor, Format, FormatError, put_list};
use crate::store::{Version, Versioned, keys};
use crate::{Error, LayerId, PackId, Result, Store};

const STATE: Format = Format { name: "collection state", magic: *b"AENVGCST", version: 1 };
const LIST: Format = Format { name: "condemned list", magic: *b"AENVGCLS", version: 1 };
/// How many interrupted batches are remembered. Each takes up to 5 KB of an object that all nodes poll.
const RETIRED_BATCHES: usize = 16;

/// Random, as a pack's is.
pub type ListId = PackId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Raised to ask every member for its roots.
    pub call: u64,
    pub collector: Option<Collector>,
    pub verdict: Option<Verdict>,
    /// The locators that the collector may be replacing now.
    pub moving: Vec<LayerId>,
    /// What it may be deleting now.
    pub deleting: Vec<Tag>,
    /// What interrupted collectors were deleting. One that was only frozen may still do so.
    pub retired: Vec<Vec<Tag>>,
    pub finished_at: Option<Timestamp>,
    /// Makes each version differ from all before it.
    stamp: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collector {
    pub id: u64,
    /// For people.
    pub place: String,
    /// Rises for as long as it lives.
    pub beat: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub list: ListId,
    /// Until it is final, members may add to `rescued`.
    pub is_final: bool,
    pub rescued: BTreeSet<Object>,
}

impl State {
    pub async fn read(store: &Store) -> Result<(Self, Option<Version>)> {
        match store.get_versioned(keys::GC_STATE, |bytes| STATE.open_json(bytes)).await? {
            Some(Versioned { value, version }) => Ok((value?, Some(version))),
            None => Ok((Self::default(), None)),
        }
    }

    /// Returns false, and writes nothing, if another has changed it since it was read.
    pub async fn write(&mut self, store: &Store, read: Option<&Version>) -> Result<bool> {
        self.stamp = rand::random();
        store.swap(keys::GC_STATE, read, STATE.seal_json(self)).await
    }

    /// It follows the clock only so that it still rises after an operator has deleted a damaged state.
    pub fn call_again(&mut self) {
        self.call = (self.call + 1).max(Timestamp::now().as_millisecond().unsigned_abs());
    }

    /// Lifts the verdict. Deletions that may still be on their way keep their IDs out of use.
    pub fn abandon_verdict(&mut self) {
        self.verdict = None;
        if !self.deleting.is_empty() {
            self.retired.push(std::mem::take(&mut self.deleting));
            self.retired.drain(..self.retired.len().saturating_sub(RETIRED_BATCHES));
        }
    }
}

pub async fn write_list(store: &Store, objects: impl Iterator<Item = Object>) -> Result<ListId> {
    let id = ListId::random();
    store.put(&keys::gc_list(id), encode_list(id, objects)).await.map(|()| id)
}

/// `None` if its collection has ended.
pub async fn read_list(store: &Store, id: ListId) -> Result<Option<Vec<Tag>>> {
    match store.get_whole(&keys::gc_list(id), async |bytes| Ok(decode_list(id, &bytes))).await {
        Err(Error::Missing { .. }) => Ok(None),
        found => found.map(Some),
    }
}

fn encode_list(id: ListId, objects: impl Iterator<Item = Object>) -> Vec<u8> {
    let mut tags: Vec<_> = objects.map(Object::tag).collect();
    tags.sort_unstable();
    let mut body = id.0.to_vec();
    put_list(&mut body, &tags, |out, tag| out.extend(tag.to_le_bytes()));
    LIST.seal(&body)
}

fn decode_list(id: ListId, bytes: &[u8]) -> Result<Vec<Tag>, FormatError> {
    let mut cursor = Cursor(LIST.open(bytes)?);
    if cursor.array()? != id.0 {
        return Err(FormatError::damaged("another list"));
    }
    cursor.list(Cursor::u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SnapshotId;

    #[test]
    fn bytes_are_pinned() {
        let body = concat!(
            r#"{"call":2,"collector":{"id":3,"place":"p","beat":4},"verdict":{"list":"ID","is_final":false,"#,
            r#""rescued":[{"snapshot":"ID"},{"layer":"IDID"},{"pack":"ID"}]},"moving":["IDID"],"deleting":[5],"#,
            r#""retired":[[6]],"finished_at":"1970-01-01T00:00:00Z","stamp":7}"#
        )
        .replace("ID", &"01".repeat(16));
        let bytes = STATE.seal_json(&serde_json::from_str::<State>(&body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVGCST\x01\0\0\0", body.as_bytes()].concat());

        let id = PackId([9; 16]);
        let bytes = encode_list(
            id,
            [Object::Pack(PackId([2; 16])), Object::Snapshot(SnapshotId([1; 16]))].into_iter(),
        );
        let body = [&[9; 16][..], &[2, 0, 0, 0], &[1; 8], &[2; 8]].concat();
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVGCLS\x01\0\0\0", &body[..]].concat());
        assert_eq!(decode_list(id, &bytes), Ok(vec![0x0101010101010101, 0x0202020202020202]));
    }
}
