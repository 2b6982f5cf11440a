//! Changes under a folder, from inotify.
//!
//! inotify watches single folders, so a recursive watch adds each new one as it appears. What is made inside
//! before that is found by listing it, and so may be reported twice but is not missed.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Change {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    /// Of the old name. The new name is a creation.
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

const CHANGES: [(Mask, Change); 6] = [
    (Mask::IN_CREATE, Change::Create),
    (Mask::IN_MOVED_TO, Change::Create),
    (Mask::IN_MODIFY, Change::Write),
    (Mask::IN_DELETE, Change::Remove),
    (Mask::IN_MOVED_FROM, Change::Rename),
    (Mask::IN_ATTRIB, Change::Chmod),
];

/// Paths are relative to the watched folder.
pub type Changes = Vec<(PathBuf, Change)>;

pub struct TreeWatch {
    inotify: Inotify,
    pub root: PathBuf,
    recursive: bool,
    folders: HashMap<WatchDescriptor, PathBuf>,
}

impl TreeWatch {
    pub fn new(root: PathBuf, recursive: bool) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let mut watch = Self { inotify, root, recursive, folders: HashMap::new() };
        watch.add(PathBuf::new(), &mut |_| {})?;
        Ok(watch)
    }

    /// What has happened since the last call. Until then the kernel keeps it, in a queue of bounded length.
    pub fn changes(&mut self) -> io::Result<Changes> {
        /// The kernel's default for that length. A busy folder must not keep one call going for ever.
        const MAX_EVENTS: usize = 16384;
        let (mut changes, mut events) = (Vec::new(), 0);
        while events < MAX_EVENTS {
            let batch = match self.inotify.read_events() {
                Err(nix::Error::EAGAIN) => break,
                batch => batch?,
            };
            events += batch.len();
            batch.into_iter().try_for_each(|event| self.apply(event, &mut changes))?;
        }
        Ok(changes)
    }

    fn apply(&mut self, event: InotifyEvent, changes: &mut Changes) -> io::Result<()> {
        if event.mask.contains(Mask::IN_Q_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read, and some were lost"));
        }
        if event.mask.contains(Mask::IN_IGNORED) {
            self.folders.remove(&event.wd);
        }
        let change = CHANGES.iter().find(|(mask, _)| event.mask.contains(*mask));
        let (Some(folder), Some(name), Some(&(_, change))) =
            (self.folders.get(&event.wd), event.name, change)
        else {
            return Ok(());
        };
        let path = folder.join(name);
        changes.push((path.clone(), change));
        if self.recursive && event.mask.contains(Mask::IN_ISDIR) {
            match change {
                Change::Create => {
                    self.add(path, &mut |found| changes.push((found.into(), Change::Create)))?
                }
                Change::Rename => {
                    for (descriptor, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                        // It fails only for a folder that has been removed meanwhile.
                        let _ = self.inotify.rm_watch(descriptor);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Watches a folder, and if recursive those below it, whose contents are passed to `found`.
    fn add(&mut self, top: PathBuf, found: &mut dyn FnMut(&Path)) -> io::Result<()> {
        let mask = CHANGES.iter().fold(Mask::IN_ONLYDIR, |all, (mask, _)| all | *mask);
        let mut pending = vec![top];
        while let Some(folder) = pending.pop() {
            let path = self.root.join(&folder);
            let descriptor = match self.inotify.add_watch(&path, mask) {
                Err(nix::Error::ENOENT | nix::Error::ENOTDIR) if !folder.as_os_str().is_empty() => continue,
                Err(nix::Error::ENOSPC) => {
                    return Err(io::Error::other("there are too many folders to watch"));
                }
                added => added?,
            };
            if self.recursive {
                for entry in fs::read_dir(path).into_iter().flatten().flatten() {
                    let child = folder.join(entry.file_name());
                    found(&child);
                    if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        pending.push(child);
                    }
                }
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }
}

impl AsRawFd for TreeWatch {
    fn as_raw_fd(&self) -> RawFd {
        self.inotify.as_fd().as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recursive_watch_follows_new_and_renamed_folders() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        let mut watch = TreeWatch::new(dir.path().into(), true).unwrap();
        let mut expect = |expected: &[(&str, Change)]| {
            let expected: Changes = expected.iter().map(|&(name, change)| (name.into(), change)).collect();
            assert_eq!(watch.changes().unwrap(), expected);
        };
        fs::create_dir_all(at("a/b")).unwrap();
        expect(&[("a", Change::Create), ("a/b", Change::Create)]);
        fs::rename(at("a"), at("z")).unwrap();
        expect(&[("a", Change::Rename), ("z", Change::Create), ("z/b", Change::Create)]);
        fs::write(at("z/b/f"), "x").unwrap();
        fs::remove_file(at("z/b/f")).unwrap();
        expect(&[("z/b/f", Change::Create), ("z/b/f", Change::Write), ("z/b/f", Change::Remove)]);
    }
}
