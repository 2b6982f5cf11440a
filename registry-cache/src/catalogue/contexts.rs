//! Contexts: the archives that clients upload for a build to copy. Storage never looks inside one.
//!
//! `contexts/xx/HASH` is an "AENVCTXT" record in JSON. It is written last, and again whenever the context is
//! used. The bytes are in `contexts/xx/HASH.UPLOAD.N`, each an "AENVCTXP" record of its own key and up to 8 MiB.
//! Every upload has new parts, so a reader never sees two mixed.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Catalogue;
use crate::format::{Format, FormatError};
use crate::store::{Versioned, keys};
use crate::{ContextId, Error, PackId, Result};

const CONTEXT: Format = Format { name: "build context", magic: *b"AENVCTXT", version: 1 };
const PART: Format = Format { name: "part of a build context", magic: *b"AENVCTXP", version: 1 };
const PART_SIZE: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    id: ContextId,
    upload: PackId,
    parts: u32,
    pub size: u64,
    used_at: Timestamp,
}

/// A context on its way to the store, which has none until [`Self::finish`]. A collector removes what is
/// left of one that is dropped.
pub struct ContextWriter {
    catalogue: Catalogue,
    context: Context,
    pending: Vec<u8>,
}

impl Context {
    pub(crate) fn part_keys(&self) -> impl Iterator<Item = String> + use<> {
        let (id, upload) = (self.id, self.upload);
        (0..self.parts).map(move |number| keys::context_part(id, upload, number))
    }
}

impl Catalogue {
    pub fn write_context(&self, id: ContextId) -> ContextWriter {
        let context = Context { id, upload: PackId::random(), parts: 0, size: 0, used_at: Timestamp::now() };
        ContextWriter { catalogue: self.clone(), context, pending: Vec::new() }
    }

    /// Finds a context, and notes it as used. A damaged record counts as none.
    pub async fn use_context(&self, id: ContextId) -> Result<Option<Context>> {
        let key = keys::context(id);
        match self.store.get_versioned(&key, |bytes| decode(id, bytes)).await? {
            Some(Versioned { value: Ok(found), version }) => {
                let context = Context { used_at: Timestamp::now(), ..found };
                // A conflict means that it was just used, replaced or removed, and each is the last word.
                self.store.swap(&key, Some(&version), CONTEXT.seal_json(&context)).await?;
                Ok(Some(context))
            }
            Some(Versioned { value: Err(error), .. }) if !error.is_damage() => Err(error),
            _ => Ok(None),
        }
    }

    pub fn read_context(&self, context: &Context) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        let catalogue = self.clone();
        let read = move |key: String| {
            let catalogue = catalogue.clone();
            async move { catalogue.context_part(&key).await }
        };
        stream::iter(context.part_keys()).map(read).buffered(PARTS_IN_FLIGHT)
    }

    /// So that the next build uploads it again.
    pub async fn forget_context(&self, id: ContextId) -> Result<()> {
        self.store.delete(&keys::context(id)).await
    }

    pub(crate) async fn context(&self, id: ContextId) -> Result<Option<Context>> {
        self.store.get(&keys::context(id), |bytes| decode(id, &bytes)).await
    }

    pub(crate) async fn context_part(&self, key: &str) -> Result<Bytes, Error> {
        let open = |bytes: Bytes| {
            let data = PART.open(&bytes)?.strip_prefix(key.as_bytes());
            Ok(bytes.slice_ref(data.ok_or_else(|| FormatError::damaged("another part"))?))
        };
        self.store.get_whole(key, |bytes| std::future::ready(Ok(open(bytes)))).await
    }
}

impl ContextWriter {
    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(PART_SIZE - self.pending.len()));
            self.pending.extend_from_slice(now);
            bytes = later;
            if self.pending.len() == PART_SIZE {
                self.flush().await?;
            }
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        if !self.pending.is_empty() {
            self.flush().await?;
        }
        self.catalogue.store.put(&keys::context(self.context.id), CONTEXT.seal_json(&self.context)).await
    }

    async fn flush(&mut self) -> Result<()> {
        let Context { id, upload, parts, size, .. } = &mut self.context;
        let key = keys::context_part(*id, *upload, *parts);
        self.catalogue.store.put(&key, seal_part(&key, &self.pending)).await?;
        (*parts, *size) = (*parts + 1, *size + self.pending.len() as u64);
        self.pending.clear();
        Ok(())
    }
}

fn seal_part(key: &str, data: &[u8]) -> Vec<u8> {
    PART.seal(&[key.as_bytes(), data].concat())
}

fn decode(id: ContextId, bytes: &[u8]) -> Result<Context, FormatError> {
    match CONTEXT.open_json::<Context>(bytes)? {
        context if context.id == id => Ok(context),
        _ => Err(FormatError::damaged("the record of another context")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let (id, upload) = ("01".repeat(32), "02".repeat(16));
        let body = format!(
            r#"{{"id":"{id}","upload":"{upload}","parts":1,"size":4,"used_at":"1970-01-01T00:00:01Z"}}"#
        );
        let context: Context = serde_json::from_str(&body).unwrap();
        let bytes = CONTEXT.seal_json(&context);
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVCTXT\x01\0\0\0", body.as_bytes()].concat());
        assert_eq!(context.part_keys().collect::<Vec<_>>(), [format!("contexts/01/{id}.{upload}.0")]);
        assert!(seal_part("key", b"data").starts_with(b"AENVCTXP\x01\0\0\0keydata"));
    }
}
