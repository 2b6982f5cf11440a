//! The record of a name, a checkpoint's entry, a blank, a build step or a kept conversion: an "AENVPNTR"
//! record, in JSON.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Catalogue;
use crate::Result;
use crate::format::{Format, FormatError};
use crate::store::keys;

const POINTER: Format = Format { name: "pointer", magic: *b"AENVPNTR", version: 1 };

/// Holds its own key, so that the right bytes under the wrong key are noticed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pointer<T> {
    key: String,
    pub target: T,
    pub set_at: Timestamp,
}

impl<T: Serialize + DeserializeOwned> Pointer<T> {
    pub fn new(key: &str, target: T) -> Self {
        Self { key: key.into(), target, set_at: Timestamp::now() }
    }

    pub fn encode(&self) -> Vec<u8> {
        POINTER.seal_json(self)
    }

    pub fn decode(key: &str, bytes: &[u8]) -> Result<Self, FormatError> {
        Self::decode_if(|found| found == key, bytes)
    }

    fn decode_if(is_its_key: impl Fn(&str) -> bool, bytes: &[u8]) -> Result<Self, FormatError> {
        match POINTER.open_json::<Self>(bytes)? {
            pointer if is_its_key(&pointer.key) => Ok(pointer),
            _ => Err(FormatError::damaged("the record of another name")),
        }
    }
}

impl Catalogue {
    pub(super) async fn pointer<T: Serialize + DeserializeOwned>(
        &self,
        object: &str,
        key: &str,
    ) -> Result<Option<Pointer<T>>> {
        self.store.get(object, |bytes| Pointer::decode(key, &bytes)).await
    }

    pub(super) async fn set_pointer<T: Serialize + DeserializeOwned>(
        &self,
        object: &str,
        key: &str,
        target: T,
    ) -> Result<()> {
        self.store.put(object, Pointer::new(key, target).encode()).await
    }

    /// The target of a pointer that a listing found.
    pub(crate) async fn target_at<T: Serialize + DeserializeOwned>(&self, object: &str) -> Result<Option<T>> {
        let is_its_key = |key: &str| match object.split('/').next() {
            Some(keys::CHECKPOINTS) => key == object,
            Some(keys::BLANKS) => keys::blank(key) == object,
            Some(keys::STEPS) => keys::step(key) == object,
            Some(keys::CONVERSIONS) => keys::conversion(key) == object,
            _ => key.parse().is_ok_and(|name| keys::name(&name) == object),
        };
        Ok(self.store.get(object, |bytes| Pointer::decode_if(is_its_key, &bytes)).await?.map(|it| it.target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SnapshotId;

    #[test]
    fn bytes_are_pinned() {
        for (target, text) in
            [(Some(SnapshotId([1; 16])), format!("\"{}\"", "01".repeat(16))), (None, "null".into())]
        {
            let bytes = Pointer { key: "a:b".into(), target, set_at: Timestamp::UNIX_EPOCH }.encode();
            let body = format!(r#"{{"key":"a:b","target":{text},"set_at":"1970-01-01T00:00:00Z"}}"#);
            assert_eq!(bytes[..bytes.len() - 16], [b"AENVPNTR\x01\0\0\0", body.as_bytes()].concat());
        }
    }
}
