//! Making a layer of a blob in a registry, from a few ranges of it.

use std::ops::Range;
use std::sync::Arc;

use aenv_oci::{Digest, Hasher};
use aenv_overlaybd::{LayerError, SealedLayer};
use bytes::Bytes;

use super::{Origin, record};
use crate::gc::Object;
use crate::store::keys;
use crate::{Error, Layer, Registry, Result};

/// An open layer takes memory for each window, whatever its blob really holds: 32 MiB at this size.
const MAX_EXPANDED_SIZE: u64 = 256 << 30;

/// An overlaybd blob as its origin describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteBlob {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) salt: u32,
    pub(crate) layer: SealedLayer,
}

/// The two ways in which reading a description fails.
enum Failure {
    Fetch(Error),
    Layer(LayerError),
}

impl From<LayerError> for Failure {
    fn from(error: LayerError) -> Self {
        Self::Layer(error)
    }
}

impl RemoteBlob {
    pub fn digest(&self) -> &Digest {
        &self.digest
    }

    pub fn layer(&self) -> &SealedLayer {
        &self.layer
    }

    pub(super) fn new(digest: Digest, size: u64, layer: SealedLayer) -> Result<Self, LayerError> {
        match layer.packing.size() {
            found if found > MAX_EXPANDED_SIZE => {
                Err(LayerError::TooLarge { what: "bytes when expanded", found, limit: MAX_EXPANDED_SIZE })
            }
            _ => Ok(Self { digest, size, salt: 0, layer }),
        }
    }

    pub(super) async fn read<F: Future<Output = Result<Bytes>>>(
        digest: &Digest,
        size: u64,
        fetch: impl Fn(Range<u64>) -> F,
    ) -> Result<Self> {
        let unusable = |source| Error::Blob { digest: digest.to_string(), source };
        let fetch = |range| futures::TryFutureExt::map_err(fetch(range), Failure::Fetch);
        match SealedLayer::read(size, fetch).await {
            Ok(layer) => Self::new(digest.clone(), size, layer).map_err(unusable),
            Err(Failure::Layer(error)) => Err(unusable(error)),
            Err(Failure::Fetch(error)) => Err(error),
        }
    }
}

impl Registry {
    /// Reads a blob's headers, block table and index from its origin. Nothing is stored.
    pub async fn describe_blob(&self, origin: &Origin, digest: &Digest, size: u64) -> Result<RemoteBlob> {
        let failed = |error| origin.failed(digest, &error);
        // A blob whose digest cannot be computed could never be verified.
        Hasher::like(digest).map_err(failed)?;
        let repository = &self.shared.fetcher.origins.connect(origin.clone()).repository;
        RemoteBlob::read(digest, size, |range| async move {
            repository.blob_range(digest, range).await.map_err(failed)
        })
        .await
    }

    /// Stores a layer that reads the blob in place. Returns it with the number of bytes that were stored.
    pub async fn register_blob(&self, origin: &Origin, mut blob: RemoteBlob) -> Result<(Arc<Layer>, u64)> {
        let (id, record, _hold) = loop {
            let (id, record) = record::encode(&blob);
            match self.admit(Object::Layer(id)).await? {
                Some(hold) => break (id, record, hold),
                None => blob.salt += 1,
            }
        };
        let (store, mut stored) = (self.store(), 0);
        let known = Origin::load(store, id).await?;
        let contested =
            known.as_ref().is_some_and(|it| it.reference.registry() != origin.reference.registry());
        // The origin goes first, so that a layer that exists can always be read.
        if !contested && known.as_ref() != Some(origin) {
            let bytes = origin.encode(id);
            stored += bytes.len() as u64;
            store.put(&keys::origin(id), bytes).await?;
        }
        if !store.has(&keys::layer(id)).await? {
            stored += record.len() as u64;
            store.put(&keys::layer(id), record).await?;
        }
        let layer = self.open_layer(id).await?;
        // Two registries claim this blob, and the images of one must not come to depend on the other's word.
        if contested && let Some(stock) = layer.stock() {
            stored += stock.verify(&self.shared.fetcher, Some(origin)).await?;
        }
        Ok((layer, stored))
    }
}
