//! Writes blobs and manifests. A blob goes up in one request, which every registry takes.

use std::fs::File;
use std::path::Path;

use bytes::Bytes;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder};
use tokio_util::io::ReaderStream;

use crate::retry::retrying;
use crate::{Digest, Error, Hasher, Repository, Result, Version, transport};

const PIECE_SIZE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Uploaded,
    AlreadyThere,
}

impl Repository {
    pub async fn push_blob(&self, digest: &Digest, bytes: Bytes) -> Result<Pushed> {
        self.push(digest, bytes.len() as u64, || Ok(bytes.clone().into())).await
    }

    /// Streams a blob from a file. The registry checks it against the digest.
    pub async fn push_file(&self, digest: &Digest, path: &Path) -> Result<Pushed> {
        let failed = |source| Error::Read { path: path.to_owned(), source };
        let size = tokio::fs::metadata(path).await.map_err(failed)?.len();
        self.push(digest, size, || {
            let file = tokio::fs::File::from_std(File::open(path).map_err(failed)?);
            Ok(Body::wrap_stream(ReaderStream::with_capacity(file, PIECE_SIZE)))
        })
        .await
    }

    /// Its blobs must be there already. Returns its digest.
    pub async fn push_manifest(&self, version: &Version, media_type: &str, bytes: Bytes) -> Result<Digest> {
        let endpoint = &self.0.push;
        let finish =
            |request: RequestBuilder| Ok(request.header(CONTENT_TYPE, media_type).body(bytes.clone()));
        retrying(|| async {
            let url = endpoint.url(&format!("manifests/{version}")).await?;
            endpoint.send(Method::PUT, url, "upload of the manifest", finish).await
        })
        .await?;
        Ok(Hasher::digest(&bytes))
    }

    async fn push(&self, digest: &Digest, size: u64, body: impl Fn() -> Result<Body>) -> Result<Pushed> {
        let endpoint = &self.0.push;
        let what = format!("upload to {}", endpoint.repository);
        retrying(|| async {
            let url = endpoint.url(&format!("blobs/{digest}")).await?;
            match endpoint.send(Method::HEAD, url, &what, Ok).await {
                Err(Error::NotFound { .. }) => {}
                found => return found.map(|_| Pushed::AlreadyThere),
            }
            let url = endpoint.url("blobs/uploads/").await?;
            let started = endpoint
                .send(Method::POST, url, &what, |request| Ok(request.header(CONTENT_LENGTH, 0)))
                .await?;
            let mut url = transport::location(&started)
                .ok_or_else(|| Error::protocol(endpoint.host(), "did not say where to upload"))?;
            url.query_pairs_mut().append_pair("digest", digest.as_ref());
            let finish = |request: RequestBuilder| {
                let request = request.header(CONTENT_TYPE, "application/octet-stream");
                Ok(request.header(CONTENT_LENGTH, size).body(body()?))
            };
            endpoint.send(Method::PUT, url, &what, finish).await.map(|_| Pushed::Uploaded)
        })
        .await
    }
}
