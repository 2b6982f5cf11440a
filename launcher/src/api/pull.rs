//! `POST /images/pull`: importing an image from a registry.
//!
//! The answer is a stream of JSON lines: `progress` events, then one `done` or one `error`. The import goes
//! on if the client leaves.

use std::convert::Infallible;
use std::sync::Arc;

use aenv_registry_cache::{Name, describe};
use axum::body::Body as Stream;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::watch;

use super::Api;
use super::error::ApiError;
use super::requests::Body;
use crate::importer::{self, Source};

/// Each takes up to 300 MB and a few cores. Further pulls wait their turn.
pub const CONCURRENT_PULLS: usize = 4;
/// The importer has parsed hostile input, so what it says is bounded too.
const MAX_OUTPUT: u64 = 64 << 20;
const MAX_COMPLAINT: u64 = 16 << 10;

#[derive(Deserialize)]
pub struct Pull {
    reference: String,
    name: Option<String>,
}

pub async fn pull(
    State(api): State<Arc<Api>>,
    Body(request): Body<Pull>,
) -> Result<impl IntoResponse, ApiError> {
    let reference = request.reference.strip_prefix("docker://").unwrap_or(&request.reference);
    for name in std::iter::once(reference).chain(request.name.as_deref()) {
        name.parse::<Name>().map_err(|error| ApiError::invalid(error.to_string()))?;
    }
    // Only the latest line is kept, so a slow client skips progress and never holds the import up.
    let (latest, lines) = watch::channel(String::new());
    tokio::spawn(async move {
        if let Err(error) = run(&api, request, &latest).await {
            latest.send_replace(json!({ "event": "error", "message": describe(&*error) }).to_string());
        }
    });
    let lines = futures::stream::unfold(lines, async |mut lines| {
        lines.changed().await.ok()?;
        let line = format!("{}\n", *lines.borrow_and_update());
        Some((Ok::<_, Infallible>(line), lines))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Stream::from_stream(lines)))
}

async fn run(
    api: &Api,
    Pull { reference, name }: Pull,
    latest: &watch::Sender<String>,
) -> anyhow::Result<()> {
    let _turn = api.pulls.acquire().await?;
    let flags: Vec<_> =
        std::iter::once("--progress=json".into()).chain(name.map(|name| format!("--name={name}"))).collect();
    let mut child = importer::spawn(&api.settings, Source::Registry(reference), &flags).await?;
    let (stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    let relay = async {
        let mut lines = BufReader::new(stdout.take(MAX_OUTPUT)).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            latest.send_replace(line);
        }
    };
    let listen = async {
        let mut complaint = Vec::new();
        let _ = (&mut stderr).take(MAX_COMPLAINT).read_to_end(&mut complaint).await;
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
        complaint
    };
    let ((), complaint, status) = tokio::join!(relay, listen, child.wait());
    let (status, complaint) = (status?, String::from_utf8_lossy(&complaint));
    // Its log may come before the line that says why it gave up.
    match complaint.rsplit("aenv-image: ").next().map(str::trim) {
        _ if status.success() => Ok(()),
        Some(cause) if status.code().is_some() && !cause.is_empty() => anyhow::bail!("{cause}"),
        _ => anyhow::bail!("the importer ended ({status})"),
    }
}
