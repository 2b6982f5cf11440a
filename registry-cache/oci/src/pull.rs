//! Reads manifests and blobs. A blob whose connection breaks goes on from the byte that it had reached.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use reqwest::header::{ACCEPT, CONTENT_RANGE, RANGE};
use reqwest::{Method, Response, StatusCode};

use crate::endpoint::Endpoint;
use crate::retry::Backoff;
use crate::{Digest, Error, Hasher, Repository, Result, Version, transport};

/// Four times what the distribution specification asks registries to take.
pub const MAX_MANIFEST_SIZE: usize = 16 << 20;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// A manifest or an index.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub bytes: Bytes,
    pub digest: Digest,
}

pub type BlobStream = BoxStream<'static, Result<Bytes>>;

impl Repository {
    /// Checked against the digest that was asked for, or else against the one that the registry states.
    pub async fn manifest(&self, version: &Version) -> Result<Manifest> {
        self.pull(|endpoint| fetch_manifest(endpoint, version)).await
    }

    /// A whole blob, of the size that its descriptor gives. The caller checks the digest.
    pub fn blob(&self, digest: &Digest, size: u64) -> BlobStream {
        self.download(digest, 0..size, Extent::Whole)
    }

    /// Exactly these bytes of a blob, or an error. Nothing can check them against the digest.
    pub async fn blob_range(&self, digest: &Digest, range: Range<u64>) -> Result<Bytes> {
        let bytes: BytesMut = self.download(digest, range, Extent::Part).try_collect().await?;
        Ok(bytes.freeze())
    }

    fn download(&self, digest: &Digest, wanted: Range<u64>, extent: Extent) -> BlobStream {
        let (repository, digest, backoff) = (self.clone(), digest.clone(), Backoff::default());
        let download = Download { repository, digest, wanted, extent, answer: None, backoff };
        stream::try_unfold(download, |mut download| async move {
            Ok(download.next().await?.map(|piece| (piece, download)))
        })
        .fuse()
        .boxed()
    }
}

async fn fetch_manifest(endpoint: Arc<Endpoint>, version: &Version) -> Result<Manifest> {
    let what = match version {
        Version::Tag(tag) => format!("image {}:{tag}", endpoint.repository),
        Version::Digest(digest) => format!("image {}@{digest}", endpoint.repository),
    };
    let url = endpoint.url(&format!("manifests/{version}")).await?;
    let response =
        endpoint.send(Method::GET, url, &what, |request| Ok(request.header(ACCEPT, MANIFEST_TYPES))).await?;
    let header = |name| response.headers().get(name)?.to_str().ok();
    if header("content-type").is_some_and(|kind| kind.contains("docker.distribution.manifest.v1")) {
        let problem = format!("has {what} in Docker's retired schema 1; push it again with a current tool");
        return Err(Error::protocol(endpoint.host(), problem));
    }
    let expected = match version {
        Version::Digest(digest) => Some(digest.clone()),
        Version::Tag(_) => header("docker-content-digest").and_then(|text| text.parse().ok()),
    };
    let bytes = (transport::body(response, MAX_MANIFEST_SIZE).await?)
        .ok_or_else(|| Error::protocol(endpoint.host(), "sent a manifest that is over 16 MiB"))?;
    let Some(digest) = expected else { return Ok(Manifest { digest: Hasher::digest(&bytes), bytes }) };
    let mut hasher = Hasher::like(&digest)?;
    hasher.update(&bytes);
    hasher.verify("the manifest", &digest)?;
    Ok(Manifest { bytes, digest })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    Whole,
    Part,
}

struct Download {
    repository: Repository,
    digest: Digest,
    /// What is still to be handed out.
    wanted: Range<u64>,
    extent: Extent,
    answer: Option<Answer>,
    backoff: Backoff,
}

struct Answer {
    response: Response,
    /// Where in the blob its next byte belongs. Before `wanted` if the host ignored the range.
    offset: u64,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.wanted.is_empty() {
            let mut answer = match self.answer.take() {
                Some(answer) => answer,
                None => {
                    let (digest, wanted, extent) = (&self.digest, &self.wanted, self.extent);
                    self.repository.pull(|endpoint| open(endpoint, digest, wanted.clone(), extent)).await?
                }
            };
            let piece = match answer.response.chunk().await {
                Ok(Some(piece)) => piece,
                ended => {
                    let host = answer.response.url().authority();
                    let cut = || Error::Cut { host: host.into(), what: format!("blob {}", self.digest) };
                    self.backoff
                        .wait(ended.err().map_or_else(cut, |error| Error::connection(host, error)))
                        .await?;
                    continue;
                }
            };
            let within = |position: u64| (position - answer.offset).min(piece.len() as u64) as usize;
            let useful = piece.slice(within(self.wanted.start)..within(self.wanted.end));
            answer.offset += piece.len() as u64;
            self.answer = Some(answer);
            if !useful.is_empty() {
                self.wanted.start += useful.len() as u64;
                // Only failures with no progress between them count against the limit.
                self.backoff = Backoff::default();
                return Ok(Some(useful));
            }
        }
        Ok(None)
    }
}

async fn open(
    endpoint: Arc<Endpoint>,
    digest: &Digest,
    wanted: Range<u64>,
    extent: Extent,
) -> Result<Answer> {
    let what = format!("blob {digest} in {}", endpoint.repository);
    let url = endpoint.url(&format!("blobs/{digest}")).await?;
    // Caches in front of a registry are more willing to keep an answer that is not a range.
    let ranged = extent == Extent::Part || wanted.start > 0;
    let range = format!("bytes={}-{}", wanted.start, wanted.end - 1);
    let response = endpoint
        .send(Method::GET, url, &what, |request| {
            Ok(if ranged { request.header(RANGE, &range) } else { request })
        })
        .await?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        let fits = |length| if extent == Extent::Whole { length == wanted.end } else { length >= wanted.end };
        if let Some(length) = response.content_length().filter(|&length| !fits(length)) {
            let problem = format!("has {length} bytes of {what}, where {} were expected", wanted.end);
            return Err(Error::protocol(endpoint.host(), problem));
        }
        return Ok(Answer { response, offset: 0 });
    }
    let start = response.headers().get(CONTENT_RANGE).and_then(|value| {
        value.to_str().ok()?.strip_prefix("bytes ")?.split_once('-')?.0.parse::<u64>().ok()
    });
    match start {
        Some(offset) if offset <= wanted.start => Ok(Answer { response, offset }),
        _ => Err(Error::protocol(endpoint.host(), format!("sent the wrong range of {what}"))),
    }
}
