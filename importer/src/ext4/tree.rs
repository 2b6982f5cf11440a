//! Editing the tree of names: looking up, creating, linking and removing.
//!
//! Nothing here changes a directory's own times; only [`Filesystem::set_attributes`] does.

use std::io::Read;
use std::ops::Range;

use super::content::write_device;
use super::directory::Directory;
use super::inode::{FLAG_INDEXED, Inode, MAX_LINKS};
use super::{Attributes, BLOCK_SIZE, Entry, Error, Filesystem, Ino, Kind, Result, Timestamp, extent};

const MAX_NAME_LENGTH: usize = 255;
const SETGID: u16 = 0o2000;
const LOST_AND_FOUND: &[u8] = b"lost+found";

/// Something to create.
pub(crate) enum Node<'a> {
    /// `content` has the bytes of the `stored` ranges, which ascend and lie within `size`.
    File {
        size: u64,
        stored: &'a [Range<u64>],
        content: &'a mut dyn Read,
    },
    Directory,
    Symlink {
        target: &'a [u8],
    },
    CharacterDevice {
        major: u32,
        minor: u32,
    },
    BlockDevice {
        major: u32,
        minor: u32,
    },
    Fifo,
}

impl Node<'_> {
    fn kind(&self) -> Kind {
        match self {
            Self::File { .. } => Kind::File,
            Self::Directory => Kind::Directory,
            Self::Symlink { .. } => Kind::Symlink,
            Self::CharacterDevice { .. } => Kind::CharacterDevice,
            Self::BlockDevice { .. } => Kind::BlockDevice,
            Self::Fifo => Kind::Fifo,
        }
    }
}

impl Filesystem<'_> {
    pub fn lookup(&mut self, directory: Ino, name: &[u8]) -> Result<Option<Entry>> {
        Ok(self.directory(directory)?.entries.get(name).copied())
    }

    pub fn names(&mut self, directory: Ino) -> Result<Vec<Box<[u8]>>> {
        Ok(self.directory(directory)?.entries.keys().cloned().collect())
    }

    /// Sets [`Entry::in_this_layer`] on a name that came from below.
    pub fn claim(&mut self, directory: Ino, name: &[u8]) -> Result<()> {
        if let Some(entry) = self.directory(directory)?.entries.get_mut(name) {
            entry.in_this_layer = true;
        }
        Ok(())
    }

    /// Creates `name`, in place of whatever had that name.
    pub fn create(
        &mut self,
        directory: Ino,
        name: &[u8],
        node: Node,
        attributes: &Attributes,
    ) -> Result<Ino> {
        self.remove(directory, name)?;
        let kind = node.kind();
        let ino = self.groups.allocate_inode(kind)?;
        self.insert(directory, name, ino, kind)?;

        let mut inode = Inode::new(kind);
        match node {
            Node::File { size, stored, content } => self.write_file(&mut inode, size, stored, content)?,
            Node::Directory => _ = self.directories.insert(ino, Directory::new(directory)),
            Node::Symlink { target } => self.write_symlink(&mut inode, target)?,
            Node::CharacterDevice { major, minor } | Node::BlockDevice { major, minor } => {
                write_device(&mut inode, major, minor)?;
            }
            Node::Fifo => {}
        }
        self.apply_attributes(&mut inode, attributes)?;
        self.put_inode(ino, &inode)?;
        Ok(ino)
    }

    /// Creates a directory that has to exist but that no archive describes, as `mkdir` by root would.
    pub fn create_implied(&mut self, directory: Ino, name: &[u8], modified: Timestamp) -> Result<Ino> {
        let parent = self.inode(directory)?;
        let setgid = parent.permissions & SETGID;
        let gid = if setgid == 0 { 0 } else { parent.gid };
        let attributes = Attributes { permissions: 0o755 | setgid, gid, modified, ..Attributes::default() };
        self.create(directory, name, Node::Directory, &attributes)
    }

    /// Gives `target` one more name, in place of whatever had that name.
    pub fn link(&mut self, directory: Ino, name: &[u8], target: Ino) -> Result<()> {
        let mut inode = self.inode(target)?;
        if inode.kind == Kind::Directory {
            return Err(Error::Limit("a hard link to a directory"));
        }
        if inode.links == MAX_LINKS {
            return Err(Error::Limit("more than 65,000 links to one file"));
        }
        // Counted first, since what is being replaced may be, or hold, the target's only name.
        inode.links += 1;
        self.put_inode(target, &inode)?;
        self.remove(directory, name)?;
        self.insert(directory, name, target, inode.kind)
    }

    pub fn set_attributes(&mut self, ino: Ino, attributes: &Attributes) -> Result<()> {
        let mut inode = self.inode(ino)?;
        self.apply_attributes(&mut inode, attributes)?;
        self.put_inode(ino, &inode)
    }

    /// Removes `name`, if it exists, and everything under it.
    pub fn remove(&mut self, directory: Ino, name: &[u8]) -> Result<()> {
        let directory = self.directory(directory)?;
        let Some(entry) = directory.entries.remove(name) else { return Ok(()) };
        directory.changed = true;

        let mut unlinked = vec![entry];
        while let Some(Entry { ino, kind, .. }) = unlinked.pop() {
            let mut inode = self.inode(ino)?;
            if kind == Kind::Directory {
                unlinked.extend(self.directory(ino)?.entries.values());
                self.directories.remove(&ino);
            } else if inode.links > 1 {
                inode.links -= 1;
                self.put_inode(ino, &inode)?;
                continue;
            }
            self.delete_inode(ino, inode)?;
        }
        Ok(())
    }

    fn insert(&mut self, directory: Ino, name: &[u8], ino: Ino, kind: Kind) -> Result<()> {
        if name.len() > MAX_NAME_LENGTH || name.contains(&0) {
            return Err(Error::Limit("a name that has a NUL or is over 255 bytes"));
        }
        let directory = self.directory(directory)?;
        directory.entries.insert(name.into(), Entry { ino, kind, in_this_layer: true });
        directory.changed = true;
        Ok(())
    }

    fn directory(&mut self, ino: Ino) -> Result<&mut Directory> {
        if !self.directories.contains_key(&ino) {
            let mut directory = Directory { changed: false, ..Directory::new(ino) };
            let inode = self.inode(ino)?;
            for block in self.extents(&inode)?.into_iter().flat_map(|extent| extent.blocks()) {
                directory.absorb(self.blocks.read(block)?)?;
            }
            self.directories.insert(ino, directory);
        }
        Ok(self.directories.get_mut(&ino).expect("it was just loaded"))
    }

    pub(super) fn create_root(&mut self) -> Result<()> {
        self.directories.insert(Ino::ROOT, Directory::new(Ino::ROOT));
        self.put_inode(Ino::ROOT, &Inode { permissions: 0o755, ..Inode::new(Kind::Directory) })
    }

    pub(super) fn ensure_lost_and_found(&mut self) -> Result<()> {
        if self.lookup(Ino::ROOT, LOST_AND_FOUND)?.is_none() {
            let attributes = Attributes { permissions: 0o700, ..Attributes::default() };
            self.create(Ino::ROOT, LOST_AND_FOUND, Node::Directory, &attributes)?;
        }
        Ok(())
    }

    /// Gives the changed directories their blocks. Waiting until the end puts all of a layer's directories
    /// side by side, where a few fetches bring every path that a start walks.
    pub(super) fn store_directories(&mut self) -> Result<()> {
        let changed =
            std::mem::take(&mut self.directories).into_iter().filter(|(_, directory)| directory.changed);
        for (ino, directory) in changed {
            let content = directory.encode(ino)?;
            let mut inode = self.inode(ino)?;
            let mut owned = self.unmap_extents(&mut inode)?.into_iter().flat_map(|extent| extent.blocks());
            let mut extents = Vec::new();
            for (logical, data) in (0..).zip(&content) {
                let block = match owned.next() {
                    Some(block) => block,
                    None => self.groups.allocate_blocks(1)?.start,
                };
                self.blocks.stage(block, data);
                extent::append(&mut extents, logical, block..block + 1);
            }
            owned.for_each(|block| self.groups.release_blocks(block..block + 1));

            inode.size = (content.len() * BLOCK_SIZE) as u64;
            inode.flags = if content.len() > 1 { FLAG_INDEXED } else { 0 };
            let subdirectories =
                directory.entries.values().filter(|entry| entry.kind == Kind::Directory).count();
            // Under `dir_nlink`, 1 means too many to count.
            inode.links =
                u16::try_from(subdirectories + 2).ok().filter(|&links| links <= MAX_LINKS).unwrap_or(1);
            self.map_extents(&mut inode, &extents)?;
            self.put_inode(ino, &inode)?;
        }
        Ok(())
    }
}
