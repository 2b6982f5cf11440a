//! The 512-byte tar header.

use std::ops::Range;

use super::{Error, Result};

pub(super) const HEADER_SIZE: usize = 512;

pub(super) const NAME: Range<usize> = 0..100;
pub(super) const MODE: Range<usize> = 100..108;
pub(super) const UID: Range<usize> = 108..116;
pub(super) const GID: Range<usize> = 116..124;
pub(super) const SIZE: Range<usize> = 124..136;
pub(super) const MODIFIED: Range<usize> = 136..148;
pub(super) const CHECKSUM: Range<usize> = 148..156;
pub(super) const TYPE: usize = 156;
pub(super) const LINK: Range<usize> = 157..257;
pub(super) const MAGIC: Range<usize> = 257..263;
pub(super) const MAJOR: Range<usize> = 329..337;
pub(super) const MINOR: Range<usize> = 337..345;
/// Only in ustar; GNU has other fields here.
const PREFIX: Range<usize> = 345..500;
/// GNU's times of access and change.
const GNU_TIMES: [Range<usize>; 2] = [345..357, 357..369];

pub(super) struct Header(pub [u8; HEADER_SIZE]);

impl Header {
    pub fn new(bytes: [u8; HEADER_SIZE]) -> Result<Self> {
        let mut blanked = bytes;
        blanked[CHECKSUM].fill(b' ');
        // Some old programs summed signed bytes.
        let unsigned: i64 = blanked.iter().map(|&byte| i64::from(byte)).sum();
        let signed: i64 = blanked.iter().map(|&byte| i64::from(byte as i8)).sum();
        match number(&bytes[CHECKSUM]) {
            Some(sum) if sum == unsigned || sum == signed => Ok(Self(bytes)),
            _ => Err(Error::Checksum),
        }
    }

    pub fn entry_type(&self) -> u8 {
        self.0[TYPE]
    }

    pub fn path(&self) -> Vec<u8> {
        let (prefix, name) = (until_nul(&self.0[PREFIX]), until_nul(&self.0[NAME]));
        let has_prefix = match &self.0[MAGIC] {
            b"ustar\0" => true,
            // Go before 1.8, and so Docker before 17.06, put a prefix in GNU headers too.
            b"ustar " => {
                prefix.is_ascii() && GNU_TIMES.into_iter().any(|time| number(&self.0[time]).is_none())
            }
            _ => false,
        };
        if has_prefix && !prefix.is_empty() { [prefix, b"/", name].concat() } else { name.into() }
    }

    pub fn link(&self) -> &[u8] {
        until_nul(&self.0[LINK])
    }

    pub fn permissions(&self) -> Result<u16> {
        Ok((self.field::<u64>(MODE, "mode")? & 0o7777) as u16)
    }

    pub fn uid(&self) -> Result<u64> {
        self.field(UID, "owner")
    }

    pub fn gid(&self) -> Result<u64> {
        self.field(GID, "owner")
    }

    pub fn size(&self) -> Result<u64> {
        self.field(SIZE, "size")
    }

    pub fn modified(&self) -> Result<i64> {
        self.field(MODIFIED, "time")
    }

    pub fn device(&self) -> Result<(u32, u32)> {
        Ok((self.field(MAJOR, "device number")?, self.field(MINOR, "device number")?))
    }

    fn field<T: TryFrom<i64>>(&self, range: Range<usize>, what: &'static str) -> Result<T> {
        number(&self.0[range]).and_then(|value| value.try_into().ok()).ok_or(Error::Malformed(what))
    }
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Octal text, or if the top bit is set, a big-endian two's complement number in the other bits.
pub(super) fn number(field: &[u8]) -> Option<i64> {
    let (&first, rest) = field.split_first()?;
    if first & 0x80 != 0 {
        let top = i64::from((first << 1) as i8 >> 1);
        return rest.iter().try_fold(top, |value, &byte| value.checked_mul(256)?.checked_add(byte.into()));
    }
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok()?.try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_or_base_256() {
        assert_eq!(number(b" 0644 \0\0"), Some(0o644));
        assert_eq!(number(&[0; 8]), Some(0));
        assert_eq!(number(&[0x80, 0, 0, 2, 0, 0, 0, 1]), Some((2 << 32) + 1));
        assert_eq!(number(&[0xff; 12]), Some(-1));
        assert_eq!(number(&[0x81; 12]), None);
        assert_eq!(number(b"0009"), None);
    }
}
