//! The files of an image on this machine: in a folder, or in a tar of one.
//!
//! A plain tar is read in place, so the layers that were converted before are never touched. A compressed
//! one cannot be read out of order; its files are first copied, end to end, into one scratch file that has
//! no name. Either way, no path in an archive is ever used as a path on this machine.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Blob, open};
use crate::apply::clean;
use crate::archive::{self, Body, EndMarker, Reader};
use crate::{Error, Result, scratch_dir, stream};

const MAX_ARCHIVE_SIZE: u64 = 1 << 40;
/// An image takes some three entries for each layer, and an archive may hold many images.
const MAX_MEMBERS: usize = 100_000;
const MAX_PATH: usize = 1024;
const MAX_LINKS: usize = 8;

pub(super) enum Files {
    Folder(PathBuf),
    Archive { path: PathBuf, file: Arc<File>, members: Members },
}

type Members = HashMap<Vec<u8>, Member>;

pub(super) enum Member {
    File(Range<u64>),
    /// `docker save` stores a repeated layer as a symlink.
    Link(Vec<u8>),
}

impl Files {
    pub fn archive(path: &Path) -> Result<Self> {
        let mut file = open(path)?;
        let failed = |source| Error::Archive { path: path.to_owned(), source };
        let members = if stream::is_compressed(&file).map_err(|error| failed(error.into()))? {
            let folder = scratch_dir();
            let unwritable = |source| Error::Write { path: folder.clone(), source };
            let compressed =
                std::mem::replace(&mut file, tempfile::tempfile_in(&folder).map_err(unwritable)?);
            let tar = stream::decompress(compressed).map_err(|error| failed(error.into()))?;
            index(tar, |content| copy_to_end(content, &file)).map_err(|error| match error {
                archive::Error::Read(error) if error.kind() == io::ErrorKind::StorageFull => {
                    unwritable(error)
                }
                error => failed(error),
            })?
        } else {
            index(BufReader::new(&file), Reader::skip_content).map_err(failed)?
        };
        Ok(Self::Archive { path: path.to_owned(), file: Arc::new(file), members })
    }

    pub fn path(&self) -> &Path {
        let (Self::Folder(path) | Self::Archive { path, .. }) = self;
        path
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).exists(),
            Self::Archive { members, .. } => find(members, name).is_some(),
        }
    }

    /// The file and its size. In a folder, `name` must be known to stay inside.
    pub fn open(&self, name: &str) -> Result<(Blob, u64)> {
        match self {
            Self::Folder(folder) => {
                let file = open(&folder.join(name))?;
                let size = file.metadata().map_or(0, |metadata| metadata.len());
                Ok((Box::new(file), size))
            }
            Self::Archive { path, file, members } => {
                let range = find(members, name)
                    .ok_or_else(|| Error::Invalid(format!("{} has no {name:?}", path.display())))?;
                Ok((Box::new(Slice { file: file.clone(), unread: range.clone() }), range.end - range.start))
            }
        }
    }
}

fn index<R: Read>(
    input: R,
    mut place: impl FnMut(&mut Reader<R>) -> std::result::Result<Range<u64>, archive::Error>,
) -> std::result::Result<Members, archive::Error> {
    let mut tar = Reader::new(input, EndMarker::Required, MAX_ARCHIVE_SIZE);
    let mut members = Members::new();
    while let Some(entry) = tar.next_entry()? {
        let member = match entry.body {
            Body::File { .. } => Member::File(place(&mut tar)?),
            Body::HardLink { target } => Member::Link(normal(&target)),
            Body::Symlink { target } => Member::Link(normal(&[&entry.path[..], b"/../", &target].concat())),
            _ => continue,
        };
        let too_long =
            entry.path.len() > MAX_PATH || matches!(&member, Member::Link(to) if to.len() > MAX_PATH);
        if too_long || members.len() == MAX_MEMBERS {
            return Err(archive::Error::Malformed("list of files, too long for the archive of an image"));
        }
        members.insert(normal(&entry.path), member);
    }
    tar.finish().map(|()| members)
}

fn copy_to_end(content: &mut impl Read, mut file: &File) -> std::result::Result<Range<u64>, archive::Error> {
    let start = file.stream_position()?;
    let length = io::copy(&mut BufReader::with_capacity(256 << 10, content), &mut file)?;
    Ok(start..start + length)
}

fn find<'a>(members: &'a Members, name: &str) -> Option<&'a Range<u64>> {
    let mut member = members.get(&normal(name.as_bytes()))?;
    for _ in 0..MAX_LINKS {
        match member {
            Member::File(range) => return Some(range),
            Member::Link(target) => member = members.get(target)?,
        }
    }
    None
}

fn normal(path: &[u8]) -> Vec<u8> {
    clean(path).join(&b'/')
}

struct Slice {
    file: Arc<File>,
    unread: Range<u64>,
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        self.file
            .read_at(&mut buffer[..wanted], self.unread.start)
            .inspect(|&count| self.unread.start += count as u64)
    }
}
