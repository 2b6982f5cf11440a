//! Sparse files. GNU tar has kept the list of stored ranges in four places over the years: in the header,
//! in repeated pax records (0.0), in one pax record (0.1), and at the start of the content (1.0).

use std::io::Read;

use super::header::{HEADER_SIZE, Header, number};
use super::pax::{Records, decimal};
use super::{Body, Error, Result};

/// Bounds the memory that one entry can claim: two numbers for each of a million ranges.
const MAX_NUMBERS: usize = 2 << 20;
const MALFORMED: Error = Error::Malformed("sparse map");

pub(super) struct Map {
    size: u64,
    /// An offset and a length for each stored range.
    numbers: Vec<u64>,
}

impl Map {
    /// Checks the map against itself and against the amount of content that the entry has.
    pub fn into_file(self, content_size: u64) -> Result<Body> {
        let (pairs, []) = self.numbers.as_chunks::<2>() else { return Err(MALFORMED) };
        let mut stored = Vec::new();
        let (mut position, mut total) = (0, 0);
        for &[offset, length] in pairs {
            position = offset
                .checked_add(length)
                .filter(|&end| offset >= position && end <= self.size)
                .ok_or(MALFORMED)?;
            total += length;
            stored.push(offset..position);
        }
        if total == content_size { Ok(Body::File { size: self.size, stored }) } else { Err(MALFORMED) }
    }
}

/// The header has room for four ranges, and a flag that says a block with 21 more follows.
pub(super) fn from_gnu_header(header: &Header, input: &mut impl Read) -> Result<Map> {
    let unsigned = |field: &[u8]| number(field).and_then(|value| u64::try_from(value).ok()).ok_or(MALFORMED);
    let mut map = Map { size: unsigned(&header.0[483..495])?, numbers: Vec::new() };
    let (mut block, mut fields) = (header.0, 386..482);
    while map.numbers.len() <= MAX_NUMBERS {
        for pair in block[fields.clone()].chunks(24).take_while(|pair| pair[0] != 0) {
            map.numbers.extend([unsigned(&pair[..12])?, unsigned(&pair[12..])?]);
        }
        if block[fields.end] == 0 {
            return Ok(map);
        }
        input.read_exact(&mut block)?;
        fields = 0..504;
    }
    Err(MALFORMED)
}

/// `None` if the records do not describe a sparse file.
pub(super) fn from_pax(records: &Records, content: &mut impl Read) -> Result<Option<Map>> {
    let Some(size) = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?) else {
        return Ok(None);
    };
    let numbers = if records.get("GNU.sparse.major") == Some(b"1") {
        Some(from_content(content)?)
    } else if let Some(list) = records.get("GNU.sparse.map") {
        list.split(|&byte| byte == b',').map(decimal).collect()
    } else {
        let pairs = records.all("GNU.sparse.offset").zip(records.all("GNU.sparse.numbytes"));
        pairs.flat_map(|(offset, length)| [decimal(offset), decimal(length)]).collect()
    };
    Ok(Some(Map { size, numbers: numbers.ok_or(MALFORMED)? }))
}

/// Decimal lines, padded to a whole block: the count of ranges, and then their numbers.
fn from_content(content: &mut impl Read) -> Result<Vec<u64>> {
    const MAX_DIGITS: usize = 20;
    let mut numbers = Vec::new();
    let mut line = Vec::new();
    while numbers.len() <= MAX_NUMBERS && line.len() <= MAX_DIGITS {
        let mut block = [0; HEADER_SIZE];
        content.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).ok_or(MALFORMED)?);
            line.clear();
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(MALFORMED)
}
