//! Objects too large to hold in memory.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStoreExt, WriteMultipart};

use super::{Relaxed, Store};
use crate::Result;

const READ_SIZE: u64 = 1 << 20;
const READS_IN_FLIGHT: usize = 8;
/// S3 takes parts of at least 5 MiB, and at most 10,000 of them.
const MIN_PART_SIZE: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 2;

/// An object on its way to the store, which does not exist until [`Self::finish`].
pub struct Upload {
    store: Store,
    parts: WriteMultipart,
    written: u64,
}

impl Store {
    /// The first `size` bytes of an object, unchecked.
    pub(crate) fn stream<'a>(&'a self, key: &'a str, size: u64) -> impl Stream<Item = Result<Bytes>> + 'a {
        let read = move |start: u64| self.get_once(key, Some(start..size.min(start + READ_SIZE)));
        stream::iter((0..size).step_by(READ_SIZE as usize)).map(read).buffered(READS_IN_FLIGHT)
    }

    /// Starts an object that will have `size` bytes.
    pub(crate) async fn upload(&self, key: &str, size: u64) -> Result<Upload> {
        self.counters.requests.fetch_add(1, Relaxed);
        let upload = self.objects.put_multipart(&Path::from(key)).await;
        let upload = upload.map_err(|error| self.failed("write to", &error))?;
        let part_size = size.div_ceil(MAX_PARTS).max(MIN_PART_SIZE) as usize;
        Ok(Upload {
            store: self.clone(),
            parts: WriteMultipart::new_with_chunk_size(upload, part_size),
            written: 0,
        })
    }
}

impl Upload {
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        let ready = self.parts.wait_for_capacity(PARTS_IN_FLIGHT).await;
        ready.map_err(|error| self.store.failed("write to", &error))?;
        self.written += bytes.len() as u64;
        self.parts.write(&bytes);
        Ok(())
    }

    /// The object is durable when this returns.
    pub async fn finish(self) -> Result<()> {
        self.parts.finish().await.map_err(|error| self.store.failed("write to", &error))?;
        self.store.counters.bytes_stored.fetch_add(self.written, Relaxed);
        Ok(())
    }

    pub async fn abort(self) {
        if let Err(error) = self.parts.abort().await {
            tracing::warn!(%error, "the parts of an abandoned upload stay in the store");
        }
    }
}
