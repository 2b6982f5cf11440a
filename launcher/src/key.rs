//! The API key.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use subtle::ConstantTimeEq;

/// Who may call the API.
#[derive(Clone)]
pub enum KeyPolicy {
    /// Any key will do, though one must be sent: a web page cannot add that header to a request unasked.
    Any,
    Only(String),
}

impl KeyPolicy {
    /// Whether a guest must not see this.
    pub fn is_secret(&self, text: &[u8]) -> bool {
        matches!(self, Self::Only(_)) && self.accepts(text)
    }

    /// What only a server with this key can make, on any node.
    pub fn sign(&self, message: &str) -> String {
        let key = if let Self::Only(key) = self { key.as_bytes() } else { b"" };
        blake3::keyed_hash(&blake3::derive_key("aenv signed URL 1", key), message.as_bytes()).to_string()
    }

    pub fn accepts(&self, offered: &[u8]) -> bool {
        match self {
            Self::Any => true,
            Self::Only(key) => same_secret(key.as_bytes(), offered),
        }
    }
}

pub fn same_secret(secret: &[u8], offered: &[u8]) -> bool {
    secret.ct_eq(offered).into()
}

/// The key in the file, which is generated if there is none. Some E2B SDKs accept only this shape.
pub fn load_or_generate(path: &Path) -> io::Result<String> {
    let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
    file.lock()?;
    let kept = fs::read_to_string(path)?;
    let kept = kept.trim_start_matches('\u{feff}').trim();
    if !kept.is_empty() {
        return Ok(kept.into());
    }
    let key = format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()));
    file.write_all(format!("{key}\n").as_bytes())?;
    file.sync_all().map(|()| key)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_is_generated_once_and_one_that_was_typed_in_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("api-key");
        let key = load_or_generate(&path).unwrap();
        assert_eq!((key.len(), load_or_generate(&path).unwrap()), (44, key));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        fs::write(&path, "\u{feff}mine\r\n").unwrap();
        let policy = KeyPolicy::Only(load_or_generate(&path).unwrap());
        assert!(policy.accepts(b"mine") && !policy.accepts(b"min") && !policy.accepts(b""));
    }
}
