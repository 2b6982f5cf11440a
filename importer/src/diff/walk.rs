//! Walks two trees side by side, in the order of their paths' bytes.
//!
//! That is not quite depth first: `a.txt` comes between `a` and `a/b`. So a directory is entered only once the
//! names that sort before its children have had their turn.

use std::collections::HashSet;

use aenv_registry_cache::BLOCK_SIZE;

use super::compare::{Failure, Pair};
use super::{Change, ChangeKind, Diff, DiffError, FileType};
use crate::archive::MAX_ENTRIES;
use crate::ext4::Kind;
use crate::ext4::read::{self, Inode, Volume};

/// Of the directories on the way to any one file, together. It bounds depth and memory alike.
const MAX_OPEN_BYTES: u64 = 512 << 20;
/// With paths of so many bytes in all, the list is cut short whatever its limit.
const MAX_LISTED_BYTES: usize = 64 << 20;

/// What the old tree has, and what the new one has.
type Sides<T> = [Option<T>; 2];

struct Walk<'a, 'disk> {
    pair: Pair<'disk>,
    prefix: &'a [Vec<u8>],
    path: Vec<u8>,
    /// The directories on the way to `path`.
    open: Vec<OpenDirectory>,
    entered: [HashSet<u32>; 2],
    names: [u64; 2],
}

struct OpenDirectory {
    /// With its slash.
    path_length: usize,
    /// With those above it.
    bytes: u64,
    /// For each side, names and inode numbers, the first last.
    remaining: [Vec<(Vec<u8>, u32)>; 2],
    /// Subdirectories that are still to be entered, each name with its slash, the first last.
    deferred: Vec<(Vec<u8>, Sides<u32>)>,
}

enum Step {
    Visit(Vec<u8>, Sides<u32>),
    Enter(Vec<u8>, Sides<u32>),
}

impl OpenDirectory {
    fn next(&mut self) -> Option<Step> {
        let first = self.remaining.iter().filter_map(|side| Some(&side.last()?.0)).min().cloned();
        let is_due = |(name, _): &mut (Vec<u8>, _)| first.as_ref().is_none_or(|first| *name < *first);
        if let Some((name, numbers)) = self.deferred.pop_if(is_due) {
            return Some(Step::Enter(name, numbers));
        }
        let name = first?;
        let numbers = self.remaining.each_mut().map(|side| Some(side.pop_if(|entry| entry.0 == name)?.1));
        Some(Step::Visit(name, numbers))
    }
}

pub(super) fn changes(pair: Pair, prefix: &[Vec<u8>], limit: usize) -> Result<Diff, DiffError> {
    // Above the root is a directory in which it has the empty name.
    let remaining = [(); 2].map(|()| vec![(Vec::new(), Volume::ROOT)]);
    let open = vec![OpenDirectory { path_length: 0, bytes: 0, remaining, deferred: Vec::new() }];
    let mut walk = Walk { pair, prefix, path: Vec::new(), open, entered: Default::default(), names: [0; 2] };
    let (mut diff, mut listed_bytes) = (Diff::default(), 0);
    while let Some(change) = walk.next_change()? {
        listed_bytes += change.path.len();
        if diff.changes.len() == limit || listed_bytes > MAX_LISTED_BYTES {
            diff.truncated = true;
            break;
        }
        diff.changes.push(change);
    }
    Ok(diff)
}

impl Walk<'_, '_> {
    fn next_change(&mut self) -> Result<Option<Change>, DiffError> {
        while let Some(parent) = self.open.last_mut() {
            self.path.truncate(parent.path_length);
            match parent.next() {
                None => drop(self.open.pop()),
                Some(Step::Enter(name, numbers)) => {
                    self.path.extend(name);
                    self.enter(numbers)?;
                }
                Some(Step::Visit(name, numbers)) => {
                    self.path.extend(&name);
                    let change =
                        self.visit(name, numbers).map_err(|failure| failure.at(self.shown_path()))?;
                    if change.is_some() {
                        return Ok(change);
                    }
                }
            }
        }
        Ok(None)
    }

    fn visit(&mut self, mut name: Vec<u8>, numbers: Sides<u32>) -> Result<Option<Change>, Failure> {
        let (depth, inodes) = (self.open.len() - 1, self.inodes(numbers)?);
        let is_directory =
            |side: usize| inodes[side].as_ref().is_some_and(|it| it.kind == Some(Kind::Directory));
        let directories = [0, 1].map(|side| numbers[side].filter(|_| is_directory(side)));
        if let (0, Some(side)) = (depth, directories.iter().position(Option::is_none)) {
            return Err(Failure { side, error: read::Error::Corrupt("root directory") });
        }
        if directories != [None; 2] {
            name.push(b'/');
            self.open[depth].deferred.push((name, directories));
        }

        let (kind, inode) = match (numbers, &inodes) {
            _ if depth < self.prefix.len() => return Ok(None),
            ([Some(old_number), Some(new_number)], [Some(old), Some(new)]) => {
                match self.pair.aspects([old_number, new_number], [old, new])? {
                    aspects if aspects.is_empty() => return Ok(None),
                    aspects => (ChangeKind::Modified(aspects), new),
                }
            }
            (_, [_, Some(new)]) => (ChangeKind::Added, new),
            (_, [Some(old), None]) => (ChangeKind::Removed, old),
            (_, [None, None]) => unreachable!("the name came from one of the trees"),
        };
        let (file_type, size) = match inode.kind {
            Some(Kind::File) => (FileType::File, inode.size),
            Some(Kind::Symlink) => (FileType::Symlink, inode.size),
            Some(Kind::Directory) => (FileType::Directory, 0),
            _ => (FileType::Other, 0),
        };
        Ok(Some(Change { path: self.shown_path().into(), kind, file_type, size }))
    }

    fn enter(&mut self, numbers: Sides<u32>) -> Result<(), DiffError> {
        let inodes = self.inodes(numbers).map_err(|failure| failure.at(&self.path))?;
        let (depth, size) = (self.open.len() - 1, inodes.iter().flatten().map(|inode| inode.size).max());
        let bytes = self.open[depth].bytes + size.unwrap_or(0).next_multiple_of(BLOCK_SIZE);
        if bytes > MAX_OPEN_BYTES {
            return Err(DiffError::Limit("more than 512 MiB of directories on the way to one file"));
        }
        let listed = self.pair.both(|volume, side| {
            let (Some(number), Some(inode)) = (numbers[side], &inodes[side]) else { return Ok(Vec::new()) };
            if !self.entered[side].insert(number) {
                return Err(read::Error::Corrupt("directory, which has two names"));
            }
            volume.forget_claims();
            let mut entries = volume.entries(inode)?;
            entries.retain(|(name, _)| self.prefix.get(depth).is_none_or(|wanted| name == wanted));
            entries.reverse();
            self.names[side] += entries.len() as u64;
            Ok(entries)
        });
        let remaining = listed.map_err(|failure| failure.at(&self.path))?;
        if self.names.iter().any(|&names| names > MAX_ENTRIES) {
            return Err(DiffError::Limit("more than 10 million entries"));
        }
        self.open.push(OpenDirectory {
            path_length: self.path.len(),
            bytes,
            remaining,
            deferred: Vec::new(),
        });
        Ok(())
    }

    fn inodes(&mut self, numbers: Sides<u32>) -> Result<Sides<Inode>, Failure> {
        self.pair.both(|volume, side| numbers[side].map(|number| volume.inode(number)).transpose())
    }

    fn shown_path(&self) -> &[u8] {
        if self.path.is_empty() { b"/" } else { &self.path }
    }
}
