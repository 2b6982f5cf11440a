//! Walking a folder store: its objects in the order of their keys, and what killed writers left in it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::ObjectMeta;
use object_store::path::Path;

use super::folder::failed;

const PAGE: usize = 1000;

/// The objects under `folder` whose keys come after `after`. Memory is that of one directory's names.
pub fn in_order(
    root: Arc<PathBuf>,
    folder: &str,
    after: String,
) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
    let start = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    let pages = stream::try_unfold(Walk { root, after, ahead: vec![start] }, async |mut walk| {
        if walk.ahead.is_empty() {
            return object_store::Result::Ok(None);
        }
        tokio::task::spawn_blocking(move || walk.next_page().map(|page| Some((page, walk)))).await?
    });
    pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().boxed()
}

struct Walk {
    root: Arc<PathBuf>,
    after: String,
    /// Keys still to visit, the next one last. A directory's ends in `/`, which is how S3 would sort it.
    ahead: Vec<String>,
}

impl Walk {
    fn next_page(&mut self) -> object_store::Result<Vec<ObjectMeta>> {
        let mut page = Vec::new();
        while page.len() < PAGE
            && let Some(key) = self.ahead.pop()
        {
            let visited = match key.is_empty() || key.ends_with('/') {
                true => self.enter(&key),
                false => self.describe(&key).map(|object| page.extend(object)),
            };
            // A store that is away must not look empty, since what no listing shows is garbage.
            let visited = visited.or_else(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => fs::read_dir(&*self.root).map(drop),
                _ => Err(error),
            });
            visited.map_err(|error| failed(format!("{}: {error}", self.root.join(key).display())))?;
        }
        Ok(page)
    }

    fn enter(&mut self, folder: &str) -> io::Result<()> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(self.root.join(folder))? {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let kind = entry.file_type()?;
            let is_folder = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
            let key = format!("{folder}{name}{}", if is_folder { "/" } else { "" });
            if !is_staged(&name) && (key > self.after || (is_folder && self.after.starts_with(&key))) {
                keys.push(key);
            }
        }
        keys.sort_unstable();
        self.ahead.extend(keys.into_iter().rev());
        Ok(())
    }

    fn describe(&self, key: &str) -> io::Result<Option<ObjectMeta>> {
        let file = fs::metadata(self.root.join(key))?;
        let last_modified = file.modified()?.into();
        Ok(Path::parse(key).ok().map(|location| ObjectMeta {
            location,
            last_modified,
            size: file.len(),
            e_tag: Some(format!("{:x}-{:x}-{:x}", file.ino(), file.ctime(), file.ctime_nsec())),
            version: None,
        }))
    }
}

/// An object is written as `KEY#N`, and then renamed.
fn is_staged(name: &str) -> bool {
    name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u64>().is_ok())
}

/// Gives `found` each half-written file and empty directory below `folder` that has not changed since `before`.
pub fn leftovers(
    folder: &std::path::Path,
    before: SystemTime,
    found: &mut impl FnMut(PathBuf, fs::Metadata),
) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let mut visit = || {
            let is_folder = entry.file_type()?.is_dir();
            if !is_folder && !entry.file_name().to_str().is_some_and(is_staged) {
                return Ok(());
            }
            // Taken first, since removing what is inside makes a directory look new.
            let metadata = entry.metadata()?;
            if is_folder {
                leftovers(&entry.path(), before, found)?;
            }
            if metadata.modified()? < before && (!is_folder || fs::read_dir(entry.path())?.next().is_none()) {
                found(entry.path(), metadata);
            }
            io::Result::Ok(())
        };
        visit().or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}
