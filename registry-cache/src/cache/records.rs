//! Objects of the store other than packs: layer records, locators and startup records.
//!
//! In the cache an object is its length (8), its XXH3 (8) and its bytes, cut into entries of the largest size.
//!
//! Those of layers that are in use are also *kept*, each as a plain copy in a folder beside the cache. A daemon
//! that restarts cannot serve a device until it has them, and the store may be down just then.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{Cache, ControlError, Key};
use crate::store::keys;
use crate::{BLOCK, Error, Layer, LayerId, MAX_CHUNK_SIZE, Registry};

#[derive(Debug)]
pub struct Kept {
    folder: PathBuf,
    /// The files in the folder. Held while one is written or removed.
    files: Mutex<HashSet<PathBuf>>,
}

impl Kept {
    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(hex::encode(key))
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let staged = path.with_extension("new");
        fs::write(&staged, bytes).and_then(|()| fs::rename(&staged, path)).inspect_err(|_| {
            let _ = fs::remove_file(&staged);
        })
    }
}

impl Cache {
    /// Names the folder for [`Registry::keep_records`].
    pub fn keeping_records_in(self, folder: &Path) -> Self {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        Self { kept_records: Some(Kept { folder: folder.into(), files: Mutex::new(files) }), ..self }
    }

    /// The bytes last put for an object of the store.
    pub(crate) fn get_record(&self, store_key: &str) -> Option<Vec<u8>> {
        let kept = || fs::read(self.kept_records.as_ref()?.path(self.record_key(store_key, 0))).ok();
        self.read_record(store_key, true).or_else(kept)
    }

    /// The same, without counting as a use.
    pub(crate) fn peek_record(&self, store_key: &str) -> Option<Vec<u8>> {
        self.read_record(store_key, false)
    }

    pub(crate) fn has_record(&self, store_key: &str) -> bool {
        let key = self.record_key(store_key, 0);
        self.find(&key).is_some() || self.kept_records.as_ref().is_some_and(|kept| kept.path(key).exists())
    }

    pub(crate) fn put_record(&self, store_key: &str, bytes: &[u8]) {
        if let Some(kept) = &self.kept_records {
            let (path, files) = (kept.path(self.record_key(store_key, 0)), kept.files.lock());
            if files.contains(&path) {
                // If this fails an old locator stays, from which a reader recovers.
                let _ = kept.write(&path, bytes);
            }
        }
        if bytes.len() as u64 > self.bound() / 4 {
            return;
        }
        let mut blocks = [&(bytes.len() as u64).to_le_bytes(), &xxh3_64(bytes).to_le_bytes(), bytes].concat();
        blocks.resize(blocks.len().next_multiple_of(BLOCK), 0);
        for (number, part) in blocks.chunks(MAX_CHUNK_SIZE).enumerate() {
            let key = self.record_key(store_key, number);
            if self.put(key, part).is_some() {
                // Whoever puts a record has just used it.
                self.find(&key).inspect(|read| read.mark_read());
            }
        }
    }

    /// The entries that hold an object now, and their lengths in blocks.
    pub(super) fn record_entries(&self, store_key: &str) -> Vec<(Key, u32)> {
        let parts = (0..).map_while(|number| self.find(&self.record_key(store_key, number)));
        parts.map(|read| (read.key, read.slots.len() as u32)).collect()
    }

    fn read_record(&self, store_key: &str, is_use: bool) -> Option<Vec<u8>> {
        let part = |number| {
            let (read, blocks) = self.get(&self.record_key(store_key, number))?;
            is_use.then(|| read.mark_read());
            Some(blocks)
        };
        let mut bytes = part(0)?;
        let [length, checksum] = [0, 1].map(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        bytes.drain(..16);
        for number in 1..(length as usize + 16).div_ceil(MAX_CHUNK_SIZE) {
            bytes.extend(part(number)?);
        }
        bytes.truncate(length as usize);
        // The parts may be of two versions.
        (xxh3_64(&bytes) == checksum).then_some(bytes)
    }

    /// In a domain of its own, so that no chunk that a guest writes can have a record's key.
    fn record_key(&self, store_key: &str, part: usize) -> Key {
        blake3::derive_key("aenv cache record", format!("{part} {}/{store_key}", self.store_url).as_bytes())
    }
}

/// The objects that opening a layer reads.
pub(super) fn keys_of(layer: &Layer) -> impl Iterator<Item = String> + use<> {
    std::iter::once(keys::layer(layer.id())).chain(layer.is_verified().then(|| keys::locator(layer.id())))
}

impl Registry {
    /// Sees to it that these layers, and no others, can be opened whatever happens to the cache and the store.
    /// What is kept of those that are `unopened` stays too.
    pub async fn keep_records(
        &self,
        layers: Vec<Arc<Layer>>,
        unopened: Vec<LayerId>,
    ) -> Result<(), ControlError> {
        let mut lacking = self
            .with_cache(move |cache| {
                let wanted: HashSet<_> = layers.iter().flat_map(|layer| keys_of(layer)).collect();
                let spared = unopened.iter().flat_map(|&id| [keys::layer(id), keys::locator(id)]).collect();
                Ok(cache.keep_only(wanted, spared)?)
            })
            .await?;
        while let Some(key) = lacking.pop() {
            let bytes = self.fetch_record(&key).await?;
            self.with_cache(move |cache| Ok(cache.keep(&key, &bytes)?)).await?;
        }
        Ok(())
    }

    /// An object's bytes as they are, from the cache or else the store. Only its envelope is checked.
    pub(crate) async fn fetch_record(&self, key: &str) -> Result<Vec<u8>, Error> {
        if let Some(bytes) = self.cache().and_then(|cache| cache.peek_record(key)) {
            return Ok(bytes);
        }
        let found =
            self.store().get(key, |bytes| crate::format::check_envelope(&bytes).map(|()| bytes)).await?;
        Ok(found.ok_or_else(|| Error::Missing { key: key.into() })?.into())
    }
}

impl Cache {
    /// Returns the wanted objects of which the cache had no copy to keep.
    fn keep_only(&self, wanted: HashSet<String>, spared: Vec<String>) -> io::Result<Vec<String>> {
        let Some(kept) = &self.kept_records else { return Ok(Vec::new()) };
        let path = |key: &str| kept.path(self.record_key(key, 0));
        let paths: HashSet<_> = wanted.iter().chain(&spared).map(|key| path(key)).collect();
        kept.files.lock().retain(|path| paths.contains(path) || super::remove_file(path).is_err());
        let mut lacking = Vec::new();
        for key in wanted.into_iter().filter(|key| !kept.files.lock().contains(&path(key))) {
            match self.peek_record(&key) {
                Some(bytes) => self.keep(&key, &bytes)?,
                None => lacking.push(key),
            }
        }
        Ok(lacking)
    }

    fn keep(&self, store_key: &str, bytes: &[u8]) -> io::Result<()> {
        if let Some(kept) = &self.kept_records {
            let (path, mut files) = (kept.path(self.record_key(store_key, 0)), kept.files.lock());
            kept.write(&path, bytes)?;
            files.insert(path);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned_and_a_record_of_many_parts_is_never_mixed_with_another() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path(), 8 << 20).unwrap();
        cache.put_record("small", b"hi");
        let (_, blocks) = cache.get(&cache.record_key("small", 0)).unwrap();
        assert_eq!(
            blocks[..19],
            [&b"\x02\0\0\0\0\0\0\0"[..], &xxh3_64(b"hi").to_le_bytes(), b"hi\0"].concat()
        );

        cache.put_record("large", &vec![1; 600_000]);
        assert_eq!(cache.get_record("large"), Some(vec![1; 600_000]));
        cache.put(cache.record_key("large", 1), &vec![2; MAX_CHUNK_SIZE]);
        assert_eq!(cache.get_record("large"), None);
    }
}
