//! The object store: an S3 bucket or a folder behind one small, counted interface.

pub(crate) mod keys;
mod large;
mod s3;
mod url;

use std::fs::{self, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

pub(crate) use large::Upload;
pub use s3::S3Access;
pub use url::StoreUrl;

use crate::format::FormatError;
use crate::{Error, Result, describe};

/// How long a read may take, besides a second for each MiB. A guest is usually waiting for it.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// How often an object is read before a body that fails its check counts as damage in the store.
const READ_ATTEMPTS: usize = 3;

/// Traffic since the store was opened.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StoreStats {
    pub requests: u64,
    pub bytes_fetched: u64,
    pub bytes_stored: u64,
}

#[derive(Debug, Default)]
struct Counters {
    requests: AtomicU64,
    bytes_fetched: AtomicU64,
    bytes_stored: AtomicU64,
}

#[derive(Clone, Debug)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    url: Arc<str>,
    counters: Arc<Counters>,
}

impl Store {
    /// Opens `file:///dir`, creating the folder if need be, or `s3://bucket/prefix`. It sends no request.
    pub async fn open(url: &str) -> Result<Self> {
        let objects = match url.parse()? {
            StoreUrl::Folder(path) => open_folder(&path).map_err(|error| describe(&error)),
            StoreUrl::S3 { bucket, prefix } => S3Access::load(bucket).await.objects(&prefix),
        };
        let objects =
            objects.map_err(|cause| Error::Unavailable { store: url.into(), action: "open", cause })?;
        Ok(Self::over(objects, url))
    }

    /// A store on any implementation, such as one wrapped to inject faults.
    pub fn over(objects: Arc<dyn ObjectStore>, url: &str) -> Self {
        Self { objects, url: url.into(), counters: Arc::default() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn stats(&self) -> StoreStats {
        StoreStats {
            requests: self.counters.requests.load(Relaxed),
            bytes_fetched: self.counters.bytes_fetched.load(Relaxed),
            bytes_stored: self.counters.bytes_stored.load(Relaxed),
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
        let mut attempt = 1;
        loop {
            match decode(self.get_once(key, range.clone()).await?).await? {
                Err(FormatError::Damaged(reason)) if attempt < READ_ATTEMPTS => {
                    tracing::warn!(key, reason, "the store returned damaged bytes; reading again");
                    attempt += 1;
                }
                decoded => return decoded.map_err(|source| Error::Format { key: key.into(), source }),
            }
        }
    }

    pub(crate) async fn get_once(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.counters.requests.fetch_add(1, Relaxed);
        let path = Path::from(key);
        let limit = READ_TIMEOUT + Duration::from_secs(range.as_ref().map_or(0, |r| (r.end - r.start) >> 20));
        let read = async {
            match range {
                Some(range) => self.objects.get_range(&path, range).await,
                None => self.objects.get(&path).await?.bytes().await,
            }
        };
        match tokio::time::timeout(limit, read).await.map_err(|_| self.timed_out(limit))? {
            Ok(bytes) => {
                self.counters.bytes_fetched.fetch_add(bytes.len() as u64, Relaxed);
                Ok(bytes)
            }
            Err(error @ object_store::Error::NotFound { .. })
                if !describe(&error).contains("NoSuchBucket") =>
            {
                Err(Error::Missing { key: key.into() })
            }
            Err(error) => Err(self.failed("read", &error)),
        }
    }

    /// Writes an object whole or not at all. It is durable when this returns.
    pub(crate) async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.counters.requests.fetch_add(1, Relaxed);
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

    /// The keys under a folder, in no promised order.
    pub(crate) fn list(&self, folder: &str) -> impl Stream<Item = Result<String>> + Unpin + use<> {
        self.counters.requests.fetch_add(1, Relaxed);
        let store = self.clone();
        self.objects.list(Some(&Path::from(folder))).map(move |object| {
            object.map(|object| object.location.into()).map_err(|error| store.failed("list", &error))
        })
    }

    fn failed(&self, action: &'static str, error: &object_store::Error) -> Error {
        Error::Unavailable { store: self.url.to_string(), action, cause: describe(error) }
    }

    fn timed_out(&self, limit: Duration) -> Error {
        let cause = format!("no answer in {} seconds", limit.as_secs());
        Error::Unavailable { store: self.url.to_string(), action: "read", cause }
    }
}

fn open_folder(path: &std::path::Path) -> io::Result<Arc<dyn ObjectStore>> {
    if !path.is_dir() {
        fs::create_dir_all(path)?;
        // It holds guests' memory, so it is closed to others. All that is made in it keeps its group.
        fs::set_permissions(path, Permissions::from_mode(0o2770))?;
    }
    Ok(Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true)))
}
