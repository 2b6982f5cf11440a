//! `POST /files`. Bodies go to the disk as they arrive, so their size costs no memory.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::task::Poll;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use http::{HeaderMap, Uri, header};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::metadata::{self, Metadata};
use super::{admit, base_name, failed, make_parents};
use crate::agent::{Agent, Caller};
use crate::error::{Error, HttpError, Result};
use crate::users::User;

const INFLATE_BYTES: u64 = 128 << 10;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

#[derive(Serialize)]
pub struct Written {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

pub async fn upload(
    State(agent): State<Agent>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Written>>, HttpError> {
    let (caller, path) = admit(&agent, &uri, &headers, "write")?;
    let metadata = metadata::from_headers(&headers)?;
    let chunks = decode(&headers, body)?;
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or("");
    let written = if content_type.starts_with("multipart/") {
        let boundary = multer::parse_boundary(content_type).map_err(Error::invalid)?;
        store_parts(caller, path, metadata, multer::Multipart::new(paced(chunks), boundary)).await?
    } else {
        let path = path.ok_or_else(|| Error::invalid("the query has no path"))?;
        vec![store(caller, path, metadata, chunks).await?]
    };
    Ok(Json(written))
}

async fn store_parts(
    caller: Caller,
    path: Option<String>,
    metadata: Metadata,
    mut parts: multer::Multipart<'static>,
) -> Result<Vec<Written>> {
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(Error::invalid)? {
        if part.name() != Some("file") {
            continue;
        }
        if path.is_some() && !written.is_empty() {
            return Err(Error::invalid("several files cannot share the path in the query"));
        }
        // The file name is the whole destination, not only its last component.
        let path = path.clone().or_else(|| part.file_name().map(|name| name.replace("%22", "\"")));
        let path = path.ok_or_else(|| Error::invalid("a file has no name, and the query has no path"))?;
        written.push(store(caller.clone(), path, metadata.clone(), part.map_err(malformed).boxed()).await?);
    }
    if written.is_empty() {
        return Err(Error::invalid("the request has no part named 'file'"));
    }
    Ok(written)
}

async fn store(caller: Caller, path: String, metadata: Metadata, chunks: Chunks) -> Result<Written> {
    let source = SyncIoBridge::new(StreamReader::new(chunks));
    caller
        .run(move |context| {
            let path = context.resolve(&path);
            write_file(&path, &context.user, &metadata, source).map_err(failed("write", &path))?;
            Ok(Written {
                name: base_name(&path),
                path: path.to_string_lossy().into(),
                r#type: "file",
                metadata,
            })
        })
        .await
}

/// Writes in place, so that links, modes and bind mounts such as `/etc/hosts` stay as they are.
fn write_file(path: &Path, user: &User, metadata: &Metadata, mut source: impl BufRead) -> io::Result<()> {
    make_parents(path, user)?;
    let is_new = !path.exists();
    // Opening a named pipe would otherwise wait for a reader.
    let mut file =
        File::options().write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if is_new {
        fchown(&file, Some(user.uid), Some(user.gid))?;
    }
    loop {
        let chunk = source.fill_buf()?;
        if chunk.is_empty() {
            return metadata::replace(path, metadata);
        }
        file.write_all(chunk)?;
        let length = chunk.len();
        source.consume(length);
    }
}

fn decode(headers: &HeaderMap, body: Body) -> Result<Chunks> {
    let chunks = body.into_data_stream().map_err(malformed).boxed();
    match headers.get(header::CONTENT_ENCODING).map(|value| value.as_bytes()) {
        None | Some(b"identity") => Ok(chunks),
        Some(b"gzip") => Ok(inflate(chunks)),
        Some(_) => Err(Error::invalid("the only content encoding is gzip")),
    }
}

fn inflate(chunks: Chunks) -> Chunks {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let mut decoder = MultiGzDecoder::new(SyncIoBridge::new(StreamReader::new(chunks)));
        loop {
            let mut chunk = Vec::with_capacity(INFLATE_BYTES as usize);
            match decoder.by_ref().take(INFLATE_BYTES).read_to_end(&mut chunk) {
                Ok(0) => return Ok(()),
                Ok(_) => sender.blocking_send(Ok(chunk.into()))?,
                Err(error) => return sender.blocking_send(Err(malformed(error))),
            }
        }
    });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

/// Pauses after each chunk. multer reads for as long as its input is ready, which for a fast client and a slow
/// disk would fill the memory; and it rejects a body whose first boundary and end arrive in one late read.
fn paced(mut chunks: Chunks) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let mut is_resting = false;
    futures::stream::poll_fn(move |context| {
        if std::mem::take(&mut is_resting) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let next = chunks.poll_next_unpin(context);
        is_resting = next.is_ready();
        next
    })
}

fn malformed(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
