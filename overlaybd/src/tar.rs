//! The tar wrapper that lets a layer pass for an ordinary one in a registry.
//!
//! The layer is the archive's first member. It starts at byte 512, or at 1536 if a pax header and one block
//! of records come first; overlaybd looks nowhere else, so this is not a general tar reader.

use std::ops::Range;

use crate::LayerError;

const BLOCK: usize = 512;
/// The length of the pax form's headers, which is the form that is written.
pub const HEADERS_SIZE: usize = 3 * BLOCK;

const SIZE: Range<usize> = 124..136;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const MAGIC: Range<usize> = 257..265;
const MAX_OCTAL_SIZE: u64 = (1 << 33) - 1;

/// Where the layer lies in a blob that starts with `head`: all of it, unless the blob is a tar.
pub fn payload(head: &[u8], blob_size: u64) -> Result<Range<u64>, LayerError> {
    let Some(first) = head.first_chunk().filter(|block| is_header(block)) else { return Ok(0..blob_size) };
    let (start, size) = if first[TYPE] == b'x' {
        let headers = head.first_chunk::<HEADERS_SIZE>().ok_or(LayerError::Cut)?;
        let [_, records, member] = headers.as_chunks::<BLOCK>().0 else { unreachable!("three blocks") };
        let records = octal(&first[SIZE]).and_then(|length| records.get(..usize::try_from(length).ok()?));
        let records = records.filter(|_| is_header(member));
        (HEADERS_SIZE as u64, records.and_then(|records| pax_size(records).or(octal(&member[SIZE]))))
    } else {
        (BLOCK as u64, octal(&first[SIZE]))
    };
    let end = size.ok_or(LayerError::Damaged("tar header"))?.checked_add(start);
    end.filter(|&end| end <= blob_size).map(|end| start..end).ok_or(LayerError::Cut)
}

/// What goes before a layer of `size` bytes.
pub fn headers(size: u64) -> Vec<u8> {
    // A record counts its own length, and with twenty digits that length never changes.
    let mut records = format!("29 size={size:020}\n").into_bytes();
    let pax = header("overlaybd.pax", b'x', records.len() as u64);
    records.resize(BLOCK, 0);
    let member = header("overlaybd.commit", b'0', if size > MAX_OCTAL_SIZE { 0 } else { size });
    [&pax[..], &records, &member].concat()
}

/// What goes after it.
pub fn ending(size: u64) -> Vec<u8> {
    vec![0; (size.next_multiple_of(BLOCK as u64) - size) as usize + 2 * BLOCK]
}

fn header(name: &str, kind: u8, size: u64) -> [u8; BLOCK] {
    let mut block = [0; BLOCK];
    block[..name.len()].copy_from_slice(name.as_bytes());
    // Mode, owner, group, size and time.
    let numbers = format!("{:07o}\0{:07o}\0{:07o}\0{size:011o}\0{:011o}\0", 0o644, 0, 0, 0);
    block[100..CHECKSUM.start].copy_from_slice(numbers.as_bytes());
    block[TYPE] = kind;
    block[MAGIC].copy_from_slice(b"ustar\x0000");
    let sum = format!("{:06o}\0 ", checksum(&block));
    block[CHECKSUM].copy_from_slice(sum.as_bytes());
    block
}

fn is_header(block: &[u8; BLOCK]) -> bool {
    let magic = &block[MAGIC];
    magic.starts_with(b"ustar") && magic.ends_with(b"00") && octal(&block[CHECKSUM]) == Some(checksum(block))
}

fn checksum(block: &[u8; BLOCK]) -> u64 {
    let counted =
        block.iter().enumerate().map(|(at, &byte)| if CHECKSUM.contains(&at) { b' ' } else { byte });
    counted.map(u64::from).sum()
}

fn octal(field: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(field).ok()?.trim_matches([' ', '\0']), 8).ok()
}

fn pax_size(mut records: &[u8]) -> Option<u64> {
    loop {
        let digits = records.iter().position(|&byte| byte == b' ')?;
        let length = str::from_utf8(&records[..digits]).ok()?.parse().ok()?;
        let record = records.split_off(..length)?.get(digits + 1..)?;
        if let Some(value) = record.strip_prefix(b"size=") {
            return str::from_utf8(value).ok()?.trim().parse().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_too_large_for_ustar_comes_back() {
        assert_eq!(payload(&headers(1 << 40), u64::MAX), Ok(1536..1536 + (1 << 40)));
        assert_eq!(payload(&headers(u64::MAX), u64::MAX), Err(LayerError::Cut));
        assert_eq!(payload(&headers(10), 1545), Err(LayerError::Cut));
    }

    #[test]
    fn a_record_that_claims_no_length_ends_the_search() {
        assert_eq!(pax_size(b"0 a=b\n10 size=1\n"), None);
        assert_eq!(pax_size(b"6 a=b\n10 size=1\n"), Some(1));
    }
}
