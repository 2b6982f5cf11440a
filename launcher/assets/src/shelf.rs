//! A folder of items that are each made once, whatever runs at the same time or is killed halfway.
//!
//! An item is built in `staging/` under a lock, synced, and renamed into place. Readers take no lock.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::{During, Error, Result};

const DIGEST_FILE: &str = "digest";

#[derive(Clone, Debug)]
pub(crate) struct Shelf {
    dir: PathBuf,
}

/// A finished item.
pub(crate) struct Item {
    pub dir: PathBuf,
    pub digest: String,
}

/// Where an item is built: what is left in `output` becomes the item, and `scratch` is thrown away.
pub(crate) struct Staging {
    pub output: PathBuf,
    pub scratch: PathBuf,
}

impl Shelf {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn find(&self, name: &str) -> Result<Option<Item>> {
        let dir = self.dir.join(name);
        let path = dir.join(DIGEST_FILE);
        match fs::read_to_string(&path) {
            Ok(digest) => Ok(Some(Item { dir, digest })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).during("read", &path),
        }
    }

    /// Like `find`, with an error that calls the missing item `what`.
    pub fn get(&self, name: &str, what: &'static str) -> Result<Item> {
        self.find(name)?.ok_or_else(|| Error::Missing { what, dir: self.dir.clone() })
    }

    /// Returns the item, calling `build` if it does not exist yet. `build` returns the item's digest.
    pub fn ensure(&self, name: &str, build: impl FnOnce(&Staging) -> Result<String>) -> Result<Item> {
        if let Some(item) = self.find(name)? {
            return Ok(item);
        }
        let _lock = self.lock()?;
        if let Some(item) = self.find(name)? {
            return Ok(item);
        }

        // The children of a killed run may still be writing here. So clearing up may fail, and each run
        // works under a name of its own.
        let parent = self.dir.join("staging");
        let _ = fs::remove_dir_all(&parent);
        fs::create_dir_all(&parent).during("create", &parent)?;
        let root = tempfile::tempdir_in(&parent).during("create a folder in", &parent)?;
        let staging = Staging { output: root.path().join("output"), scratch: root.path().join("scratch") };
        for path in [root.path(), &staging.output, &staging.scratch] {
            fs::create_dir_all(path).during("create", path)?;
            // apt downloads, and VMMs read, as other users.
            set_mode(path, 0o755)?;
        }

        let digest = build(&staging)?;
        write(&staging.output.join(DIGEST_FILE), digest.as_bytes())?;
        sync_tree(&staging.output)?;
        let dir = self.dir.join(name);
        // Only a folder that someone deleted in part can be in the way.
        let _ = fs::remove_dir_all(&dir);
        fs::rename(&staging.output, &dir).during("create", &dir)?;
        Ok(Item { dir, digest })
    }

    fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.dir).during("create", &self.dir)?;
        let path = self.dir.join("lock");
        let file = File::create(&path).during("create", &path)?;
        if file.try_lock().is_err() {
            tracing::info!("waiting for another process that is filling {}", self.dir.display());
            file.lock().during("lock", &path)?;
        }
        Ok(file)
    }
}

fn sync_tree(path: &Path) -> Result<()> {
    if path.is_symlink() {
        return Ok(());
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).during("list", path)? {
            sync_tree(&entry.during("list", path)?.path())?;
        }
    }
    File::open(path).and_then(|file| file.sync_all()).during("sync", path)
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).during("read", path)
}

/// Writes a file that everyone may read, whatever the umask.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::write(path, bytes).during("write", path)?;
    set_mode(path, 0o644)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).during("set the mode of", path)
}

/// The BLAKE3 hash of the files' contents, one after the other.
pub(crate) fn digest_of(paths: &[&Path]) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in paths {
        File::open(path).and_then(|file| hasher.update_reader(file).map(drop)).during("read", path)?;
    }
    Ok(hasher.finalize().to_hex().to_string())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn concurrent_callers_build_once() {
        let dir = tempfile::tempdir().unwrap();
        let shelf = Shelf::new(dir.path().into());
        let builds = AtomicU32::new(0);
        let build = |_: &Staging| Ok(builds.fetch_add(1, Ordering::SeqCst).to_string());
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(shelf.ensure("item", build).unwrap().digest, "0"));
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn unfinished_builds_leave_no_item() {
        let dir = tempfile::tempdir().unwrap();
        let shelf = Shelf::new(dir.path().into());
        let left_by_a_kill = dir.path().join("staging/old/output");
        fs::create_dir_all(&left_by_a_kill).unwrap();

        let failed = shelf.ensure("item", |staging| {
            write(&staging.output.join("half"), b"x")?;
            Err(Error::NoMmdebstrap)
        });
        assert!(failed.is_err());
        assert!(!left_by_a_kill.exists());
        let message = shelf.get("item", "the item").err().unwrap().to_string();
        assert!(message.contains("aenv-server setup"), "{message}");

        let item = shelf.ensure("item", |_| Ok("digest".into())).unwrap();
        assert!(!item.dir.join("half").exists());
    }
}
