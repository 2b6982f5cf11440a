//! Writes tars: ustar headers, with pax records for whatever does not fit in one.

use std::io::{self, Write};
use std::ops::Range;

use super::header::{self, HEADER_SIZE};
use super::pax::XATTR_PREFIX;
use super::{Body, Entry};
use crate::ext4::Timestamp;

/// Takes entries, and as a [`Write`], the bytes of the latest one's stored ranges.
pub(crate) struct Writer<W> {
    output: W,
    pub length: u64,
}

/// A header, and the records that have to go before it.
struct Draft {
    bytes: [u8; HEADER_SIZE],
    records: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> Self {
        Self { output, length: 0 }
    }

    pub fn begin(&mut self, entry: &Entry) -> io::Result<()> {
        let Entry { path, body, attributes } = entry;
        let mut draft = Draft::new(match body {
            Body::File { .. } => b'0',
            Body::HardLink { .. } => b'1',
            Body::Symlink { .. } => b'2',
            Body::CharacterDevice { .. } => b'3',
            Body::BlockDevice { .. } => b'4',
            Body::Directory => b'5',
            Body::Fifo => b'6',
        });
        draft.text(header::NAME, "path", path);
        draft.octal(header::MODE, attributes.permissions.into());
        draft.number(header::UID, "uid", attributes.uid.into());
        draft.number(header::GID, "gid", attributes.gid.into());
        match attributes.modified {
            Timestamp { seconds: seconds @ 0.., nanoseconds: 0 } => {
                draft.number(header::MODIFIED, "mtime", seconds.unsigned_abs());
            }
            time => draft.record(b"mtime", decimal_time(time).as_bytes()),
        }
        for (name, value) in &attributes.xattrs {
            draft.record(&[XATTR_PREFIX, name].concat(), value);
        }
        let mut sparse_map = Vec::new();
        match body {
            Body::File { size, stored } => {
                let stored_size: u64 = stored.iter().map(|range| range.end - range.start).sum();
                if stored_size < *size {
                    sparse_map = draft.sparse(path, *size, stored);
                }
                draft.number(header::SIZE, "size", sparse_map.len() as u64 + stored_size);
            }
            Body::HardLink { target } | Body::Symlink { target } => {
                draft.text(header::LINK, "linkpath", target)
            }
            &Body::CharacterDevice { major, minor } | &Body::BlockDevice { major, minor } => {
                draft.octal(header::MAJOR, major.into());
                draft.octal(header::MINOR, minor.into());
            }
            Body::Directory | Body::Fifo => {}
        }

        if !draft.records.is_empty() {
            let mut extension = Draft::new(b'x');
            extension.text(header::NAME, "path", b"PaxHeader");
            extension.octal(header::SIZE, draft.records.len() as u64);
            self.write_header(&extension)?;
            self.write_all(&draft.records)?;
        }
        self.write_header(&draft)?;
        self.write_all(&sparse_map)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.pad()?;
        self.write_all(&[0; 2 * HEADER_SIZE])?;
        Ok(self.output)
    }

    fn write_header(&mut self, draft: &Draft) -> io::Result<()> {
        let mut bytes = draft.bytes;
        bytes[header::CHECKSUM].fill(b' ');
        let sum: u32 = bytes.iter().map(|&byte| u32::from(byte)).sum();
        bytes[header::CHECKSUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
        self.pad()?;
        self.write_all(&bytes)
    }

    fn pad(&mut self) -> io::Result<()> {
        self.write_all(&[0; HEADER_SIZE][..self.length.wrapping_neg() as usize % HEADER_SIZE])
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes).inspect(|&count| self.length += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl Draft {
    fn new(entry_type: u8) -> Self {
        let mut draft = Self { bytes: [0; HEADER_SIZE], records: Vec::new() };
        draft.bytes[header::TYPE] = entry_type;
        draft.bytes[header::MAGIC.start..][..8].copy_from_slice(b"ustar\x0000");
        for field in [header::MODE, header::UID, header::GID, header::SIZE, header::MODIFIED] {
            draft.octal(field, 0);
        }
        draft
    }

    fn text(&mut self, field: Range<usize>, key: &str, text: &[u8]) {
        let fitting = &text[..text.len().min(field.len())];
        self.bytes[field][..fitting.len()].copy_from_slice(fitting);
        if fitting.len() < text.len() {
            self.record(key.as_bytes(), text);
        }
    }

    fn number(&mut self, field: Range<usize>, key: &str, value: u64) {
        if value >> (3 * (field.len() - 1)) == 0 {
            self.octal(field, value);
        } else {
            self.record(key.as_bytes(), value.to_string().as_bytes());
        }
    }

    /// The value must fit.
    fn octal(&mut self, field: Range<usize>, value: u64) {
        let digits = field.len() - 1;
        self.bytes[field].copy_from_slice(format!("{value:0digits$o}\0").as_bytes());
    }

    fn record(&mut self, key: &[u8], value: &[u8]) {
        // The length counts its own digits.
        let rest = key.len() + value.len() + " =\n".len();
        let digits = |number: usize| number.ilog10() as usize + 1;
        let length = rest + digits(rest + digits(rest));
        self.records.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
    }

    /// GNU's sparse format 1.0. Returns the map, which goes before the content.
    fn sparse(&mut self, path: &[u8], size: u64, stored: &[Range<u64>]) -> Vec<u8> {
        self.record(b"GNU.sparse.major", b"1");
        self.record(b"GNU.sparse.minor", b"0");
        self.record(b"GNU.sparse.name", path);
        self.record(b"GNU.sparse.realsize", size.to_string().as_bytes());
        let mut map = format!("{}\n", stored.len() + 1).into_bytes();
        // GNU tar takes the file's size from the end of the last range.
        for range in stored.iter().chain([&(size..size)]) {
            map.extend(format!("{}\n{}\n", range.start, range.end - range.start).bytes());
        }
        map.resize(map.len().next_multiple_of(HEADER_SIZE), 0);
        map
    }
}

fn decimal_time(Timestamp { seconds, nanoseconds }: Timestamp) -> String {
    const BILLION: u128 = 1_000_000_000;
    let total = i128::from(seconds) * BILLION as i128 + i128::from(nanoseconds);
    let (sign, total) = (if total < 0 { "-" } else { "" }, total.unsigned_abs());
    format!("{sign}{}.{:09}", total / BILLION, total % BILLION)
}
