//! An image in a registry, read through blocking calls like any other source.

use std::io::{self, Read};
use std::sync::Arc;

use aenv_oci::{BlobStream, Client, Reference, Repository, Version};
use aenv_registry_cache::Origin;
use bytes::{Buf, Bytes};
use futures::StreamExt;
use oci_spec::image::Descriptor;
use tokio::runtime::Handle;

use super::manifest::{self, Blobs};
use super::{Blob, Image};
use crate::Result;

struct Remote {
    repository: Repository,
    origin: Origin,
    runtime: Handle,
}

impl Blobs for Remote {
    fn open(&self, descriptor: &Descriptor) -> Result<Blob> {
        let pieces = self.repository.blob(descriptor.digest(), descriptor.size());
        Ok(Box::new(Download { pieces, runtime: self.runtime.clone(), current: Ok(Bytes::new()) }))
    }

    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        let version = Version::Digest(descriptor.digest().clone());
        Ok(self.runtime.block_on(self.repository.manifest(&version))?.bytes.into())
    }

    fn origin(&self) -> Option<Origin> {
        Some(self.origin.clone())
    }
}

pub(super) fn load(client: &Client, reference: &Reference) -> Result<Image> {
    let origin = Origin { reference: reference.clone(), settings: client.settings().clone() };
    let remote = Remote { repository: client.repository(reference), origin, runtime: Handle::current() };
    let top = remote.runtime.block_on(remote.repository.manifest(reference.version()))?;
    manifest::load(Arc::new(remote), top.bytes.into())
}

struct Download {
    pieces: BlobStream,
    runtime: Handle,
    /// An error stays, so that a later read reports it too and not a blob that ended early.
    current: std::result::Result<Bytes, Arc<aenv_oci::Error>>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.as_ref().is_ok_and(Bytes::is_empty)
            && let Some(piece) = self.runtime.block_on(self.pieces.next())
        {
            self.current = piece.map_err(Arc::new);
        }
        match &mut self.current {
            Ok(piece) => piece.reader().read(buffer),
            Err(error) => Err(io::Error::other(error.clone())),
        }
    }
}
