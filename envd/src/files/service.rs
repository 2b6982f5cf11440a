//! The routes of `filesystem.Filesystem`, and its calls that act on one path.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::{failed, make_folders, make_parents, watchers};
use crate::agent::{Agent, Caller, Context};
use crate::error::{Code, Error, Result};
use crate::rpc::{Empty, Unary};

pub fn rpc_routes() -> Router<Agent> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", unary(stat))
        .route("/filesystem.Filesystem/MakeDir", unary(make_dir))
        .route("/filesystem.Filesystem/Move", unary(rename))
        .route("/filesystem.Filesystem/Remove", unary(remove))
        .route("/filesystem.Filesystem/ListDir", unary(list_dir))
        .route("/filesystem.Filesystem/WatchDir", post(watchers::watch_dir))
        .route("/filesystem.Filesystem/CreateWatcher", post(watchers::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watchers::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watchers::remove))
}

fn unary<Q, A>(call: fn(&Context, Q) -> Result<A>) -> MethodRouter<Agent>
where
    Q: DeserializeOwned + Send + 'static,
    A: Serialize + Send + 'static,
{
    post(move |caller: Caller, Unary(request): Unary<Q>| {
        caller.run(move |context| call(&context, request).map(Json))
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PathRequest {
    path: String,
}

#[derive(Deserialize)]
struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListRequest {
    path: String,
    depth: u32,
}

#[derive(Serialize)]
struct OneEntry {
    entry: Entry,
}

#[derive(Serialize)]
struct Entries {
    entries: Vec<Entry>,
}

fn describe(context: &Context, path: &Path) -> Result<OneEntry> {
    match Entry::of(path, &context.accounts) {
        Ok(entry) => Ok(OneEntry { entry }),
        // Nothing exists below a file, and `exists` should say so.
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            Err(Error { code: Code::NotFound, ..failed("find", path)(error) })
        }
        Err(error) => Err(failed("find", path)(error)),
    }
}

fn stat(context: &Context, request: PathRequest) -> Result<OneEntry> {
    describe(context, &context.resolve(&request.path))
}

fn make_dir(context: &Context, request: PathRequest) -> Result<OneEntry> {
    let path = context.resolve(&request.path);
    if path.is_dir() {
        return Err(Error::new(Code::AlreadyExists, format_args!("'{}' already exists", path.display())));
    }
    make_folders(&path, &context.user).map_err(failed("make", &path))?;
    describe(context, &path)
}

fn rename(context: &Context, request: MoveRequest) -> Result<OneEntry> {
    let (source, destination) = (context.resolve(&request.source), context.resolve(&request.destination));
    fs::symlink_metadata(&source)
        .and_then(|_| make_parents(&destination, &context.user))
        .and_then(|()| fs::rename(&source, &destination))
        .map_err(failed("move", &source))?;
    describe(context, &destination)
}

fn remove(context: &Context, request: PathRequest) -> Result<Empty> {
    let path = context.resolve(&request.path);
    let removed = fs::symlink_metadata(&path)
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) });
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", &path)(error)),
        _ => Ok(Empty {}),
    }
}

/// Lists in name order, each folder before its contents. Links below the root are not followed.
fn list_dir(context: &Context, request: ListRequest) -> Result<Entries> {
    let root = context.resolve(&request.path);
    let mut pending = children(&root, 1).map_err(failed("list", &root))?;
    let mut entries = Vec::new();
    while let Some(Child { path, is_folder, depth }) = pending.pop() {
        // What vanishes during the walk is left out.
        entries.extend(Entry::of(&path, &context.accounts));
        if is_folder && depth < request.depth {
            pending.extend(children(&path, depth + 1).unwrap_or_default());
        }
    }
    Ok(Entries { entries })
}

struct Child {
    path: PathBuf,
    is_folder: bool,
    depth: u32,
}

/// In reverse name order, to be popped.
fn children(folder: &Path, depth: u32) -> io::Result<Vec<Child>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        children.push(Child { path: entry.path(), is_folder, depth });
    }
    children.sort_unstable_by(|a, b| b.path.cmp(&a.path));
    Ok(children)
}
