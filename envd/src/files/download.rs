//! `GET /files`.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, Uri, header};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::{admit, failed};
use crate::agent::Agent;
use crate::error::{Error, HttpError, Result};

/// Each read is a trip to another thread, so they are large.
const READ_BYTES: u64 = 256 << 10;

pub async fn download(
    State(agent): State<Agent>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let (caller, path) = admit(&agent, &uri, &headers, "read")?;
    let range = headers.get(header::RANGE).and_then(|value| value.to_str().ok()).map(str::to_owned);
    Ok(caller.run(move |context| respond(&context.resolve(path.as_deref().unwrap_or("")), range)).await?)
}

fn respond(path: &Path, range: Option<String>) -> Result<Response> {
    let failed = failed("read", path);
    // Opening a named pipe would otherwise wait for a writer.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)?;
    let found = file.metadata().map_err(failed)?;
    if !found.is_file() {
        let kind = if found.is_dir() { "a directory" } else { "not a regular file" };
        return Err(Error::invalid(format_args!("'{}' is {kind}", path.display())));
    }
    let size = found.len();
    let common = [(header::CONTENT_TYPE, "application/octet-stream"), (header::ACCEPT_RANGES, "bytes")];
    Ok(match range.and_then(|range| parse_range(&range, size)) {
        // The kernel's own files claim to be empty or one page long, whatever they hold.
        None if size == 0 || path.starts_with("/sys") => (common, body(file, u64::MAX)).into_response(),
        None => (common, [(header::CONTENT_LENGTH, size)], body(file, size)).into_response(),
        Some(range) if range.is_empty() => {
            (StatusCode::RANGE_NOT_SATISFIABLE, [(header::CONTENT_RANGE, format!("bytes */{size}"))])
                .into_response()
        }
        Some(Range { start, end }) => {
            file.seek(SeekFrom::Start(start)).map_err(failed)?;
            let extent = [
                (header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1)),
                (header::CONTENT_LENGTH, (end - start).to_string()),
            ];
            (StatusCode::PARTIAL_CONTENT, common, extent, body(file, end - start)).into_response()
        }
    })
}

fn body(file: File, length: u64) -> Body {
    let reader = tokio::fs::File::from_std(file).take(length);
    Body::from_stream(ReaderStream::with_capacity(reader, length.min(READ_BYTES) as usize))
}

/// The bytes that a `Range` header asks for. Several ranges or a malformed one are ignored, as HTTP allows.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    Some(match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => size.saturating_sub(suffix.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_clipped_to_the_file() {
        assert_eq!(parse_range("bytes=2-4", 10), Some(2..5));
        assert_eq!(parse_range("bytes=2-99", 10), Some(2..10));
        assert_eq!(parse_range("bytes=7-", 10), Some(7..10));
        assert_eq!(parse_range("bytes=-30", 10), Some(0..10));
        assert!(parse_range("bytes=10-", 10).unwrap().is_empty());
        assert_eq!(parse_range("bytes=0-1,4-5", 10), None);
    }
}
