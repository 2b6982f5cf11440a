//! A streaming tar reader for image layers: v7, ustar, GNU and pax, with GNU's four sparse formats.
//!
//! The `tar` crate is not enough here. It splits pax records at newlines, which breaks binary extended
//! attributes (a capability set or an ACL can hold the byte 10); it has no pax sparse files; and it reads
//! extension headers of any size into memory. Where readers disagree, this one does as Go's does, since
//! that is what Docker unpacks with.

mod header;
mod pax;
mod sparse;
mod write;

use std::io::{self, ErrorKind, Read, Seek};
use std::ops::Range;

use header::{HEADER_SIZE, Header};
use pax::Records;
pub(crate) use write::Writer;

use crate::ext4::{Attributes, Timestamp};

/// The most that a long name or a set of pax records may take. Go has the same limit.
const MAX_EXTENSION_SIZE: u64 = 1 << 20;
const MAX_EXTENSION_HEADERS: u32 = 16;
/// The largest images in common use have about a million.
pub(crate) const MAX_ENTRIES: u64 = 10_000_000;
/// Tar programs fill up the last record, which is 10 KiB unless they are told otherwise.
const MAX_TRAILER_SIZE: u64 = 64 << 20;

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the archive is cut short")]
    Cut,
    #[error("a header has the wrong checksum, so the archive is damaged or is not a tar")]
    Checksum,
    #[error("the archive is damaged: bad {0}")]
    Malformed(&'static str),
    #[error("the archive has an entry of the unknown type {0:?}")]
    EntryType(char),
    #[error("the archive unpacks to more than {} MiB, the size of the disk; import with a larger disk size", .0 >> 20)]
    TooLarge(u64),
    #[error("the archive has more than 10 million entries")]
    TooManyEntries,
    #[error("the archive cannot be read or decompressed")]
    Read(#[source] io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Cut } else { Self::Read(error) }
    }
}

/// Whether an archive may stop after any entry, without the block of zeros that marks its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EndMarker {
    /// The marker is the only sign that the archive is whole.
    Required,
    /// A digest vouches for the archive. Some image builders leave the marker out.
    Optional,
}

pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub body: Body,
    pub attributes: Attributes,
}

pub(crate) enum Body {
    /// The reader now yields the bytes of the `stored` ranges, which ascend and lie within `size`.
    File {
        size: u64,
        stored: Vec<Range<u64>>,
    },
    Directory,
    Symlink {
        target: Vec<u8>,
    },
    HardLink {
        target: Vec<u8>,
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

/// Yields entries, and as a [`Read`], the content of the latest one.
pub(crate) struct Reader<R> {
    input: R,
    end_marker: EndMarker,
    /// What is left of the current entry: content, and then padding up to the next header.
    unread: u64,
    padding: u64,
    max_size: u64,
    /// What the headers so far have announced.
    size: u64,
    entries: u64,
}

/// What the headers before an entry's own said about it.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    records: Records,
}

impl<R: Read> Reader<R> {
    /// An archive whose content is over `max_size` is refused at the header that says so.
    pub fn new(input: R, end_marker: EndMarker, max_size: u64) -> Self {
        Self { input, end_marker, unread: 0, padding: 0, max_size, size: 0, entries: 0 }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut pending: Option<Extensions> = None;
        let mut extension_headers = 0;
        while let Some(header) = self.next_header()? {
            let extends = matches!(header.entry_type(), b'L' | b'K' | b'x');
            self.entries += u64::from(!extends);
            extension_headers += u32::from(extends);
            if self.entries > MAX_ENTRIES {
                return Err(Error::TooManyEntries);
            }
            if extension_headers > MAX_EXTENSION_HEADERS {
                return Err(Error::Malformed("run of extension headers"));
            }
            match header.entry_type() {
                b'L' => pending.get_or_insert_default().path = Some(self.long_name(&header)?),
                b'K' => pending.get_or_insert_default().link = Some(self.long_name(&header)?),
                b'x' => pending.get_or_insert_default().records = Records::parse(&self.extension(&header)?)?,
                // Global records (`git archive` leaves its commit in one) and volume labels
                b'g' | b'V' => self.begin_content(header.size()?)?,
                _ => return self.entry(&header, pending.unwrap_or_default()).map(Some),
            }
        }
        if pending.is_some() { Err(Error::Cut) } else { Ok(None) }
    }

    /// Reads what follows the last entry, so that a digest or a decompressor's checksum sees all of it.
    pub fn finish(mut self) -> Result<()> {
        match io::copy(&mut self.input.by_ref().take(MAX_TRAILER_SIZE), &mut io::sink())? {
            MAX_TRAILER_SIZE => Err(Error::Malformed("end, with 64 MiB or more after it")),
            _ => Ok(()),
        }
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        if self.unread > 0 {
            io::copy(self, &mut io::sink())?;
        }
        let padding = std::mem::take(&mut self.padding);
        let mut bytes = Vec::with_capacity(2 * HEADER_SIZE);
        self.input.by_ref().take(padding + HEADER_SIZE as u64).read_to_end(&mut bytes)?;
        let bytes = bytes.get(padding as usize..).unwrap_or_default();
        match <[u8; HEADER_SIZE]>::try_from(bytes) {
            Ok(bytes) if bytes == [0; HEADER_SIZE] => self.expect_end().map(|()| None),
            Ok(bytes) => Header::new(bytes).map(Some),
            Err(_) if bytes.is_empty() && self.end_marker == EndMarker::Optional => Ok(None),
            Err(_) => Err(Error::Cut),
        }
    }

    /// One block of zeros with more after it is a header that was wiped, not the end.
    fn expect_end(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.input.by_ref().take(HEADER_SIZE as u64).read_to_end(&mut bytes)?;
        if bytes.iter().all(|&byte| byte == 0) { Ok(()) } else { Err(Error::Malformed("end marker")) }
    }

    fn begin_content(&mut self, size: u64) -> Result<()> {
        self.unread = size;
        self.padding = size.wrapping_neg() % HEADER_SIZE as u64;
        self.size = self.size.saturating_add(size);
        if self.size > self.max_size { Err(Error::TooLarge(self.max_size)) } else { Ok(()) }
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = header.size()?;
        if size > MAX_EXTENSION_SIZE {
            return Err(Error::Malformed("extension header, over 1 MiB"));
        }
        self.begin_content(size)?;
        let mut bytes = vec![0; size as usize];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn long_name(&mut self, header: &Header) -> Result<Vec<u8>> {
        Ok(header::until_nul(&self.extension(header)?).to_vec())
    }

    fn entry(&mut self, header: &Header, extensions: Extensions) -> Result<Entry> {
        let Extensions { path, link, records } = extensions;
        let path = (records.get("GNU.sparse.name").map(Vec::from))
            .or(path)
            .or_else(|| records.get("path").map(Vec::from))
            .unwrap_or_else(|| header.path());
        let target = link.unwrap_or_else(|| records.get("linkpath").unwrap_or(header.link()).to_vec());
        let id = |key, in_header: Result<u64>| {
            u32::try_from(records.number(key)?.map_or(in_header, Ok)?).map_err(|_| Error::Malformed("owner"))
        };
        let attributes = Attributes {
            permissions: header.permissions()?,
            uid: id("uid", header.uid())?,
            gid: id("gid", header.gid())?,
            modified: match records.time("mtime")? {
                Some(time) => time,
                None => Timestamp { seconds: header.modified()?, nanoseconds: 0 },
            },
            xattrs: records.xattrs(),
        };
        // Only files have content, whatever the size field of another type says.
        let body = match header.entry_type() {
            0 if path.ends_with(b"/") => Body::Directory,
            0 | b'0' | b'7' | b'S' => self.file(header, &records)?,
            b'1' => Body::HardLink { target },
            b'2' => Body::Symlink { target },
            b'3' => header.device().map(|(major, minor)| Body::CharacterDevice { major, minor })?,
            b'4' => header.device().map(|(major, minor)| Body::BlockDevice { major, minor })?,
            b'5' => Body::Directory,
            b'6' => Body::Fifo,
            other => return Err(Error::EntryType(other.into())),
        };
        Ok(Entry { path, body, attributes })
    }

    fn file(&mut self, header: &Header, records: &Records) -> Result<Body> {
        let size = records.number("size")?.map_or_else(|| header.size(), Ok)?;
        self.begin_content(size)?;
        let map = if header.entry_type() == b'S' {
            // This map's extra blocks are not counted in the entry's size.
            Some(sparse::from_gnu_header(header, &mut self.input)?)
        } else {
            sparse::from_pax(records, self)?
        };
        match map {
            Some(map) => map.into_file(self.unread),
            None => Ok(Body::File { size, stored: std::iter::once(0..size).collect() }),
        }
    }
}

impl<R: Read + Seek> Reader<R> {
    /// Passes over the current entry's content without reading it, and returns where it lies in the input.
    pub fn skip_content(&mut self) -> Result<Range<u64>> {
        let start = self.input.stream_position()?;
        let end = start.saturating_add(std::mem::take(&mut self.unread));
        self.input.seek(io::SeekFrom::Start(end))?;
        Ok(start..end)
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.unread.min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        match self.input.read(&mut buffer[..wanted])? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            count => {
                self.unread -= count as u64;
                Ok(count)
            }
        }
    }
}
