//! Turns the filesystem on a disk into one tar. Names are sorted, so the same tree gives the same bytes.

use std::collections::hash_map::Entry as Slot;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::ops::Range;

use crate::apply::{MAX_DEPTH, WHITEOUT, printable};
use crate::archive::{Body, Entry, MAX_ENTRIES, Writer};
use crate::ext4::Kind;
use crate::ext4::read::{self, Inode, Manner, ReadAt, Run, Volume};

const PIECE_SIZE: u64 = 4 << 20;
/// Shorter holes are written as zeros, since not every reader of tars knows sparse files.
const MIN_HOLE_SIZE: u64 = 1 << 20;
/// Go's reader takes a sparse map of up to 1 MiB.
const MAX_RANGES: usize = 30_000;
const LOST_AND_FOUND: &[u8] = b"lost+found";

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error(transparent)]
    Filesystem(#[from] read::Error),
    #[error("the tree {0}")]
    Limit(&'static str),
    #[error("cannot write the layer")]
    Write(#[from] io::Error),
    #[error("cannot export {path:?}")]
    Entry { path: String, source: Box<TreeError> },
}

type Result<T> = std::result::Result<T, TreeError>;

/// What a user should know about an exported tree.
#[derive(Clone, Debug, Default)]
pub struct TreeReport {
    pub entries: u64,
    /// Not 0 only if the disk was captured while it was mounted.
    pub replayed_transactions: u32,
    /// Sockets, names that would read as whiteouts, and attributes with `=` in their names: a layer cannot
    /// hold any of them.
    pub left_out: u64,
}

struct Walk<'a, W> {
    volume: Volume<'a>,
    tar: Writer<W>,
    /// Long paths and short holes make a tar larger than its disk, and a hostile disk could do so without end.
    max_length: u64,
    /// The directories on the way to the current entry.
    open: Vec<OpenDirectory>,
    directories: HashSet<u32>,
    /// The first path of each inode that has several.
    linked: HashMap<u32, Vec<u8>>,
    report: TreeReport,
}

struct OpenDirectory {
    path_length: usize,
    /// Names and inode numbers.
    remaining: std::vec::IntoIter<(Vec<u8>, u32)>,
}

pub(crate) fn write_tar<W: Write>(disk: &dyn ReadAt, disk_size: u64, output: W) -> Result<(W, TreeReport)> {
    let volume = Volume::open(disk, disk_size, Manner::WHOLE)?;
    let mut walk = Walk {
        report: TreeReport { replayed_transactions: volume.replayed, ..TreeReport::default() },
        volume,
        tar: Writer::new(output),
        max_length: disk_size.saturating_mul(2),
        open: Vec::new(),
        directories: HashSet::new(),
        linked: HashMap::new(),
    };
    let mut path = Vec::new();
    walk.visit(&mut path, Volume::ROOT)?;
    while let Some(parent) = walk.open.last_mut() {
        let Some((name, number)) = parent.remaining.next() else {
            walk.open.pop();
            continue;
        };
        path.truncate(parent.path_length);
        path.extend(&name);
        if name.starts_with(WHITEOUT) {
            walk.leave_out(&path, "its name would read as a whiteout");
        } else if let Err(error) = walk.visit(&mut path, number) {
            return Err(TreeError::Entry { path: printable(&path), source: error.into() });
        }
    }
    Ok((walk.tar.finish()?, walk.report))
}

impl<W: Write> Walk<'_, W> {
    /// Adds a slash to the path of a directory.
    fn visit(&mut self, path: &mut Vec<u8>, number: u32) -> Result<()> {
        if self.report.entries + self.report.left_out >= MAX_ENTRIES {
            return Err(TreeError::Limit("has more than 10 million entries"));
        }
        let inode = self.volume.inode(number)?;
        if path.is_empty() && inode.kind != Some(Kind::Directory) {
            return Err(read::Error::Corrupt("root directory").into());
        }
        let Some(kind) = inode.kind else {
            self.leave_out(path, "it is a socket");
            return Ok(());
        };
        let mut runs = Vec::new();
        let (major, minor) = inode.device();
        let body = match kind {
            Kind::Directory => match self.enter(path, number, &inode)? {
                Some(body) => body,
                None => return Ok(()),
            },
            _ if let Some(target) = self.earlier_path(path, number, &inode) => Body::HardLink { target },
            Kind::File => {
                runs = self.volume.runs(&inode)?;
                Body::File { size: inode.size, stored: stored_ranges(&runs, inode.size) }
            }
            Kind::Symlink => Body::Symlink { target: self.volume.symlink_target(&inode)? },
            Kind::CharacterDevice => Body::CharacterDevice { major, minor },
            Kind::BlockDevice => Body::BlockDevice { major, minor },
            Kind::Fifo => Body::Fifo,
        };
        let mut attributes = self.volume.attributes(&inode)?;
        for _ in attributes.xattrs.extract_if(.., |name, _| name.contains(&b'=') || name.contains(&0)) {
            self.leave_out(path, "one of its extended attributes has `=` in its name");
        }
        let entry =
            Entry { path: if path.is_empty() { b"./".into() } else { path.clone() }, body, attributes };
        self.write(&entry, &runs)
    }

    /// `None` for an empty `/lost+found`, which belongs to the filesystem and not to the image.
    fn enter(&mut self, path: &mut Vec<u8>, number: u32, inode: &Inode) -> Result<Option<Body>> {
        if !self.directories.insert(number) {
            return Err(read::Error::Corrupt("directory, which has two names").into());
        }
        if self.open.len() > MAX_DEPTH {
            return Err(TreeError::Limit("is more than 2048 directories deep"));
        }
        let entries = self.volume.entries(inode)?;
        if entries.is_empty() && path == LOST_AND_FOUND {
            return Ok(None);
        }
        if !path.is_empty() {
            path.push(b'/');
        }
        self.open.push(OpenDirectory { path_length: path.len(), remaining: entries.into_iter() });
        Ok(Some(Body::Directory))
    }

    fn earlier_path(&mut self, path: &[u8], number: u32, inode: &Inode) -> Option<Vec<u8>> {
        match self.linked.entry(number) {
            Slot::Occupied(first) => return Some(first.get().clone()),
            Slot::Vacant(slot) if inode.links > 1 => _ = slot.insert(path.to_vec()),
            Slot::Vacant(_) => {}
        }
        None
    }

    fn write(&mut self, entry: &Entry, runs: &[Run]) -> Result<()> {
        let stored = if let Body::File { stored, .. } = &entry.body { &stored[..] } else { &[] };
        if self.tar.length + stored.iter().map(|range| range.end - range.start).sum::<u64>() > self.max_length
        {
            return Err(TreeError::Limit("would make a tar of more than twice the disk's size"));
        }
        self.tar.begin(entry)?;
        let mut piece = Vec::new();
        for range in stored {
            for offset in range.clone().step_by(PIECE_SIZE as usize) {
                piece.resize(PIECE_SIZE.min(range.end - offset) as usize, 0);
                self.volume.read(runs, offset, &mut piece)?;
                self.tar.write_all(&piece)?;
            }
        }
        self.report.entries += 1;
        Ok(())
    }

    fn leave_out(&mut self, path: &[u8], reason: &str) {
        const LOGGED: u64 = 20;
        self.report.left_out += 1;
        if self.report.left_out <= LOGGED {
            tracing::warn!("a layer cannot hold all of {:?}: {reason}", printable(path));
        }
    }
}

/// The ranges of a file to put in the tar: all but its long holes.
fn stored_ranges(runs: &[Run], size: u64) -> Vec<Range<u64>> {
    let mut min_hole_size = MIN_HOLE_SIZE;
    loop {
        let mut ranges = Vec::new();
        let mut current = 0..0;
        for next in runs.iter().map(|run| run.offset..run.end()).chain(std::iter::once(size..size)) {
            if next.start - current.end < min_hole_size {
                current.end = next.end;
            } else {
                ranges.push(std::mem::replace(&mut current, next));
            }
        }
        ranges.push(current);
        ranges.retain(|range| !range.is_empty());
        if ranges.len() <= MAX_RANGES {
            return ranges;
        }
        min_hole_size *= 2;
    }
}
