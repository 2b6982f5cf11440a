//! Applies one layer's tar to the filesystem, by the rules of the OCI image specification.
//!
//! Paths are resolved in the image's own tree, never the host's: `..` stops at the root, and a symlink in a
//! parent is followed as it would be after `chroot`. Whiteouts hide only what lower layers made, wherever
//! in the tar they come, so every name on the way to an entry is marked as belonging to this layer.

use std::io::Read;

use crate::archive::{self, Body, Entry, Reader};
use crate::ext4::{self, Filesystem, Ino, Kind, Node, Timestamp};

pub(crate) const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// AUFS kept its own files under this prefix, and old images still have them.
const AUFS_METADATA: &[u8] = b".wh..wh.";
/// Of those, this folder has the targets of hard links, so it is kept until the layer's end.
const AUFS_LINKS: &[u8] = b".wh..wh.plnk";
/// The one member of the tar around an overlaybd layer.
const OVERLAYBD_MEMBER: &[u8] = b"overlaybd.commit";

const MAX_SYMLINKS: u32 = 255;
/// As deep as a path of `PATH_MAX` bytes can go.
pub(crate) const MAX_DEPTH: usize = 2048;

/// Why a layer could not be converted.
#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    #[error(transparent)]
    Archive(#[from] archive::Error),
    #[error(
        "it is an overlaybd layer that has lost its annotations; copy the image again with \
         `skopeo copy --preserve-digests`, or import the layers as overlaybd:LOWEST,…,TOP"
    )]
    Overlaybd,
    #[error("cannot add {path:?}")]
    Entry { path: String, source: EntryError },
    #[error(transparent)]
    Filesystem(#[from] ext4::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum EntryError {
    #[error("it is a hard link to {0:?}, which does not exist")]
    LinkTarget(String),
    #[error("its path goes through a loop of symlinks")]
    SymlinkLoop,
    #[error("its path is more than {MAX_DEPTH} directories deep")]
    TooDeep,
    #[error("it would replace the root with something that is not a directory")]
    Root,
    #[error(transparent)]
    Filesystem(#[from] ext4::Error),
}

type Result<T> = std::result::Result<T, EntryError>;

pub(crate) fn apply(
    filesystem: &mut Filesystem,
    tar: &mut Reader<impl Read>,
) -> std::result::Result<(), LayerError> {
    let mut first = true;
    while let Some(entry) = tar.next_entry()? {
        // Taken as files, the image would start, with nothing in it but this one.
        if std::mem::take(&mut first) && entry.path == OVERLAYBD_MEMBER {
            return Err(LayerError::Overlaybd);
        }
        apply_entry(filesystem, &entry, tar).map_err(|error| match error {
            EntryError::Filesystem(ext4::Error::Content(error)) => LayerError::Archive(error.into()),
            EntryError::Filesystem(error @ ext4::Error::Disk(_)) => LayerError::Filesystem(error),
            source => LayerError::Entry { path: printable(&entry.path), source },
        })?;
    }
    Ok(filesystem.remove(Ino::ROOT, AUFS_LINKS)?)
}

fn apply_entry(filesystem: &mut Filesystem, entry: &Entry, content: &mut dyn Read) -> Result<()> {
    let path = clean(&entry.path);
    let Some((&name, parents)) = path.split_last() else {
        return match entry.body {
            Body::Directory => Ok(filesystem.set_attributes(Ino::ROOT, &entry.attributes)?),
            _ => Err(EntryError::Root),
        };
    };
    if parents != [AUFS_LINKS] && parents.iter().any(|parent| parent.starts_with(AUFS_METADATA)) {
        return Ok(());
    }
    let parents = Resolved::new(filesystem, parents)?;
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        let Some(directory) = parents.existing() else { return Ok(()) };
        let names = if name == OPAQUE { filesystem.names(directory)? } else { vec![hidden.into()] };
        return remove_lower(filesystem, directory, names);
    }

    let directory = parents.create(filesystem, entry.attributes.modified)?;
    let node = match &entry.body {
        Body::HardLink { target } => {
            let ino = find(filesystem, target)?.ok_or_else(|| EntryError::LinkTarget(printable(target)))?;
            return Ok(filesystem.link(directory, name, ino)?);
        }
        Body::Directory => match filesystem.lookup(directory, name)? {
            Some(existing) if existing.kind == Kind::Directory => {
                filesystem.claim(directory, name)?;
                return Ok(filesystem.set_attributes(existing.ino, &entry.attributes)?);
            }
            _ => Node::Directory,
        },
        Body::File { size, stored } => Node::File { size: *size, stored, content },
        Body::Symlink { target } => Node::Symlink { target },
        &Body::CharacterDevice { major, minor } => Node::CharacterDevice { major, minor },
        &Body::BlockDevice { major, minor } => Node::BlockDevice { major, minor },
        Body::Fifo => Node::Fifo,
    };
    filesystem.create(directory, name, node, &entry.attributes)?;
    Ok(())
}

/// Removes what lower layers left at and under these names.
fn remove_lower(filesystem: &mut Filesystem, directory: Ino, names: Vec<Box<[u8]>>) -> Result<()> {
    let mut pending = vec![(directory, names)];
    while let Some((directory, names)) = pending.pop() {
        for name in names {
            match filesystem.lookup(directory, &name)? {
                Some(entry) if !entry.in_this_layer => filesystem.remove(directory, &name)?,
                Some(entry) if entry.kind == Kind::Directory => {
                    pending.push((entry.ino, filesystem.names(entry.ino)?))
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// The inode at `path`, not following a symlink at its end.
fn find(filesystem: &mut Filesystem, path: &[u8]) -> Result<Option<Ino>> {
    let path = clean(path);
    let Some((name, parents)) = path.split_last() else { return Ok(Some(Ino::ROOT)) };
    let Some(directory) = Resolved::new(filesystem, parents)?.existing() else { return Ok(None) };
    Ok(filesystem.lookup(directory, name)?.map(|entry| entry.ino))
}

/// A directory's path with no symlinks left in it: each name, and its inode if it is a directory already.
struct Resolved(Vec<(Vec<u8>, Option<Ino>)>);

impl Resolved {
    fn new(filesystem: &mut Filesystem, path: &[&[u8]]) -> Result<Self> {
        let mut resolved = Self(Vec::new());
        let mut ahead: Vec<_> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                resolved.0.pop();
                continue;
            }
            let entry = match resolved.existing() {
                Some(directory) => filesystem.lookup(directory, &name)?,
                None => None,
            };
            match entry {
                Some(entry) if entry.kind == Kind::Symlink => {
                    symlinks += 1;
                    if symlinks > MAX_SYMLINKS {
                        return Err(EntryError::SymlinkLoop);
                    }
                    let target = filesystem.read_symlink(entry.ino)?;
                    if target.starts_with(b"/") {
                        resolved.0.clear();
                    }
                    ahead.extend(names(&target).rev().map(Vec::from));
                }
                _ if resolved.0.len() == MAX_DEPTH => return Err(EntryError::TooDeep),
                Some(entry) if entry.kind == Kind::Directory => resolved.0.push((name, Some(entry.ino))),
                _ => resolved.0.push((name, None)),
            }
        }
        Ok(resolved)
    }

    fn existing(&self) -> Option<Ino> {
        self.0.last().map_or(Some(Ino::ROOT), |(_, ino)| *ino)
    }

    /// Makes the directories that are missing, and claims the rest for this layer. A file that is in the
    /// way is replaced, as it would be hidden in Docker's overlay.
    fn create(self, filesystem: &mut Filesystem, modified: Timestamp) -> Result<Ino> {
        self.0.into_iter().try_fold(Ino::ROOT, |parent, (name, existing)| {
            Ok(match existing {
                Some(ino) => filesystem.claim(parent, &name).map(|()| ino)?,
                None => filesystem.create_implied(parent, &name, modified)?,
            })
        })
    }
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && name != b".")
}

/// The names of an entry's path, with `..` taken out as text, before any symlink is looked at.
pub(crate) fn clean(path: &[u8]) -> Vec<&[u8]> {
    let mut cleaned = Vec::new();
    for name in names(path) {
        match name {
            b".." => _ = cleaned.pop(),
            _ => cleaned.push(name),
        }
    }
    cleaned
}

pub(crate) fn printable(path: &[u8]) -> String {
    const SHOWN: usize = 300;
    String::from_utf8_lossy(&path[..path.len().min(SHOWN)]).into_owned()
}
