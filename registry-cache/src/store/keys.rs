//! Where each thing lives in the store.
//!
//! Data keys start with two digits of their ID, which spreads them over S3's partitions and keeps a folder
//! store's directories small. Name keys stay in order, for listing.

use std::fmt::Display;
use std::str::FromStr;

use jiff::Timestamp;

use crate::gc::Object;
use crate::{BuildId, ChunkHash, ContextId, LayerId, MemberId, Name, PackId, SnapshotId};

pub const PACKS: &str = "packs";
pub const HOOKS: &str = "hooks";
pub const LAYERS: &str = "layers";
pub const LOCATORS: &str = "locators";
pub const ORIGINS: &str = "origins";
pub const BLOBS: &str = "blobs";
pub const SNAPSHOTS: &str = "snapshots";
pub const STARTUP: &str = "startup";
pub const CONVERSIONS: &str = "conversions";
pub const BLANKS: &str = "blanks";
pub const NAMES: &str = "names";
pub const CHECKPOINTS: &str = "checkpoints";
pub const SANDBOXES: &str = "sandboxes";
pub const TEMPLATES: &str = "templates";
pub const BUILDS: &str = "builds";
pub const STEPS: &str = "steps";
pub const CONTEXTS: &str = "contexts";
pub const REMINDERS: &str = "expiries/due";
/// All that aenv puts at the top of a store.
pub const FOLDERS: &[&str] = &[
    PACKS,
    HOOKS,
    LAYERS,
    LOCATORS,
    ORIGINS,
    BLOBS,
    SNAPSHOTS,
    STARTUP,
    CONVERSIONS,
    BLANKS,
    NAMES,
    CHECKPOINTS,
    SANDBOXES,
    TEMPLATES,
    BUILDS,
    STEPS,
    CONTEXTS,
    "expiries",
    "gc",
    "cluster",
];

pub const API_KEYS: &str = "cluster/keys";
pub const GC_STATE: &str = "gc/state";
pub const GC_LISTS: &str = "gc/lists";
pub const MEMBERS: &str = "gc/members";

fn spread(kind: &str, id: impl Display) -> String {
    let id = id.to_string();
    format!("{kind}/{}/{id}", &id[..2])
}

/// What follows `kind/xx/` in a key that [`spread`] could have made.
fn unspread<'a>(kind: &str, key: &'a str) -> Option<&'a str> {
    let (start, rest) = key.strip_prefix(kind)?.strip_prefix('/')?.split_once('/')?;
    let id = rest.split('.').next()?;
    let is_id = id.len() >= 16 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    (is_id && id[..2] == *start).then_some(rest)
}

pub fn is_spread(kind: &str, key: &str) -> bool {
    unspread(kind, key).is_some()
}

pub fn parse_id<T: FromStr>(kind: &str, key: &str) -> Option<T> {
    unspread(kind, key)?.parse().ok()
}

/// The layer or snapshot that a start-up record belongs to. Its key may have a suffix.
pub fn parse_startup_owner(key: &str) -> Option<Object> {
    let id = unspread(STARTUP, key)?.split('.').next()?;
    id.parse().map(Object::Layer).or_else(|_| id.parse().map(Object::Snapshot)).ok()
}

pub fn checkpoint(place: &str) -> String {
    format!("{CHECKPOINTS}/{place}")
}

/// The place and the ID in the key of a checkpoint's entry.
pub fn parse_checkpoint(key: &str) -> Option<(&str, SnapshotId)> {
    let place = key.strip_prefix(CHECKPOINTS)?.strip_prefix('/')?;
    Some((place, place.rsplit_once('-')?.1.parse().ok()?))
}

/// The time is in whole seconds, rounded down.
pub fn reminder(at: Timestamp, id: SnapshotId) -> String {
    format!("{REMINDERS}/{:012}-{id}", at.as_second())
}

pub fn parse_reminder(key: &str) -> Option<(Timestamp, SnapshotId)> {
    let (at, id) = key.strip_prefix(REMINDERS)?.strip_prefix('/')?.split_once('-')?;
    Some((Timestamp::from_second(at.parse().ok()?).ok()?, id.parse().ok()?))
}

pub fn later_expiry(id: SnapshotId) -> String {
    spread("expiries/later", id)
}

pub fn deed(sandbox: &str) -> String {
    format!("{SANDBOXES}/{sandbox:.2}/{sandbox}")
}

pub fn parse_deed(key: &str) -> Option<&str> {
    key.rsplit('/')
        .next()
        .filter(|sandbox| sandbox.bytes().all(|it| it.is_ascii_alphanumeric()) && deed(sandbox) == key)
}

pub fn member(id: MemberId) -> String {
    spread(MEMBERS, id)
}

pub fn gc_list(id: PackId) -> String {
    format!("{GC_LISTS}/{id}")
}

pub fn probe(id: PackId) -> String {
    format!("gc/probes/{id}")
}

pub fn pack(id: PackId) -> String {
    spread(PACKS, id)
}

pub fn hook(hash: ChunkHash) -> String {
    spread(HOOKS, hash)
}

pub fn layer(id: LayerId) -> String {
    spread(LAYERS, id)
}

pub fn locator(id: LayerId) -> String {
    spread(LOCATORS, id)
}

pub fn origin(id: LayerId) -> String {
    spread(ORIGINS, id)
}

pub fn blob(id: LayerId) -> String {
    spread(BLOBS, id)
}

pub fn snapshot(id: SnapshotId) -> String {
    spread(SNAPSHOTS, id)
}

pub fn conversion(key: &str) -> String {
    spread(CONVERSIONS, blake3::hash(key.as_bytes()))
}

pub fn blank(key: &str) -> String {
    spread(BLANKS, blake3::hash(key.as_bytes()))
}

pub fn step(key: &str) -> String {
    spread(STEPS, blake3::hash(key.as_bytes()))
}

pub fn context(id: ContextId) -> String {
    spread(CONTEXTS, id)
}

pub fn context_part(id: ContextId, upload: PackId, number: u32) -> String {
    format!("{}.{upload}.{number}", context(id))
}

pub fn build(id: BuildId) -> String {
    spread(BUILDS, hex::encode(id.0))
}

pub fn build_log(id: BuildId) -> String {
    build(id) + ".log"
}

/// A repository's folder among the names or the templates.
pub fn repository(kind: &str, repository: &str) -> String {
    format!("{kind}/{repository}/").replace(':', "!")
}

/// Laid out as a name is, so that both list in one order.
pub fn template(name: &str) -> String {
    repository(TEMPLATES, name) + "!record"
}

/// `host:5000/app:v1` becomes `names/host!5000/app/!v1`. No name contains `!`, which is safe in S3 keys.
pub fn name(name: &Name) -> String {
    format!("{NAMES}/{}/:{}", name.repository(), name.version()).replace(':', "!")
}

/// What the keys of all names that start with `prefix` start with.
pub fn name_prefix(prefix: &str) -> String {
    let last_part = prefix.rfind('/').map_or(0, |slash| slash + 1);
    // A colon there may begin a port or a tag, and those differ in a key. What no name has would be escaped.
    let is_plain =
        |at: usize, c: char| c.is_ascii_alphanumeric() || "._-/".contains(c) || (c == ':' && at < last_part);
    let end = prefix.char_indices().find(|&(at, c)| !is_plain(at, c)).map_or(prefix.len(), |(at, _)| at);
    format!("{NAMES}/{}", &prefix[..end]).replace(':', "!")
}

/// For people: the name that a key stands for, or else the key.
pub fn describe_root(key: &str) -> String {
    parse_name(key).map_or_else(|| key.into(), |name| name.to_string())
}

/// The inverse of [`name`].
pub fn parse_name(key: &str) -> Option<Name> {
    parse_name_in(NAMES, key)
}

pub fn parse_name_in(kind: &str, key: &str) -> Option<Name> {
    let unescaped = key.strip_prefix(kind)?.strip_prefix('/')?.replace('!', ":");
    let (repository, version) = unescaped.rsplit_once("/:")?;
    let separator = if version.contains(':') { '@' } else { ':' };
    format!("{repository}{separator}{version}").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_pinned_and_names_come_back() {
        assert_eq!(pack(PackId([0xab; 16])), format!("packs/ab/{}", "ab".repeat(16)));
        let (at, id) = (Timestamp::from_second(7).unwrap(), SnapshotId([0xab; 16]));
        assert_eq!(reminder(at, id), format!("expiries/due/000000000007-{id}"));
        assert_eq!(parse_reminder(&reminder(at, id)), Some((at, id)));
        assert_eq!(later_expiry(id), format!("expiries/later/ab/{id}"));
        let digest = "0".repeat(64);
        for (text, key) in [
            ("base".to_owned(), "names/base/!default".to_owned()),
            ("localhost:5000/a/b:V1.2".into(), "names/localhost!5000/a/b/!V1.2".into()),
            (format!("team/app@sha256:{digest}"), format!("names/team/app/!sha256!{digest}")),
        ] {
            let parsed: Name = text.parse().unwrap();
            assert_eq!(name(&parsed), key);
            assert_eq!(parse_name(&key).unwrap().to_string(), parsed.to_string());
        }
    }
}
