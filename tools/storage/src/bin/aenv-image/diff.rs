//! `aenv-image diff`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use aenv_importer::{Change, ChangeKind, Diff, DiffOptions, diff};
use aenv_registry_cache::{Disk, Registry};
use aenv_storage_tools::{Report, Text};
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Arguments {
    old: String,
    new: String,
    /// Only this file, or this directory and what is in it
    #[arg(long, value_name = "PREFIX", default_value = "/")]
    path: OsString,
    /// The most changes to list
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    limit: usize,
}

pub async fn run(registry: &Registry, Arguments { old, new, path, limit }: Arguments) -> Result<Report> {
    let (old, new) = futures::try_join!(root_disk(registry, &old), root_disk(registry, &new))?;
    let Diff { changes, truncated } =
        diff(registry, &old, &new, DiffOptions { path: path.into_vec(), limit }).await?;
    if truncated {
        eprintln!("aenv-image: only the first {} changes are listed; see --limit and --path", changes.len());
    }
    let described: Vec<_> = changes.iter().map(describe).collect();
    let rows = changes.iter().zip(&described).map(|(change, described)| row(change, described)).collect();
    let mut json = json!({ "changes": [], "truncated": truncated });
    json["changes"] = described.into();
    Ok(Report { json, text: Text::Table { heading: &["CHANGE", "TYPE", "SIZE", "WHAT", "PATH"], rows } })
}

async fn root_disk(registry: &Registry, name: &str) -> Result<Disk> {
    let snapshot = registry.catalogue().resolve(name).await?;
    snapshot.disks.into_iter().next().with_context(|| format!("{name} has no disk"))
}

fn describe(Change { path, kind, file_type, size }: &Change) -> Value {
    let change = match kind {
        ChangeKind::Added => "added",
        ChangeKind::Removed => "removed",
        ChangeKind::Modified(_) => "modified",
    };
    let mut json =
        json!({ "path": String::from_utf8_lossy(path), "change": change, "type": file_type, "size": size });
    if let ChangeKind::Modified(aspects) = kind {
        json["what"] = json!(aspects);
    }
    if str::from_utf8(path).is_err() {
        json["pathBase64"] = BASE64_STANDARD.encode(path).into();
    }
    json
}

fn row(change: &Change, described: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let what = described["what"].as_array().map(|it| it.iter().map(word).collect::<Vec<_>>().join(","));
    let (kind, file_type) = (word(&described["change"]), word(&described["type"]));
    vec![kind, file_type, change.size.to_string(), what.unwrap_or_else(|| "-".into()), escaped(&change.path)]
}

/// One line that no terminal acts on, and that no other path gives.
fn escaped(path: &[u8]) -> String {
    let mut text = String::new();
    for chunk in path.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' | '"' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}
