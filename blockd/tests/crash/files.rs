//! A folder's files as a process sees them and as the disk is sure to have them.
//!
//! The disk promises no more than POSIX does. Of what has not been synced, each page of a file, its length, and
//! each name in a directory may be old or new, whatever became of the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::trace::{Call, Effect};

/// A look at it would wait for the daemon.
pub const MOUNT: &str = "blockd/devices";
const PAGE: usize = 4096;

/// `None` for zeros. Pages that did not change are shared between the points.
type Page = Option<Arc<[u8; PAGE]>>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Content {
    length: usize,
    pages: Vec<Page>,
}

/// By path. `None` is a directory.
pub type Image = BTreeMap<PathBuf, Option<Arc<Content>>>;

#[derive(Clone)]
enum Node {
    File(Arc<Content>),
    Directory(Arc<BTreeMap<OsString, u64>>),
}

/// By inode number, which the filesystem must not use twice.
#[derive(Clone)]
pub struct Files {
    root: u64,
    current: HashMap<u64, Node>,
    synced: HashMap<u64, Node>,
}

impl Files {
    /// All that is there counts as synced.
    pub fn read(root: &Path) -> Self {
        let mut files =
            Self { root: root.metadata().unwrap().ino(), current: HashMap::new(), synced: HashMap::new() };
        files.scan(root, files.root, None);
        Self { synced: files.current.clone(), ..files }
    }

    /// Takes in a call that has been made.
    pub fn update(&mut self, root: &Path, call: &Call) {
        match call.effect {
            Effect::Syncs(inode) => {
                self.synced.extend(self.current.get(&inode).map(|it| (inode, it.clone())))
            }
            Effect::Writes(inode) => self.scan(root, self.root, Some(inode)),
            Effect::ChangesNames => self.scan(root, self.root, None),
        }
    }

    pub fn assert_unchanged(&self, root: &Path, call: &str) {
        let mut again = self.clone();
        again.scan(root, self.root, None);
        assert!(again.now() == self.now(), "a system call that is not counted changed a file, before {call}");
    }

    pub fn now(&self) -> Image {
        let mut image = Image::new();
        self.add_current(self.root, PathBuf::new(), &mut image);
        image
    }

    /// `reaches_disk` decides for each thing that has not been synced.
    pub fn after_power_cut(&self, reaches_disk: &mut dyn FnMut() -> bool) -> Image {
        let mut image = Image::new();
        self.add_surviving(self.root, PathBuf::new(), &mut image, reaches_disk);
        image
    }

    /// With the first half of a write of several pages, which is where a fatal signal may stop one.
    pub fn halfway_to(&self, next: &Self) -> Option<Image> {
        let (mut image, next) = (self.now(), next.now());
        let (old, new, changed) = image.iter_mut().find_map(|(path, old)| {
            let (old, new) = (old.as_mut()?, next.get(path)?.as_ref()?);
            let changed: Vec<_> = (0..new.pages.len()).filter(|&at| old.page(at) != new.page(at)).collect();
            (changed.len() > 1).then_some((old, new, changed))
        })?;
        let cut = changed[changed.len() / 2];
        let length = old.length.max(cut * PAGE);
        let pages = (0..length.div_ceil(PAGE)).map(|at| if at < cut { new.page(at) } else { old.page(at) });
        *old = Arc::new(Content { length, pages: pages.collect() });
        Some(image)
    }

    /// Reads only the files that are new, have another length, or are `written`.
    fn scan(&mut self, folder: &Path, inode: u64, written: Option<u64>) {
        let mut names = BTreeMap::new();
        for entry in entries(folder) {
            let (number, status) = (entry.ino(), entry.metadata().unwrap());
            names.insert(entry.file_name(), number);
            let known =
                if let Some(Node::File(known)) = self.current.get(&number) { Some(known) } else { None };
            if status.is_dir() {
                self.scan(&entry.path(), number, written);
            } else if written == Some(number) || known.is_none_or(|known| known.length as u64 != status.len())
            {
                let content = Content::new(&fs::read(entry.path()).unwrap(), known.map(Arc::as_ref));
                self.current.insert(number, Node::File(content.into()));
            }
        }
        self.current.insert(inode, Node::Directory(names.into()));
    }

    fn add_current(&self, inode: u64, path: PathBuf, image: &mut Image) {
        match &self.current[&inode] {
            Node::File(content) => drop(image.insert(path, Some(content.clone()))),
            Node::Directory(names) => {
                names.iter().for_each(|(name, &inode)| self.add_current(inode, path.join(name), image));
                image.insert(path, None);
            }
        }
    }

    fn add_surviving(&self, inode: u64, path: PathBuf, image: &mut Image, is_new: &mut dyn FnMut() -> bool) {
        match (&self.current[&inode], self.synced.get(&inode)) {
            (Node::File(new), synced) => {
                let old = if let Some(Node::File(old)) = synced { old.clone() } else { Arc::default() };
                let length = if is_new() { new.length } else { old.length };
                let pages =
                    (0..length.div_ceil(PAGE)).map(|at| if is_new() { new.page(at) } else { old.page(at) });
                image.insert(path, Some(Arc::new(Content { length, pages: pages.collect() })));
            }
            (Node::Directory(new), synced) => {
                let old = if let Some(Node::Directory(old)) = synced { old.clone() } else { Arc::default() };
                for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                    if let Some(&inode) = if is_new() { new.get(name) } else { old.get(name) } {
                        self.add_surviving(inode, path.join(name), image, is_new);
                    }
                }
                image.insert(path, None);
            }
        }
    }
}

impl Content {
    fn new(bytes: &[u8], before: Option<&Self>) -> Self {
        let pages = bytes.chunks(PAGE).enumerate().map(|(at, bytes)| {
            let mut page = [0; PAGE];
            page[..bytes.len()].copy_from_slice(bytes);
            let same = before.and_then(|before| before.page(at)).filter(|old| **old == page);
            same.or_else(|| (page != [0; PAGE]).then(|| page.into()))
        });
        Self { length: bytes.len(), pages: pages.collect() }
    }

    fn page(&self, at: usize) -> Page {
        self.pages.get(at)?.clone()
    }
}

/// Makes the folder hold the image, besides its sockets and its mount.
pub fn restore(root: &Path, image: &Image) {
    clear(root);
    for (path, content) in image {
        let Some(content) = content else {
            fs::create_dir_all(root.join(path)).unwrap();
            continue;
        };
        let file = File::create(root.join(path)).unwrap();
        for (at, page) in content.pages.iter().enumerate() {
            page.iter().for_each(|page| file.write_all_at(&page[..], (at * PAGE) as u64).unwrap());
        }
        file.set_len(content.length as u64).unwrap();
    }
}

fn clear(folder: &Path) {
    for path in entries(folder).map(|entry| entry.path()) {
        match path.is_dir() {
            true if path.join("keeper").exists() => clear(&path),
            true => fs::remove_dir_all(path).unwrap(),
            false => fs::remove_file(path).unwrap(),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|it| !it.path().ends_with(MOUNT));
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()))
}
