//! `aenv upload` and `aenv download`. A folder travels as an archive, so the sandbox needs `tar` for one.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Body, Method, StatusCode};
use serde_json::{Value, json};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::api::{Api, Sandbox, status_of};
use crate::envd::{Envd, Event, Process};

const READ_BYTES: usize = 256 << 10;
const STANDARD_STREAM: &str = "-";

/// As with `cp`, what goes to an existing folder goes inside it.
pub async fn upload(api: &Api, sandbox: &Sandbox, local: &Path, remote: &str) -> Result<()> {
    let envd = Envd { api, sandbox };
    if local == STANDARD_STREAM {
        return send(envd, tokio::io::stdin(), None, remote).await.map(drop);
    }
    let unreadable = || format!("cannot read {}", local.display());
    let found = local.metadata().with_context(unreadable)?;
    let mut target = remote.to_owned();
    let goes_inside =
        remote.ends_with('/') || stat(envd, remote).await?.is_some_and(|entry| is_folder(&entry));
    if goes_inside && !means_contents(local) {
        let whole = std::path::absolute(local)?;
        let name = whole.file_name().and_then(|name| name.to_str());
        target =
            format!("{}/{}", remote.trim_end_matches('/'), name.context("give it a name in the sandbox")?);
    }
    if !found.is_dir() {
        let file = File::open(local).await.with_context(unreadable)?;
        let path = send(envd, file, found.is_file().then_some(found.len()), &target).await?;
        let mode = format!("{:o}", found.permissions().mode() & 0o755);
        let is_unusual = found.is_file() && mode != "644";
        return if is_unusual { script(envd, r#"chmod "$2" "$1""#, &[&path, &mode]).await } else { Ok(()) };
    }
    let mut archive = tar::Builder::new(tempfile::NamedTempFile::new()?);
    archive.follow_symlinks(false);
    // With no entry for the folder itself, so that one which exists keeps its mode.
    archive.append_dir_all("", local).with_context(unreadable)?;
    let archive = archive.into_inner()?;
    let length = archive.as_file().metadata()?.len();
    let staged = send(envd, File::open(archive.path()).await?, Some(length), &stage(archive.path())).await?;
    let unpack = r#"trap 'rm -f "$1"' EXIT; cd && mkdir -p -- "$2" && cd -- "$2" && tar -xof "$1""#;
    script(envd, unpack, &[&staged, from_home(&target)]).await
}

/// A file appears only once it is whole.
pub async fn download(api: &Api, sandbox: &Sandbox, remote: &str, local: &Path) -> Result<()> {
    let envd = Envd { api, sandbox };
    let entry = stat(envd, remote).await?.with_context(|| format!("the sandbox has no {remote}"))?;
    if local == STANDARD_STREAM {
        return receive(envd, remote, tokio::io::stdout()).await;
    }
    // The name is the one that was typed, never one that the guest chose.
    let target: PathBuf = match Path::new(remote).file_name().filter(|_| !means_contents(remote.as_ref())) {
        Some(name) if local.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            local.join(name)
        }
        _ => local.into(),
    };
    let unwritable = || format!("cannot write {}", target.display());
    if target.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return receive(envd, remote, File::create(&target).await.with_context(unwritable)?).await;
    }
    let mode = entry["mode"].as_u64().unwrap_or(0o644) as u32 & 0o777 | 0o600;
    let beside =
        if target.is_dir() { target.clone() } else { std::path::absolute(&target)?.with_file_name("") };
    let partial = tempfile::Builder::new().permissions(PermissionsExt::from_mode(mode)).tempfile_in(beside);
    let partial = partial.with_context(unwritable)?;
    let output = File::from_std(partial.as_file().try_clone()?);
    if !is_folder(&entry) {
        receive(envd, remote, output).await?;
        return partial.persist(&target).map(drop).with_context(unwritable);
    }
    let (staged, pack) =
        (stage(partial.path()), r#"cd && cd -- "$2" && tar -cf "$1" --exclude "${1##*/}" ."#);
    let received = async {
        script(envd, pack, &[&staged, from_home(remote)]).await?;
        receive(envd, &staged, output).await
    };
    received.await.and(script(envd, r#"rm -f "$1""#, &[&staged]).await)?;
    // This keeps every entry inside the target, whatever the guest has put in the archive.
    tar::Archive::new(partial.reopen()?).unpack(&target).with_context(unwritable)
}

/// Returns the absolute path that was written.
async fn send(
    envd: Envd<'_>,
    input: impl AsyncRead + Send + 'static,
    length: Option<u64>,
    path: &str,
) -> Result<String> {
    let bar = progress(length)?;
    let chunks =
        ReaderStream::with_capacity(input, READ_BYTES).inspect_ok(move |chunk| bar.inc(chunk.len() as u64));
    let request = envd.request(Method::POST, "/files").query(&[("path", path)]);
    let request = request.header("Content-Type", "application/octet-stream").body(Body::wrap_stream(chunks));
    let written: Value = envd.api.send(request).await?.json().await?;
    Ok(written[0]["path"].as_str().unwrap_or(path).into())
}

async fn receive(envd: Envd<'_>, path: &str, mut output: impl AsyncWrite + Unpin) -> Result<()> {
    let mut response = envd.api.send(envd.request(Method::GET, "/files").query(&[("path", path)])).await?;
    let bar = progress(response.content_length())?;
    while let Some(chunk) = response.chunk().await.context("the download was cut off")? {
        output.write_all(&chunk).await?;
        bar.inc(chunk.len() as u64);
    }
    Ok(output.flush().await?)
}

async fn stat(envd: Envd<'_>, path: &str) -> Result<Option<Value>> {
    let request = envd.request(Method::POST, "/filesystem.Filesystem/Stat").json(&json!({ "path": path }));
    match envd.api.send(request).await {
        Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
        response => Ok(Some(response?.json::<Value>().await?["entry"].clone())),
    }
}

async fn script(envd: Envd<'_>, code: &str, arguments: &[&str]) -> Result<()> {
    let arguments = [&["-c", code, "aenv"], arguments].concat();
    let (_, mut events) = Process::start_bash(envd.api, envd.sandbox, &arguments, json!({}), None).await?;
    let mut complaint = Vec::new();
    loop {
        match events.next().await? {
            Event::Stdout(_) => {}
            Event::Stderr(bytes) => {
                ensure!(complaint.len() < READ_BYTES, io::Error::other("too many errors in the sandbox"));
                complaint.extend(bytes);
            }
            Event::End(end) if end.exit_code == 0 => return Ok(()),
            Event::End(_) => {
                bail!("in the sandbox: {}", String::from_utf8_lossy(&complaint).trim().escape_debug())
            }
        }
    }
}

/// `Path` itself drops a last `.`.
fn means_contents(path: &Path) -> bool {
    path == Path::new(".") || path.as_os_str().as_encoded_bytes().ends_with(b"/.")
}

fn is_folder(entry: &Value) -> bool {
    entry["type"] == "FILE_TYPE_DIRECTORY"
}

/// A place in the sandbox, with as random a name as this temporary file's.
fn stage(temporary: &Path) -> String {
    format!("/tmp/.aenv{}", temporary.file_name().unwrap_or_default().display())
}

fn from_home(path: &str) -> &str {
    if path == "~" { "." } else { path.strip_prefix("~/").unwrap_or(path) }
}

fn progress(length: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{bytes}, {bytes_per_sec}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
}
