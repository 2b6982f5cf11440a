//! The object store: an S3 bucket or a folder behind one small, counted interface.

mod clock;
mod conditional;
mod folder;
pub(crate) mod keys;
mod large;
mod listing;
mod s3;
mod url;
mod walk;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

pub(crate) use conditional::{Version, Versioned};
pub use folder::Durability;
use folder::Folder;
pub(crate) use large::Upload;
pub(crate) use listing::Listed;
pub use s3::S3Access;
pub use url::StoreUrl;

use crate::format::FormatError;
use crate::{Error, Result, describe};

/// How long a read may take, besides a second for each MiB. A guest is usually waiting for it.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const WHOLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How often an object is read before a body that fails its check counts as damage in the store.
const READ_ATTEMPTS: usize = 3;

/// Traffic since the store was opened.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StoreStats {
    pub requests: u64,
    pub bytes_fetched: u64,
    pub bytes_stored: u64,
    /// Requests that failed even after their retries.
    #[serde(default)]
    pub failures: u64,
}

impl StoreStats {
    /// Each with a name and a description, as every daemon exports them.
    pub fn totals(self) -> [(&'static str, &'static str, u64); 4] {
        [
            ("store_requests_total", "Requests to the store, without their retries", self.requests),
            ("store_failures_total", "Those that failed or timed out", self.failures),
            ("store_fetched_bytes_total", "Read from the store", self.bytes_fetched),
            ("store_stored_bytes_total", "Written to the store", self.bytes_stored),
        ]
    }
}

#[derive(Debug, Default)]
struct Counters {
    requests: AtomicU64,
    bytes_fetched: AtomicU64,
    bytes_stored: AtomicU64,
    failures: AtomicU64,
}

#[derive(Clone, Debug)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    url: Arc<str>,
    /// For any read, whatever its size.
    least_wait: Duration,
    counters: Arc<Counters>,
}

impl Store {
    /// Opens `file:///dir`, creating the folder if need be, or `s3://bucket/prefix`. It sends no request.
    pub async fn open(url: &str) -> Result<Self> {
        Self::open_with(url, Durability::Synced).await
    }

    /// Opens a store for a job of many requests, which must outlast throttling and the odd lost one. A store
    /// that is down from the start is still an error at once.
    pub async fn open_patiently(url: &str) -> Result<Self> {
        Self::open(url).await?.check().await?;
        Self::connect(url, Durability::Synced, true).await
    }

    /// `durability` matters only to a folder.
    pub async fn open_with(url: &str, durability: Durability) -> Result<Self> {
        Self::connect(url, durability, false).await
    }

    async fn connect(url: &str, durability: Durability, is_patient: bool) -> Result<Self> {
        let objects = match url.parse()? {
            StoreUrl::Folder(path) => match Folder::open(path, durability) {
                Ok(folder) => Ok(Arc::new(folder) as Arc<dyn ObjectStore>),
                Err(error) => Err(describe(&error)),
            },
            StoreUrl::S3 { bucket, prefix } => S3Access::load(bucket).await.objects(&prefix, is_patient),
        };
        let objects =
            objects.map_err(|cause| Error::Unavailable { store: url.into(), action: "open", cause })?;
        let least_wait = if is_patient { s3::PATIENCE + WHOLE_TIMEOUT } else { Duration::ZERO };
        Ok(Self { least_wait, ..Self::over(objects, url) })
    }

    /// A store on any implementation, such as one wrapped to inject faults.
    pub fn over(objects: Arc<dyn ObjectStore>, url: &str) -> Self {
        Self { objects, url: url.into(), least_wait: Duration::ZERO, counters: Arc::default() }
    }

    /// What it is a store on, for [`Self::over`] to wrap.
    pub fn objects(&self) -> Arc<dyn ObjectStore> {
        self.objects.clone()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn stats(&self) -> StoreStats {
        StoreStats {
            requests: self.counters.requests.load(Relaxed),
            bytes_fetched: self.counters.bytes_fetched.load(Relaxed),
            bytes_stored: self.counters.bytes_stored.load(Relaxed),
            failures: self.counters.failures.load(Relaxed),
        }
    }

    /// Checks that the store answers and accepts our credentials.
    pub async fn check(&self) -> Result<()> {
        // A listing, because S3 answers a read with the same status for a missing key and a missing bucket.
        let first = tokio::time::timeout(READ_TIMEOUT, self.list("checks").into_future()).await;
        first.map_err(|_| self.timed_out(READ_TIMEOUT))?.0.transpose().map(drop)
    }

    /// Reads and decodes a whole object; `None` if there is none.
    pub(crate) async fn get<T>(
        &self,
        key: &str,
        decode: impl Fn(Bytes) -> Result<T, FormatError>,
    ) -> Result<Option<T>> {
        match self.get_checked(key, None, |bytes| async { Ok(decode(bytes)) }).await {
            Err(Error::Missing { .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Reads an object or a range of it, again if `decode` finds the body damaged.
    pub(crate) async fn get_checked<T, F: Future<Output = Result<Result<T, FormatError>>>>(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        decode: impl Fn(Bytes) -> F,
    ) -> Result<T> {
        let limit = time_for(range.as_ref());
        self.get_checked_within(key, range, limit, decode).await
    }

    /// The same for all of an object that may be as large as a pack, and that no guest is waiting for.
    pub(crate) async fn get_whole<T, F: Future<Output = Result<Result<T, FormatError>>>>(
        &self,
        key: &str,
        decode: impl Fn(Bytes) -> F,
    ) -> Result<T> {
        self.get_checked_within(key, None, WHOLE_TIMEOUT, decode).await
    }

    pub(crate) async fn get_once(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let limit = time_for(range.as_ref());
        self.get_within(key, range, limit).await
    }

    /// An object's size; `None` if there is none.
    pub(crate) async fn size(&self, key: &str) -> Result<Option<u64>> {
        match self.read(key, READ_TIMEOUT, self.objects.head(&Path::from(key))).await {
            Err(Error::Missing { .. }) => Ok(None),
            found => Ok(Some(found?.size)),
        }
    }

    pub(crate) async fn has(&self, key: &str) -> Result<bool> {
        Ok(self.size(key).await?.is_some())
    }

    async fn get_checked_within<T, F: Future<Output = Result<Result<T, FormatError>>>>(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        limit: Duration,
        decode: impl Fn(Bytes) -> F,
    ) -> Result<T> {
        let mut attempt = 1;
        loop {
            match decode(self.get_within(key, range.clone(), limit).await?).await? {
                Err(FormatError::Damaged(reason)) if attempt < READ_ATTEMPTS => {
                    tracing::info!(key, reason, "the store returned damaged bytes; reading again");
                    attempt += 1;
                }
                decoded => return decoded.map_err(|source| Error::Format { key: key.into(), source }),
            }
        }
    }

    async fn get_within(&self, key: &str, range: Option<Range<u64>>, limit: Duration) -> Result<Bytes> {
        let path = Path::from(key);
        let read = async {
            match range {
                Some(range) => self.objects.get_range(&path, range).await,
                None => self.objects.get(&path).await?.bytes().await,
            }
        };
        let bytes = self.read(key, limit, read).await?;
        self.counters.bytes_fetched.fetch_add(bytes.len() as u64, Relaxed);
        Ok(bytes)
    }

    async fn read<T>(
        &self,
        key: &str,
        limit: Duration,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        self.counters.requests.fetch_add(1, Relaxed);
        let limit = limit.max(self.least_wait);
        tokio::time::timeout(limit, request).await.map_err(|_| self.timed_out(limit))?.map_err(|error| {
            match error {
                object_store::Error::NotFound { .. } if !describe(&error).contains("NoSuchBucket") => {
                    Error::Missing { key: key.into() }
                }
                _ => self.failed("read", &error),
            }
        })
    }

    /// Writes an object whole or not at all. It is durable when this returns.
    pub(crate) async fn put(&self, key: &str, bytes: impl Into<Bytes>) -> Result<()> {
        self.counters.requests.fetch_add(1, Relaxed);
        let bytes: Bytes = bytes.into();
        let length = bytes.len() as u64;
        self.objects
            .put(&Path::from(key), bytes.into())
            .await
            .map_err(|error| self.failed("write to", &error))?;
        self.counters.bytes_stored.fetch_add(length, Relaxed);
        Ok(())
    }

    /// Deleting what is not there succeeds.
    pub(crate) async fn delete(&self, key: &str) -> Result<()> {
        self.counters.requests.fetch_add(1, Relaxed);
        match self.objects.delete(&Path::from(key)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed("delete from", &error)),
        }
    }

    fn failed(&self, action: &'static str, error: &object_store::Error) -> Error {
        self.counters.failures.fetch_add(1, Relaxed);
        Error::Unavailable { store: self.url.to_string(), action, cause: describe(error) }
    }

    fn timed_out(&self, limit: Duration) -> Error {
        self.counters.failures.fetch_add(1, Relaxed);
        let cause = format!("no answer in {} seconds", limit.as_secs());
        Error::Unavailable { store: self.url.to_string(), action: "read", cause }
    }
}

fn time_for(range: Option<&Range<u64>>) -> Duration {
    READ_TIMEOUT + Duration::from_secs(range.map_or(0, |range| (range.end - range.start) >> 20))
}
