//! API keys: the server's own, and those that have been added with it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aenv_registry_cache::Catalogue;
use aenv_registry_cache::format::Format;
use aenv_transport::same_secret;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

const KEYS: Format = Format { name: "list of keys", magic: *b"AENVKEYS", version: 1 };
/// Each request is compared with them all.
pub const MOST_KEYS: usize = 1000;

/// Who may call the API.
pub struct Keys {
    /// With none, any key will do, though one must be sent: a web page cannot add that header to a request unasked.
    own: Option<String>,
    shelf: Shelf,
    added: RwLock<Vec<AddedKey>>,
    changing: Mutex<()>,
}

/// Where the added keys are kept.
pub enum Shelf {
    File(PathBuf),
    /// A cluster's nodes share them. None is known until [`Keys::reload`].
    Store(Catalogue),
}

/// The key itself is not kept.
#[derive(Clone, Serialize, Deserialize)]
pub struct AddedKey {
    pub id: String,
    pub name: String,
    pub created_at: Timestamp,
    #[serde(with = "hex")]
    sha256: [u8; 32],
}

impl Keys {
    pub fn open(own: Option<String>, shelf: Shelf) -> io::Result<Self> {
        let added = match &shelf {
            Shelf::File(path) if path.try_exists()? => KEYS.read_file(path)?,
            _ => Vec::new(),
        };
        Ok(Self { own, shelf, added: added.into(), changing: Mutex::default() })
    }

    /// Takes up what other nodes have changed.
    pub async fn reload(&self) -> aenv_registry_cache::Result<()> {
        let _only_one = self.changing.lock().await;
        if let Shelf::Store(catalogue) = &self.shelf
            && let Some(added) = catalogue.api_keys(KEYS).await?
        {
            *self.added.write() = added;
        }
        Ok(())
    }

    pub fn accepts(&self, offered: &[u8]) -> bool {
        self.own.is_none() | self.is_secret(offered)
    }

    /// Only the server's own key may add and revoke others, or one could outlive its revocation.
    pub fn may_manage(&self, offered: &[u8]) -> bool {
        self.own.as_ref().is_none_or(|own| same_secret(own.as_bytes(), offered))
    }

    /// Whether a guest must not see this.
    pub fn is_secret(&self, text: &[u8]) -> bool {
        let (digest, is_own) = (Sha256::digest(text), self.own.is_some() && self.may_manage(text));
        self.added.read().iter().fold(is_own, |found, key| found | bool::from(key.sha256.ct_eq(&digest[..])))
    }

    /// What only a server with this key can make, on any node.
    pub fn sign(&self, message: &str) -> String {
        let key = self.own.as_deref().unwrap_or_default().as_bytes();
        blake3::keyed_hash(&blake3::derive_key("aenv signed URL 1", key), message.as_bytes()).to_string()
    }

    pub fn list(&self) -> Vec<AddedKey> {
        self.added.read().clone()
    }

    /// Returns it with the key, or `None` if there are too many.
    pub async fn add(&self, name: String) -> io::Result<Option<(AddedKey, String)>> {
        let (key, id) = (generate(), hex::encode(rand::random::<[u8; 8]>()));
        let added = AddedKey { id, name, created_at: Timestamp::now(), sha256: Sha256::digest(&key).into() };
        let has_it = |keys: &[AddedKey]| keys.iter().any(|it| it.id == added.id);
        self.change(|keys| keys.extend((keys.len() < MOST_KEYS && !has_it(keys)).then(|| added.clone())))
            .await?;
        Ok(has_it(&self.list()).then(|| (added.clone(), key)))
    }

    /// Returns whether there was one.
    pub async fn revoke(&self, id: &str) -> io::Result<bool> {
        let mut was_there = false;
        self.change(|keys| was_there |= keys.extract_if(.., |key| key.id == id).count() > 0).await?;
        Ok(was_there)
    }

    async fn change(&self, mut change: impl FnMut(&mut Vec<AddedKey>)) -> io::Result<()> {
        let _only_one = self.changing.lock().await;
        let keys = match &self.shelf {
            Shelf::Store(catalogue) => {
                catalogue.change_api_keys(KEYS, change).await.map_err(io::Error::other)?
            }
            Shelf::File(path) => {
                let (mut keys, path) = (self.list(), path.clone());
                change(&mut keys);
                tokio::task::spawn_blocking(move || write(&path, &keys).map(|()| keys)).await??
            }
        };
        *self.added.write() = keys;
        Ok(())
    }
}

/// No power cut may bring a revoked key back, or damage the list.
fn write(path: &Path, keys: &[AddedKey]) -> io::Result<()> {
    let staged = path.with_extension("staged");
    KEYS.write_file(&staged, &keys)?;
    File::open(&staged)?.sync_all()?;
    fs::rename(staged, path)?;
    crate::records::sync(path)
}

/// Some E2B SDKs accept only this shape.
fn generate() -> String {
    format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()))
}

/// The key in the file, which is generated if there is none.
pub fn load_or_generate(path: &Path) -> io::Result<String> {
    let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
    file.lock()?;
    let kept = fs::read_to_string(path)?;
    let kept = kept.trim_start_matches('\u{feff}').trim();
    if !kept.is_empty() {
        return Ok(kept.into());
    }
    let key = generate();
    file.write_all(format!("{key}\n").as_bytes())?;
    file.sync_all().map(|()| key)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn bytes_are_pinned() {
        let (dir, sha256) = (tempfile::tempdir().unwrap(), hex::encode(Sha256::digest("secret")));
        let body =
            format!(r#"[{{"id":"i","name":"n","created_at":"2026-01-01T00:00:00Z","sha256":"{sha256}"}}]"#);
        let path = dir.path().join("keys");
        fs::write(&path, KEYS.seal(body.as_bytes())).unwrap();
        let keys = Keys::open(Some("own".into()), Shelf::File(path.clone())).unwrap();
        assert!(
            keys.accepts(b"secret") && !keys.may_manage(b"secret") && !keys.revoke("other").await.unwrap()
        );
        let bytes = fs::read(path).unwrap();
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVKEYS\x01\0\0\0", body.as_bytes()].concat());
    }

    #[test]
    fn a_key_is_generated_once_and_one_that_was_typed_in_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("api-key");
        let key = load_or_generate(&path).unwrap();
        assert_eq!((key.len(), load_or_generate(&path).unwrap()), (44, key));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        fs::write(&path, "\u{feff}mine\r\n").unwrap();
        let policy = Keys::open(load_or_generate(&path).ok(), Shelf::File(dir.path().join("keys"))).unwrap();
        assert!(policy.accepts(b"mine") && !policy.accepts(b"min") && !policy.accepts(b""));
    }
}
