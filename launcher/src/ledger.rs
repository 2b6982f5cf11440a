//! Values by key, which outlast a restart and are forgotten after a time.
//!
//! They are all in memory, and are appended to numbered files, each after its length in four bytes. A file
//! is read up to its first damaged entry. So that none follows one, each start and each failed write begins a new file.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::format::{Format, FormatError};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::records;

/// Past this, the oldest entries go before their time.
const MOST_BYTES: usize = 128 << 20;
const FILE_BYTES: usize = 4 << 20;
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    key: String,
    at: Timestamp,
    value: Arc<T>,
}

struct Kept<T> {
    entry: Entry<T>,
    file: u64,
    bytes: usize,
}

pub struct Ledger<T> {
    folder: PathBuf,
    format: Format,
    keep: Duration,
    state: Mutex<State<T>>,
}

struct State<T> {
    by_key: HashMap<String, Arc<T>>,
    oldest_first: VecDeque<Kept<T>>,
    bytes: usize,
    /// The numbers of the files that exist, and then of the one that is being written or will be.
    files: VecDeque<u64>,
    /// With how much it holds.
    open: Option<(File, usize)>,
    /// How many of the latest entries are in no file.
    unwritten: usize,
    unsynced: HashSet<u64>,
}

impl<T: Serialize + DeserializeOwned> Ledger<T> {
    pub fn open(folder: PathBuf, format: Format, keep: Duration) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let names = fs::read_dir(&folder)?.collect::<io::Result<Vec<_>>>()?;
        let mut files: Vec<u64> =
            names.iter().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        files.sort_unstable();
        let (by_key, oldest_first, unsynced) = Default::default();
        let mut state = State {
            by_key,
            oldest_first,
            bytes: 0,
            files: files.iter().copied().collect(),
            open: None,
            unwritten: 0,
            unsynced,
        };
        state.begin_file();
        for file in files {
            let whole = fs::read(folder.join(file.to_string()))?;
            let mut rest = &whole[..];
            while let Some(sealed) = next_entry(&mut rest) {
                match format.open_json(sealed) {
                    Ok(entry) => state.add(Kept { entry, file, bytes: sealed.len() }),
                    Err(FormatError::Damaged(_)) => break,
                    Err(newer) => {
                        return Err(io::Error::other(format!("cannot read {}: {newer}", folder.display())));
                    }
                }
            }
        }
        Ok(Self { folder, format, keep, state: state.into() })
    }

    /// If the disk does not take it now, that is tried again with the next, and by [`Self::sync`].
    pub fn put(&self, key: &str, value: T) {
        let entry = Entry { key: key.into(), at: Timestamp::now(), value: Arc::new(value) };
        let (bytes, mut state) = (self.format.seal_json(&entry).len(), self.current());
        let file = state.file();
        state.add(Kept { entry, file, bytes });
        state.unwritten += 1;
        self.write(&mut state);
    }

    /// Brings all that has been put to the disk, if that has room. It blocks.
    pub fn sync(&self) {
        let unsynced = {
            let mut state = self.current();
            self.write(&mut state);
            std::mem::take(&mut state.unsynced)
        };
        unsynced.into_iter().for_each(|file| _ = records::sync(&self.folder.join(file.to_string())));
    }

    fn write(&self, state: &mut State<T>) {
        state.unwritten = state.unwritten.min(state.oldest_first.len());
        while state.unwritten > 0 {
            let (file, position) = (state.file(), state.oldest_first.len() - state.unwritten);
            let (path, sealed) = (
                self.folder.join(file.to_string()),
                self.format.seal_json(&state.oldest_first[position].entry),
            );
            let opened = state.open.take().map_or_else(|| File::create(&path).map(|new| (new, 0)), Ok);
            let Ok((mut open, length)) = opened else { return };
            if open.write_all(&[&(sealed.len() as u32).to_le_bytes()[..], &sealed].concat()).is_err() {
                // One with no whole entry can be begun again.
                return if length > 0 {
                    state.begin_file()
                };
            }
            state.oldest_first[position].file = file;
            state.unwritten -= 1;
            state.unsynced.insert(file);
            match length + sealed.len() {
                length if length < FILE_BYTES => state.open = Some((open, length)),
                _ => state.begin_file(),
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.current().by_key.get(key).cloned()
    }

    pub fn filter(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.current().by_key.values().filter(|it| is_wanted(it)).cloned().collect()
    }

    /// The state, less what is too old.
    fn current(&self) -> parking_lot::MutexGuard<'_, State<T>> {
        let (mut guard, since) =
            (self.state.lock(), Timestamp::now().checked_sub(self.keep).unwrap_or(Timestamp::MIN));
        let state = &mut *guard;
        while let Some(old) =
            state.oldest_first.pop_front_if(|it| it.entry.at < since || state.bytes > MOST_BYTES)
        {
            state.bytes -= old.bytes;
            if state.by_key.get(&old.entry.key).is_some_and(|value| Arc::ptr_eq(value, &old.entry.value)) {
                state.by_key.remove(&old.entry.key);
            }
        }
        let needed = state.oldest_first.front().map(|it| it.file).or(state.files.back().copied());
        while let Some(file) = state.files.pop_front_if(|file| Some(*file) < needed) {
            _ = records::remove(&self.folder.join(file.to_string()));
        }
        guard
    }
}

impl<T> State<T> {
    fn add(&mut self, kept: Kept<T>) {
        self.by_key.insert(kept.entry.key.clone(), kept.entry.value.clone());
        self.bytes += kept.bytes;
        self.oldest_first.push_back(kept);
    }

    fn file(&self) -> u64 {
        *self.files.back().expect("one is always begun")
    }

    fn begin_file(&mut self) {
        self.files.push_back(self.files.back().map_or(0, |last| last + 1));
    }
}

/// Calls `sync` every few seconds, for as long as the server runs.
pub async fn keep_synced(sync: impl Fn() + Clone + Send + 'static) {
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        _ = tokio::task::spawn_blocking(sync.clone()).await;
    }
}

fn next_entry<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
    rest.split_off(..length as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEST: Format = Format { name: "a test", magic: *b"AENVTEST", version: 1 };
    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn a_file_that_is_cut_anywhere_keeps_its_whole_entries_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Ledger::<u32>::open(folder.path().into(), TEST, DAY).unwrap();
        let (ledger, path) = (open(), folder.path().join("0"));
        ledger.put("a", 1);
        let first = fs::read(&path).unwrap().len();
        ledger.put("a", 2);
        let whole = fs::read(&path).unwrap();
        for length in 0..=whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            open().put("b", length as u32);
            let expected =
                [None, Some(1), Some(2)][usize::from(length >= first) + usize::from(length == whole.len())];
            let found = open();
            assert_eq!((found.get("a").map(|it| *it), *found.get("b").unwrap()), (expected, length as u32));
        }
    }

    #[test]
    fn what_the_disk_refused_is_written_later() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("ledger");
        let ledger = Ledger::<u32>::open(folder.clone(), TEST, DAY).unwrap();
        fs::remove_dir(&folder).unwrap();
        ledger.put("a", 1);
        ledger.put("b", 2);
        fs::create_dir(&folder).unwrap();
        ledger.sync();
        assert_eq!(Ledger::<u32>::open(folder, TEST, DAY).unwrap().filter(|_| true).len(), 2);
    }

    #[test]
    fn bytes_are_pinned_and_old_entries_go_with_their_files() {
        let folder = tempfile::tempdir().unwrap();
        let sealed = TEST.seal(br#"{"key":"k","at":"2020-01-01T00:00:00Z","value":7}"#);
        fs::write(folder.path().join("3"), [&[77, 0, 0, 0], &sealed[..]].concat()).unwrap();
        let open = |keep| Ledger::<u32>::open(folder.path().into(), TEST, keep).unwrap();
        assert_eq!(open(DAY * 365_000).get("k"), Some(7.into()));
        assert_eq!(open(DAY).get("k"), None);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
