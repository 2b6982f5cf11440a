//! pax extended headers: records of the form `LENGTH KEY=VALUE\n`, in which the length counts the whole
//! record and the value may hold any byte.

use std::collections::BTreeMap;

use super::{Error, Result};
use crate::ext4::Timestamp;

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

/// In their order, because one sparse format repeats its keys.
#[derive(Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let (key, value);
            (key, value, bytes) = split_record(bytes).ok_or(Error::Malformed("pax record"))?;
            records.push((key.to_vec(), value.to_vec()));
        }
        Ok(Self(records))
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(name, _)| name == key.as_bytes()).map(|(_, value)| value.as_slice())
    }

    /// An empty value means that the header's own field holds.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.all(key).last().filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(|value| decimal(value).ok_or(Error::Malformed("pax number"))).transpose()
    }

    pub fn time(&self, key: &str) -> Result<Option<Timestamp>> {
        self.get(key).map(|value| timestamp(value).ok_or(Error::Malformed("pax time"))).transpose()
    }

    pub fn xattrs(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        let records = self.0.iter();
        records
            .filter_map(|(key, value)| Some((key.strip_prefix(XATTR_PREFIX)?.to_vec(), value.clone())))
            .collect()
    }
}

pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The first record's key and value, and what follows it.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = bytes.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?.try_into().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

/// Seconds, perhaps negative, with a fraction of any length.
fn timestamp(text: &[u8]) -> Option<Timestamp> {
    const BILLION: u32 = 1_000_000_000;
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(if whole.starts_with('-') && nanoseconds > 0 {
        Timestamp { seconds: seconds.checked_sub(1)?, nanoseconds: BILLION - nanoseconds }
    } else {
        Timestamp { seconds, nanoseconds }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_newlines() {
        let records = Records::parse(b"12 path=a\nb\n8 uid=7\n").unwrap();
        assert_eq!(records.get("path"), Some(&b"a\nb"[..]));
        assert_eq!(records.number("uid").unwrap(), Some(7));
    }

    #[test]
    fn a_wrong_length_is_refused() {
        for bytes in [&b"0 a=b\n"[..], b"5 a=b\n", b"7 a=b\n", b"x a=b\n", b"6 abc\n"] {
            assert!(Records::parse(bytes).is_err(), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn times_keep_their_fraction_and_sign() {
        let time = |seconds, nanoseconds| Some(Timestamp { seconds, nanoseconds });
        assert_eq!(timestamp(b"5"), time(5, 0));
        assert_eq!(timestamp(b"5.1234567899"), time(5, 123_456_789));
        assert_eq!(timestamp(b"-0.25"), time(-1, 750_000_000));
        assert_eq!(timestamp(b"5.x"), None);
    }
}
