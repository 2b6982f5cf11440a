//! Where each thing lives in the store.
//!
//! Data keys start with two digits of their ID, which spreads them over S3's partitions and keeps a folder
//! store's directories small. Name keys stay in order, for listing.

use std::fmt::Display;

use crate::{ChunkHash, LayerId, Name, PackId, SnapshotId};

pub const NAMES: &str = "names";

fn spread(kind: &str, id: impl Display) -> String {
    let id = id.to_string();
    format!("{kind}/{}/{id}", &id[..2])
}

pub fn pack(id: PackId) -> String {
    spread("packs", id)
}

pub fn hook(hash: ChunkHash) -> String {
    spread("hooks", hash)
}

pub fn layer(id: LayerId) -> String {
    spread("layers", id)
}

pub fn locator(id: LayerId) -> String {
    spread("locators", id)
}

pub fn origin(id: LayerId) -> String {
    spread("origins", id)
}

pub fn blob(digest: &aenv_oci::Digest) -> String {
    spread("blobs", digest.digest())
}

pub fn snapshot(id: SnapshotId) -> String {
    spread("snapshots", id)
}

pub fn conversion(key: &str) -> String {
    spread("conversions", blake3::hash(key.as_bytes()))
}

pub fn blank(key: &str) -> String {
    spread("blanks", blake3::hash(key.as_bytes()))
}

/// `host:5000/app:v1` becomes `names/host!5000/app/!v1`. No name contains `!`, which is safe in S3 keys.
pub fn name(name: &Name) -> String {
    format!("{NAMES}/{}/:{}", name.repository(), name.version()).replace(':', "!")
}

/// The deepest folder that holds all names which start with `prefix`.
pub fn name_folder(prefix: &str) -> String {
    let folder = prefix.rsplit_once('/').map_or("", |(folder, _)| folder);
    format!("{NAMES}/{folder}").replace(':', "!")
}

/// The inverse of [`name`].
pub fn parse_name(key: &str) -> Option<Name> {
    let unescaped = key.strip_prefix(NAMES)?.strip_prefix('/')?.replace('!', ":");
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
