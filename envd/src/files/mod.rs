//! Files: their contents over plain HTTP at `/files`, and all else through `filesystem.Filesystem`.
//!
//! All of it runs as root. A request's user decides only where relative paths start and who owns what is new.

mod download;
mod entry;
mod metadata;
mod service;
mod tree_watch;
mod upload;
mod watchers;

use std::fs;
use std::io;
use std::os::unix::fs::chown;
use std::path::Path;

use axum::extract::Query;
use http::{HeaderMap, Uri};
use serde::Deserialize;

pub use self::download::download;
pub use self::service::rpc_routes;
pub use self::upload::upload;
pub use self::watchers::Watchers;
use crate::agent::{Agent, Caller};
use crate::auth::{self, Grant};
use crate::error::{Error, Result};
use crate::users::User;

#[derive(Deserialize)]
struct FileQuery {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// Admits a request to `/files` by its token or its signature. Returns the caller and the path in the query.
fn admit(agent: &Agent, uri: &Uri, headers: &HeaderMap, operation: &str) -> Result<(Caller, Option<String>)> {
    let sandbox = agent.sandbox();
    let Query(query) = Query::<FileQuery>::try_from_uri(uri).or_else(|malformed| {
        auth::check_token(sandbox.token(), headers)?;
        Err(Error::invalid(malformed))
    })?;
    match &query.signature {
        Some(signature) if !headers.contains_key(auth::TOKEN_HEADER) => Grant {
            path: query.path.as_deref().unwrap_or(""),
            operation,
            username: query.username.as_deref().unwrap_or(""),
            expiry_unix_seconds: query.signature_expiration,
        }
        .check(sandbox.token(), signature)?,
        _ => auth::check_token(sandbox.token(), headers)?,
    }
    Ok((Caller { sandbox, username: query.username }, query.path.filter(|path| !path.is_empty())))
}

/// Makes a folder and those above it, and gives the new ones to the user.
fn make_folders(path: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => chown(folder, Some(user.uid), Some(user.gid))?,
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if folder.is_dir() => {}
            Err(_) => return Err(io::ErrorKind::NotADirectory.into()),
        }
    }
    Ok(())
}

fn make_parents(path: &Path, user: &User) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_folders(parent, user))
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// Describes a failure to `verb` the file at `path`.
fn failed<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |error| Error::io(format_args!("{verb} '{}'", path.display()), error)
}
