//! Extended attributes, from the spare bytes of an inode and from its attribute block.

use std::collections::BTreeMap;

use super::{Error, Inode, Result, Volume};
use crate::ext4::field::Fields;
use crate::ext4::xattr::{BLOCK_HEADER, ENTRY_HEADER, MAGIC};

type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

const BAD_XATTR: Error = Error::Corrupt("extended attribute");

impl Volume<'_> {
    pub(super) fn xattrs(&mut self, inode: &Inode) -> Result<Xattrs> {
        let mut xattrs = Xattrs::new();
        if let Some(table) = inode.raw[inode.fields_end()..].strip_prefix(&MAGIC.to_le_bytes()) {
            parse_table(table, 0, &mut xattrs)?;
        }
        let number = u64::from(inode.raw.u32_at(0x68)) | u64::from(inode.raw.u16_at(0x76)) << 32;
        if number != 0 {
            let block = self.block(number)?;
            if block.u32_at(0) != MAGIC {
                return Err(BAD_XATTR);
            }
            parse_table(&block, BLOCK_HEADER, &mut xattrs)?;
        }
        Ok(xattrs)
    }
}

/// A list of `struct ext4_xattr_entry` from `position` on, which ends with a zero word.
fn parse_table(space: &[u8], mut position: usize, xattrs: &mut Xattrs) -> Result<()> {
    let part = |start: usize, length: usize| space.get(start..start + length).ok_or(BAD_XATTR);
    while part(position, 4)?.u32_at(0) != 0 {
        let entry = part(position, ENTRY_HEADER)?;
        let suffix = part(position + ENTRY_HEADER, entry[0].into())?;
        position += ENTRY_HEADER + suffix.len().next_multiple_of(4);
        if entry.u32_at(4) != 0 {
            return Err(Error::Feature("extended attributes in inodes of their own".into()));
        }
        let value = part(entry.u16_at(2).into(), entry.u32_at(8) as usize)?;
        let (prefix, value) = match entry[1] {
            1 => ("user.", value.to_vec()),
            2 => ("system.posix_acl_access", decode_acl(value).ok_or(BAD_XATTR)?),
            3 => ("system.posix_acl_default", decode_acl(value).ok_or(BAD_XATTR)?),
            4 => ("trusted.", value.to_vec()),
            6 => ("security.", value.to_vec()),
            // The filesystem's own, which `listxattr` does not show either.
            _ => continue,
        };
        xattrs.insert([prefix.as_bytes(), suffix].concat(), value);
    }
    Ok(())
}

/// From ext4's form to that of `getxattr`, in which every entry has an ID.
fn decode_acl(acl: &[u8]) -> Option<Vec<u8>> {
    const NAMED_USER: u16 = 0x02;
    const NAMED_GROUP: u16 = 0x08;
    let mut rest = acl.strip_prefix(&1u32.to_le_bytes())?;
    let mut decoded = 2u32.to_le_bytes().to_vec();
    while !rest.is_empty() {
        let named = matches!(rest.get(..2)?.u16_at(0), NAMED_USER | NAMED_GROUP);
        let entry;
        (entry, rest) = rest.split_at_checked(if named { 8 } else { 4 })?;
        decoded.extend(entry);
        if !named {
            decoded.extend(u32::MAX.to_le_bytes());
        }
    }
    Some(decoded)
}
