//! Listing. Pages are asked for as the stream is read, so memory does not grow with the store.

use std::io;
use std::str::FromStr;
use std::time::SystemTime;

use futures::{Stream, StreamExt, TryStreamExt, future};
use object_store::ObjectMeta;
use object_store::path::Path;
use xxhash_rust::xxh3::xxh3_64;

use super::{Relaxed, Store, StoreUrl, keys, walk};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Listed {
    pub key: String,
    pub size: u64,
    pub modified: SystemTime,
    /// Differs between keys, and changes when the object does.
    pub fingerprint: u64,
}

impl From<ObjectMeta> for Listed {
    fn from(object: ObjectMeta) -> Self {
        let ObjectMeta { location, last_modified, size, e_tag, .. } = object;
        let fingerprint = xxh3_64(format!("{location} {last_modified:?} {size} {e_tag:?}").as_bytes());
        Self { key: location.into(), size, modified: last_modified.into(), fingerprint }
    }
}

impl Store {
    /// The objects under a folder, in the order of their keys.
    pub(crate) fn list(&self, folder: &str) -> impl Stream<Item = Result<Listed>> + Unpin + use<> {
        self.list_after(folder, None)
    }

    pub(crate) fn list_after(
        &self,
        folder: &str,
        after: Option<&str>,
    ) -> impl Stream<Item = Result<Listed>> + Unpin + use<> {
        self.counters.requests.fetch_add(1, Relaxed);
        let (store, folder) = (self.clone(), Path::from(folder));
        let objects = match after {
            Some(after) => self.objects.list_with_offset(Some(&folder), &Path::from(after)),
            None => self.objects.list(Some(&folder)),
        };
        objects.map(move |object| object.map(Listed::from).map_err(|error| store.failed("list", &error)))
    }

    /// The objects of one kind, with their IDs. What aenv did not put there is left out.
    pub(crate) fn list_ids<T: FromStr>(
        &self,
        kind: &'static str,
    ) -> impl Stream<Item = Result<(T, Listed)>> + Unpin + use<T> {
        self.list(kind).try_filter_map(move |it| future::ok(keys::parse_id(kind, &it.key).map(|id| (id, it))))
    }

    /// Finds the files that killed writers left in a folder store before a time, and returns their sizes.
    /// With `remove`, they go, and so do empty directories.
    pub(crate) async fn staged_files(&self, before: SystemTime, remove: bool) -> Result<Vec<u64>> {
        let Ok(StoreUrl::Folder(root)) = self.url.parse() else { return Ok(Vec::new()) };
        let search = move || {
            let mut sizes = Vec::new();
            // Only aenv's own folders, since the store may share its root with other things.
            for folder in keys::FOLDERS.iter().map(|kind| root.join(kind)).filter(|folder| folder.is_dir()) {
                walk::leftovers(&folder, before, &mut |path, metadata| {
                    if metadata.is_dir() {
                        // This fails if a writer has come meanwhile, as it should.
                        _ = remove && std::fs::remove_dir(path).is_ok();
                    } else if !remove || std::fs::remove_file(path).is_ok() {
                        sizes.push(metadata.len());
                    }
                })?;
            }
            io::Result::Ok(sizes)
        };
        tokio::task::spawn_blocking(search).await?.map_err(|error| Error::Unavailable {
            store: self.url.to_string(),
            action: "list",
            cause: error.to_string(),
        })
    }
}
