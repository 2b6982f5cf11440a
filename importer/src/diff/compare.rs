//! How one file of the old disk differs from one of the new.

use std::collections::HashMap;

use super::{Aspect, DiffError};
use crate::apply::printable;
use crate::ext4::Kind;
use crate::ext4::read::{self, Inode, Volume};

const PIECE_SIZE: u64 = 4 << 20;
/// A file that has changed has mostly done so near its start.
const FIRST_PIECE_SIZE: u64 = 64 << 10;

pub(super) struct Failure {
    /// 0 for the old disk, 1 for the new.
    pub side: usize,
    pub error: read::Error,
}

impl Failure {
    pub fn at(self, path: &[u8]) -> DiffError {
        DiffError::Read { side: ["old", "new"][self.side], path: printable(path), source: self.error }
    }
}

type Result<T> = std::result::Result<T, Failure>;

/// The old filesystem and the new.
pub(super) struct Pair<'disk> {
    volumes: [Volume<'disk>; 2],
    /// Whether the contents differ, by the inodes' numbers, for files that have several names.
    linked: HashMap<[u32; 2], bool>,
}

impl<'disk> Pair<'disk> {
    pub fn new(volumes: [Volume<'disk>; 2]) -> Self {
        Self { volumes, linked: HashMap::new() }
    }

    /// Does the same on each side.
    pub fn both<T>(
        &mut self,
        mut work: impl FnMut(&mut Volume<'disk>, usize) -> std::result::Result<T, read::Error>,
    ) -> Result<[T; 2]> {
        let mut on = |side| work(&mut self.volumes[side], side).map_err(|error| Failure { side, error });
        Ok([on(0)?, on(1)?])
    }

    pub fn aspects(&mut self, numbers: [u32; 2], inodes: [&Inode; 2]) -> Result<Vec<Aspect>> {
        let [old, new] = self.both(|volume, side| volume.attributes(inodes[side]))?;
        let is_same_type = inodes[0].kind == inodes[1].kind;
        let (mut content, mut target) = (false, false);
        match inodes[0].kind.filter(|_| is_same_type) {
            Some(Kind::File) => content = self.files_differ(numbers, inodes)?,
            Some(Kind::CharacterDevice | Kind::BlockDevice) => {
                content = inodes[0].device() != inodes[1].device()
            }
            Some(Kind::Symlink) => {
                let [old, new] = self.both(|volume, side| {
                    volume.forget_claims();
                    volume.symlink_target(inodes[side])
                })?;
                target = old != new;
            }
            Some(Kind::Directory | Kind::Fifo) | None => {}
        }
        let aspects = [
            (Aspect::Content, content),
            (Aspect::Mode, old.permissions != new.permissions),
            (Aspect::Owner, (old.uid, old.gid) != (new.uid, new.gid)),
            (Aspect::Type, !is_same_type),
            (Aspect::Target, target),
            (Aspect::Xattrs, old.xattrs != new.xattrs),
        ];
        Ok(aspects.into_iter().filter_map(|(aspect, differs)| differs.then_some(aspect)).collect())
    }

    fn files_differ(&mut self, numbers: [u32; 2], inodes: [&Inode; 2]) -> Result<bool> {
        if let Some(&known) = self.linked.get(&numbers) {
            return Ok(known);
        }
        let differ = inodes[0].size != inodes[1].size || self.contents_differ(inodes)?;
        if inodes.iter().all(|inode| inode.links > 1) {
            self.linked.insert(numbers, differ);
        }
        Ok(differ)
    }

    /// The files are of one size.
    fn contents_differ(&mut self, inodes: [&Inode; 2]) -> Result<bool> {
        let runs = self.both(|volume, side| {
            volume.forget_claims();
            volume.runs(inodes[side])
        })?;
        // What lies between `checked` and `offset` is in doubt, and is read in one piece.
        let (size, mut checked, mut offset, mut piece_size) = (inodes[0].size, 0, 0, FIRST_PIECE_SIZE);
        while offset < size {
            let [(old, old_length), (new, new_length)] =
                self.both(|volume, side| volume.provenance(&runs[side], offset..size))?;
            let (is_same, length) = (old.is_some() && old == new, old_length.min(new_length));
            if !is_same {
                offset += length.min(piece_size);
            }
            if checked < offset && (is_same || offset == size || offset - checked >= piece_size) {
                let [old, new] = self.both(|volume, side| {
                    let mut piece = vec![0; (offset - checked) as usize];
                    volume.read(&runs[side], checked, &mut piece).map(|()| piece)
                })?;
                if old != new {
                    return Ok(true);
                }
                (checked, piece_size) = (offset, PIECE_SIZE.min(2 * piece_size));
            }
            if is_same {
                offset += length;
                checked = offset;
            }
        }
        Ok(false)
    }
}
