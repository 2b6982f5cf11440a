//! Writing a sealed layer in the shape that overlaybd's own tools publish: a pax tar around a ZFile.
//!
//! Data goes out as it comes, so memory holds only the index and the block table. The same calls give the
//! same bytes: nothing records a time or a UUID.

use std::io::{Seek, Write};

use crate::header::{self, Header};
use crate::{
    Algorithm, DATA_START, ENTRY_SIZE, Extent, MAX_ENTRIES, SECTOR_SIZE, Target, WriteError, entry, tar,
    zfile,
};

/// The index is filled up to a multiple of this, so that the trailer can be read with direct I/O.
const INDEX_UNIT: usize = 4096;

/// A [`SealedWriter`] always has room for this many calls, if none is for more than [`SAFE_LENGTH`] bytes.
pub const SAFE_CALLS: usize = MAX_ENTRIES as usize - INDEX_UNIT / ENTRY_SIZE;
pub const SAFE_LENGTH: u64 = entry::MAX_LENGTH;

/// Takes whole sectors, in ascending order.
pub struct SealedWriter<W> {
    zfile: zfile::writer::Writer<W>,
    disk_size: u64,
    extents: Vec<Extent<Target>>,
    data_end: u64,
}

impl<W: Write + Seek> SealedWriter<W> {
    /// `out` must be empty.
    pub fn new(mut out: W, disk_size: u64, algorithm: Algorithm) -> Result<Self, WriteError> {
        out.write_all(&[0; tar::HEADERS_SIZE])?;
        let mut zfile = zfile::writer::Writer::new(out, algorithm)?;
        let flags = header::IS_HEADER | header::IS_DATA_FILE | header::IS_SEALED;
        zfile.write(&Header::new(flags, disk_size).encode())?;
        Ok(Self { zfile, disk_size, extents: Vec::new(), data_end: DATA_START })
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), WriteError> {
        self.place(offset, data.len() as u64, Target::Data(self.data_end))?;
        self.data_end += data.len() as u64;
        Ok(self.zfile.write(data)?)
    }

    /// Hides what the layers below hold for a range.
    pub fn zero(&mut self, offset: u64, length: u64) -> Result<(), WriteError> {
        self.place(offset, length, Target::Zero)
    }

    /// Returns `out`, flushed, at no promised position.
    pub fn finish(mut self) -> Result<W, WriteError> {
        let mut index = Vec::new();
        self.extents.iter().for_each(|&extent| entry::encode(extent, &mut index));
        while !index.len().is_multiple_of(INDEX_UNIT) {
            index.extend(entry::FILLER);
        }
        let entries = (index.len() / ENTRY_SIZE) as u64;
        if entries > MAX_ENTRIES {
            return Err(WriteError::TooManyEntries(entries));
        }
        let trailer = Header::new(header::TRAILER_FLAGS, self.disk_size);
        self.zfile.write(&index)?;
        self.zfile.write(&Header { index_position: self.data_end, entries, ..trailer }.encode())?;

        let (mut out, zfile_header) = self.zfile.finish()?;
        let size = out.stream_position()? - tar::HEADERS_SIZE as u64;
        out.write_all(&tar::ending(size))?;
        out.rewind()?;
        out.write_all(&tar::headers(size))?;
        out.write_all(&zfile_header)?;
        out.flush()?;
        Ok(out)
    }

    fn place(&mut self, offset: u64, length: u64, value: Target) -> Result<(), WriteError> {
        let follows = self.extents.last().is_none_or(|last| last.end() <= offset);
        let inside = offset.checked_add(length).is_some_and(|end| end <= self.disk_size);
        if !(follows && inside && (offset | length).is_multiple_of(SECTOR_SIZE)) {
            return Err(WriteError::OutOfPlace { offset, length });
        }
        Extent { start: offset, length, value }.append_to(&mut self.extents);
        Ok(())
    }
}
