//! Verifying a layer: its blob is streamed into the store, and becomes an object only if its digest is right.

use std::pin::pin;
use std::time::Duration;

use aenv_oci::Hasher;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;
use xxhash_rust::xxh3::Xxh3Default;

use super::origin::Connection;
use super::{Origin, RemoteBlob, Stock, record};
use crate::fetch::Fetcher;
use crate::store::{Upload, keys};
use crate::{Error, Registry, Result, Stack};

const CONCURRENT_COPIES: usize = 4;
const CONCURRENT_LOOKUPS: usize = 32;
/// Uploads are retried for as long as their snapshot lives, which must not mean a download each time.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(600);

/// An origin's copy was found to be false.
#[derive(Debug)]
pub(super) struct Refusal {
    origin: Origin,
    error: Error,
    at: Instant,
}

impl Registry {
    /// Makes a stack independent of any origin: when this succeeds, all that it reads is in the store and has
    /// been checked. It must come before anything is stored on top. Returns what the store grew by.
    pub async fn verify(&self, stack: &Stack) -> Result<u64> {
        self.confirm_locators(stack).await?;
        let copies: Vec<_> =
            stack.unverified().map(|stock| stock.verify(&self.shared.fetcher, None)).collect();
        // No copy is dropped half done when another fails, since that would leave its parts in the store.
        let outcomes: Vec<_> = stream::iter(copies).buffer_unordered(CONCURRENT_COPIES).collect().await;
        outcomes.into_iter().sum()
    }

    /// Learns which of a stack's layers have been verified, perhaps by another node, since they were opened.
    pub(crate) async fn refresh(&self, stack: &Stack) -> Result<()> {
        let lookups: Vec<_> = stack.unverified().map(|stock| stock.refresh(&self.shared.fetcher)).collect();
        let outcome = stream::iter(lookups).buffer_unordered(CONCURRENT_LOOKUPS).try_collect::<()>().await;
        // An image may be served unverified, but whatever was stored on top of it was promised otherwise.
        let is_image = stack.layers().iter().all(|layer| layer.stock().is_some());
        match stack.unverified().next() {
            Some(stock) if !is_image => outcome.and(Err(Error::Missing { key: keys::locator(stock.id) })),
            _ => Ok(()),
        }
    }
}

impl Stock {
    /// Looks for the layer's locator, unless it has been seen.
    pub(super) async fn refresh(&self, fetcher: &Fetcher) -> Result<()> {
        if self.is_verified() {
            return Ok(());
        }
        let key = keys::locator(self.id);
        let decode = |bytes: Bytes| Ok((record::decode_locator(self.id, &bytes)?, bytes));
        if let Some((checksums, bytes)) = fetcher.store.get(&key, decode).await? {
            self.set_verified(checksums)?;
            fetcher.cache().inspect(|cache| cache.put_record(&key, &bytes));
        }
        Ok(())
    }

    /// Copies the blob from `origin`, or else from the one on record. Returns what the store grew by.
    pub(super) async fn verify(&self, fetcher: &Fetcher, origin: Option<&Origin>) -> Result<u64> {
        let mut refusal = self.refusal.lock().await;
        self.refresh(fetcher).await?;
        if self.is_verified() {
            return Ok(0);
        }
        let connection = match origin {
            Some(origin) => fetcher.origins.connect(origin.clone()),
            None => fetcher.origins.load(&fetcher.store, self.id).await?,
        };
        let stands = |it: &Refusal| it.origin == connection.origin && it.at.elapsed() < REFUSAL_LIFETIME;
        if let Some(Refusal { error, .. }) = refusal.as_ref().filter(|it| stands(it)) {
            return Err(error.clone());
        }
        let outcome = self.copy(fetcher, &connection).await;
        if let Err(error @ Error::FalseOrigin { .. }) = &outcome {
            *refusal = Some(Refusal { origin: connection.origin, error: error.clone(), at: Instant::now() });
        }
        outcome
    }

    async fn copy(&self, fetcher: &Fetcher, Connection { origin, repository }: &Connection) -> Result<u64> {
        let (store, key) = (&fetcher.store, &keys::blob(self.id));
        // A copy without a locator is left by a process that died.
        let (checksums, copied) = match self.check(origin, store.stream(key, self.blob_size), None).await {
            Ok(checksums) => (checksums, 0),
            Err(_) => {
                let blob = repository.blob(&self.digest, self.blob_size);
                let blob = blob.map_err(|error| origin.failed(&self.digest, &error));
                let mut upload = store.upload(key, self.blob_size).await?;
                match self.check(origin, blob, Some(&mut upload)).await {
                    Ok(checksums) => upload.finish().await.map(|()| (checksums, self.blob_size))?,
                    Err(error) => {
                        upload.abort().await;
                        return Err(error);
                    }
                }
            }
        };

        match RemoteBlob::read(&self.digest, self.blob_size, |range| store.get_once(key, Some(range))).await {
            Ok(blob) if record::encode(&RemoteBlob { salt: self.salt, ..blob.clone() }).0 == self.id => {}
            Ok(_) | Err(Error::Blob { .. }) => {
                return Err(self.false_origin(origin, "its index is not the one that was imported".into()));
            }
            Err(error) => return Err(error),
        }
        let (key, locator) = (keys::locator(self.id), record::encode_locator(self.id, &checksums));
        store.put(&key, locator.clone()).await?;
        fetcher.cache().inspect(|cache| cache.put_record(&key, &locator));
        self.set_verified(checksums).map(|()| copied + locator.len() as u64)
    }

    /// Passes a whole blob on to `upload`. If its digest is right, returns the checksums of its windows.
    async fn check(
        &self,
        origin: &Origin,
        blob: impl Stream<Item = Result<Bytes>>,
        mut upload: Option<&mut Upload>,
    ) -> Result<Vec<u64>> {
        let mut digest = Hasher::like(&self.digest).map_err(|error| origin.failed(&self.digest, &error))?;
        let mut windows = self.windows().map(|window| self.stored_range(window)).peekable();
        let (mut checksums, mut checksum, mut position) = (Vec::new(), Box::new(Xxh3Default::new()), 0);
        let mut blob = pin!(blob);
        while let Some(piece) = blob.try_next().await? {
            digest.update(&piece);
            let end = position + piece.len() as u64;
            while let Some(window) = windows.peek() {
                let within = |at: u64| (at.clamp(position, end) - position) as usize;
                checksum.update(&piece[within(window.start)..within(window.end)]);
                if window.end > end {
                    break;
                }
                checksums.push(checksum.digest());
                checksum.reset();
                windows.next();
            }
            position = end;
            if let Some(upload) = &mut upload {
                upload.write(piece).await?;
            }
        }
        match digest.finish() {
            actual if actual == self.digest => Ok(checksums),
            actual => {
                Err(self.false_origin(origin, format!("the bytes that it sent have the digest {actual}")))
            }
        }
    }

    fn false_origin(&self, origin: &Origin, problem: String) -> Error {
        Error::FalseOrigin { origin: origin.to_string(), digest: self.digest.to_string(), problem }
    }
}
