//! IDs that end in a tag of the node that made them.
//!
//! A tag is only where to look first: two nodes may share one, and a sandbox may have moved.

use aenv_registry_cache::{MemberId, SnapshotId};

const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
pub const ID_LENGTH: usize = 20;
/// That leaves 77 random bits, which matters since an ID is all that it takes to reach a public port.
const TAG_LENGTH: usize = 5;
const TAGS: u32 = (ALPHABET.len() as u32).pow(TAG_LENGTH as u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(u32);

impl Tag {
    pub fn of_node(MemberId(id): MemberId) -> Self {
        Self((u64::from_be_bytes(id) % u64::from(TAGS)) as u32)
    }

    pub fn of_sandbox(id: &str) -> Option<Self> {
        let digit = |byte| ALPHABET.iter().position(|it| *it == byte).unwrap_or_default() as u32;
        let add = |tag, byte| tag * ALPHABET.len() as u32 + digit(byte);
        is_id(id).then(|| Self(id.bytes().skip(ID_LENGTH - TAG_LENGTH).fold(0, add)))
    }

    /// An image's ID has none, so its tag is next to never a node's.
    pub fn of_snapshot(SnapshotId(id): SnapshotId) -> Self {
        Self(u32::from_be_bytes(*id.last_chunk().expect("an ID is longer than a tag")))
    }
}

pub fn new_sandbox_id(node: MemberId) -> String {
    let (Tag(tag), base) = (Tag::of_node(node), ALPHABET.len() as u32);
    let random = (TAG_LENGTH..ID_LENGTH).map(|_| rand::random_range(..base));
    let tag = (0..TAG_LENGTH as u32).rev().map(|place| tag / base.pow(place) % base);
    random.chain(tag).map(|digit| char::from(ALPHABET[digit as usize])).collect()
}

pub fn new_snapshot_id(node: MemberId) -> SnapshotId {
    let mut id = SnapshotId::random();
    *id.0.last_chunk_mut().expect("an ID is longer than a tag") = Tag::of_node(node).0.to_be_bytes();
    id
}

pub fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| ALPHABET.contains(&byte))
}

/// It starts with its sandbox's ID, since old SDKs send nothing else to say which one they mean.
pub fn new_token(sandbox: &str) -> String {
    format!("{sandbox}{}", hex::encode(rand::random::<[u8; 22]>()))
}

pub fn sandbox_of_token(token: &str) -> Option<&str> {
    token.get(..ID_LENGTH).filter(|id| is_id(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_pinned_and_lead_back_to_their_node() {
        let node = MemberId([0xfe, 2, 3, 4, 5, 6, 7, 8]);
        let (sandbox, snapshot) = (new_sandbox_id(node), new_snapshot_id(node));
        assert_eq!((&sandbox[15..], &snapshot.to_string()[24..]), ("e2bve", "007a7b08"));
        assert_eq!([Tag::of_sandbox(&sandbox).unwrap(), Tag::of_snapshot(snapshot)], [Tag::of_node(node); 2]);
        assert_ne!(sandbox, new_sandbox_id(node));
        assert_eq!(sandbox_of_token(&new_token(&sandbox)), Some(&*sandbox));
        assert_eq!((Tag::of_sandbox("short"), sandbox_of_token(&"é".repeat(30))), (None, None));
    }
}
