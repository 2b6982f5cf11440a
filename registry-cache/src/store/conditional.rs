//! Writes that happen only if an object is as it was read.
//!
//! S3 compares ETags, which are hashes of the content. So each record that is written this way holds something
//! that no earlier version had, and bytes equal to ours can only be our own.

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use super::folder::Folder;
use super::{READ_ATTEMPTS, READ_TIMEOUT, Relaxed, Store, keys};
use crate::format::FormatError;
use crate::{Error, PackId, Result};

/// One state of an object.
#[derive(Clone, Debug)]
pub struct Version(UpdateVersion);

/// An object that exists, though it may be damaged.
pub struct Versioned<T> {
    pub value: Result<T>,
    pub version: Version,
}

impl Store {
    /// `None` if there is no such object.
    pub(crate) async fn get_versioned<T>(
        &self,
        key: &str,
        decode: impl Fn(&[u8]) -> Result<T, FormatError>,
    ) -> Result<Option<Versioned<T>>> {
        let mut attempt = 1;
        while let Some((bytes, version)) = self.get_with_version(key).await? {
            match decode(&bytes) {
                Err(FormatError::Damaged(_)) if attempt < READ_ATTEMPTS => attempt += 1,
                decoded => {
                    let value = decoded.map_err(|source| Error::Format { key: key.into(), source });
                    return Ok(Some(Versioned { value, version }));
                }
            }
        }
        Ok(None)
    }

    /// Writes an object if it is still at `expected`, or with `None` still absent. Returns whether it did.
    pub(crate) async fn swap(&self, key: &str, expected: Option<&Version>, bytes: Vec<u8>) -> Result<bool> {
        use object_store::Error::{AlreadyExists, Precondition};
        self.counters.requests.fetch_add(1, Relaxed);
        let bytes = Bytes::from(bytes);
        let mode = expected.map_or(PutMode::Create, |version| PutMode::Update(version.0.clone()));
        match self.objects.put_opts(&Path::from(key), bytes.clone().into(), mode.into()).await {
            Ok(_) => {
                self.counters.bytes_stored.fetch_add(bytes.len() as u64, Relaxed);
                Ok(true)
            }
            // A write whose answer was lost is sent again, and then conflicts with itself.
            Err(AlreadyExists { .. } | Precondition { .. }) => {
                Ok(self.get_with_version(key).await?.is_some_and(|(found, _)| found == bytes))
            }
            Err(error) => Err(self.failed("write to", &error)),
        }
    }

    /// Checks that the server honours both conditions. Some that speak S3 accept and ignore them.
    pub async fn check_conditions(&self) -> Result<()> {
        let key = &keys::probe(PackId::random());
        let probe = async {
            self.swap(key, None, b"first".into()).await?;
            let first = self.get_with_version(key).await?.map(|(_, version)| version);
            Ok::<_, Error>(
                !self.swap(key, None, b"second".into()).await?
                    && self.swap(key, first.as_ref(), b"third".into()).await?
                    && !self.swap(key, first.as_ref(), b"fourth".into()).await?,
            )
        };
        let honoured = probe.await;
        self.delete(key).await?;
        if honoured? { Ok(()) } else { Err(Error::Unconditional { store: self.url.to_string() }) }
    }

    async fn get_with_version(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        let read = async {
            let found = self.objects.get(&Path::from(key)).await?;
            let e_tag = found.meta.e_tag.clone();
            Ok((found.bytes().await?, e_tag))
        };
        let (bytes, e_tag) = match self.read(key, READ_TIMEOUT, read).await {
            Err(Error::Missing { .. }) => return Ok(None),
            found => found?,
        };
        self.counters.bytes_fetched.fetch_add(bytes.len() as u64, Relaxed);
        let version = Version(UpdateVersion { e_tag, version: Some(Folder::version_of(&bytes)) });
        Ok(Some((bytes, version)))
    }
}
