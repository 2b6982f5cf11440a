//! Extended attributes and POSIX ACLs.
//!
//! Attributes go into the spare bytes of the inode while they fit, and then into one block. Both places
//! have a header, a table of entries that grows up, and values that grow down from the end.

use std::collections::BTreeMap;

use super::field::Fields;
use super::inode::{Inode, XATTR_SPACE};
use super::{BLOCK_SIZE, Error, Filesystem, Kind, Result};

pub(super) const MAGIC: u32 = 0xea02_0000;
const INODE_HEADER: usize = 4;
pub(super) const BLOCK_HEADER: usize = 32;
pub(super) const ENTRY_HEADER: usize = 16;
const TABLE_END: usize = 4;

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
// The tags of an ACL's entries
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

/// A name's prefix, which is stored as this number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Namespace {
    User = 1,
    AccessAcl = 2,
    DefaultAcl = 3,
    Trusted = 4,
    Security = 6,
}

struct Xattr<'name> {
    namespace: Namespace,
    suffix: &'name [u8],
    value: Vec<u8>,
}

impl<'name> Xattr<'name> {
    /// `None` if Linux would not let this kind of file have it, or does not know its prefix (macOS leaves
    /// `com.apple.*` in archives). Docker drops those too.
    fn new(kind: Kind, name: &'name [u8], value: &[u8]) -> Result<Option<Self>> {
        // These describe the machine that built the image. umoci drops them, and Docker's overlay hides them.
        if name == b"security.selinux" || name.starts_with(b"trusted.overlay.") {
            return Ok(None);
        }
        let after = |prefix: &[u8]| name.strip_prefix(prefix).filter(|suffix| !suffix.is_empty());
        let (namespace, suffix) = if name == ACCESS_ACL && kind != Kind::Symlink {
            (Namespace::AccessAcl, &[][..])
        } else if name == b"system.posix_acl_default" && kind == Kind::Directory {
            (Namespace::DefaultAcl, &[][..])
        } else if let (Some(suffix), Kind::File | Kind::Directory) = (after(b"user."), kind) {
            (Namespace::User, suffix)
        } else if let Some(suffix) = after(b"trusted.") {
            (Namespace::Trusted, suffix)
        } else if let Some(suffix) = after(b"security.") {
            (Namespace::Security, suffix)
        } else {
            return Ok(None);
        };
        if name.len() > 255 || name.contains(&0) {
            return Err(Error::Limit("an extended attribute whose name has a NUL or is over 255 bytes"));
        }
        let value = match namespace {
            // An ACL with no entries is how one is removed.
            Namespace::AccessAcl | Namespace::DefaultAcl if value.len() <= 4 => return Ok(None),
            Namespace::AccessAcl | Namespace::DefaultAcl => encode_acl(value).ok_or(Error::Acl)?,
            _ => value.to_vec(),
        };
        Ok(Some(Self { namespace, suffix, value }))
    }

    fn entry_size(&self) -> usize {
        ENTRY_HEADER + self.suffix.len().next_multiple_of(4)
    }

    fn value_size(&self) -> usize {
        self.value.len().next_multiple_of(4)
    }

    fn hash(&self) -> u32 {
        let of_name = self.suffix.iter().fold(0, |hash: u32, &byte| hash.rotate_left(5) ^ u32::from(byte));
        self.value.chunks(4).fold(of_name, |hash, bytes| {
            let mut word = [0; 4];
            word.put(0, bytes);
            hash.rotate_left(16) ^ u32::from_le_bytes(word)
        })
    }
}

impl Filesystem<'_> {
    pub(super) fn replace_xattrs(
        &mut self,
        inode: &mut Inode,
        xattrs: &BTreeMap<Vec<u8>, Vec<u8>>,
    ) -> Result<()> {
        let mut all = Vec::new();
        for (name, value) in xattrs {
            all.extend(Xattr::new(inode.kind, name, value)?);
        }
        // As `setxattr` does: the ACL decides the mode, and is kept only if it says more than the mode can.
        if let Some(at) = all.iter().position(|xattr| xattr.namespace == Namespace::AccessAcl) {
            let acl = &xattrs[ACCESS_ACL];
            let bits = |tag| acl_permissions(acl, tag);
            let classes = [bits(OWNER), bits(MASK).or(bits(OWNING_GROUP)), bits(OTHER)];
            let mode = classes.into_iter().flatten().fold(0, |mode, bits| mode << 3 | bits);
            inode.permissions = inode.permissions & !0o777 | mode;
            if bits(MASK).is_none() {
                all.remove(at);
            }
        }
        // The order in which the kernel searches a block.
        all.sort_by_key(|xattr| (xattr.namespace, xattr.suffix.len(), xattr.suffix));

        let (in_inode, rest) = split_off_fitting(all, XATTR_SPACE - INODE_HEADER);
        let (in_block, rest) = split_off_fitting(rest, BLOCK_SIZE - BLOCK_HEADER);
        if !rest.is_empty() {
            return Err(Error::Limit("more than 4 KiB of extended attributes on one file"));
        }

        inode.xattr_space = [0; XATTR_SPACE];
        if !in_inode.is_empty() {
            inode.xattr_space.put_u32(0, MAGIC);
            // Here, offsets count from the first entry; in a block, from the block's start.
            put_table(&mut inode.xattr_space[INODE_HEADER..], 0, &in_inode);
        }

        if let Some(block) = inode.xattr_block.take() {
            self.groups.release_blocks(block..block + 1);
        }
        if !in_block.is_empty() {
            let mut block = [0; BLOCK_SIZE];
            block.put_u32(0, MAGIC);
            block.put_u32(4, 1); // inodes that refer to it
            block.put_u32(8, 1); // its length in blocks; the hash that follows stays 0, "do not share"
            put_table(&mut block, BLOCK_HEADER, &in_block);
            let number = self.groups.allocate_blocks(1)?.start;
            self.blocks.stage(number, &block);
            inode.xattr_block = Some(number);
        }
        Ok(())
    }
}

/// Those that fit in `space` bytes, and the others.
fn split_off_fitting(xattrs: Vec<Xattr>, space: usize) -> (Vec<Xattr>, Vec<Xattr>) {
    let mut left = space - TABLE_END;
    xattrs.into_iter().partition(|xattr| {
        let after = left.checked_sub(xattr.entry_size() + xattr.value_size());
        left = after.unwrap_or(left);
        after.is_some()
    })
}

/// Writes a `struct ext4_xattr_entry` for each, from `entry` on, and their values at the end of `space`.
fn put_table(space: &mut [u8], mut entry: usize, xattrs: &[Xattr]) {
    let mut value = space.len();
    for xattr in xattrs {
        value -= xattr.value_size();
        space.put(value, &xattr.value);
        space.put(entry, &[xattr.suffix.len() as u8, xattr.namespace as u8]);
        space.put_u16(entry + 2, if xattr.value.is_empty() { 0 } else { value as u16 });
        space.put_u32(entry + 8, xattr.value.len() as u32);
        space.put_u32(entry + 12, xattr.hash());
        space.put(entry + ENTRY_HEADER, xattr.suffix);
        entry += xattr.entry_size();
    }
}

/// The permissions of the entry with this tag, in an ACL that [`encode_acl`] has passed.
fn acl_permissions(acl: &[u8], tag: u16) -> Option<u16> {
    acl[4..].as_chunks::<8>().0.iter().find(|entry| entry.u16_at(0) == tag).map(|entry| entry.u16_at(2) & 7)
}

/// Turns an ACL as `setxattr` takes it (version 2: tag, permissions, ID) into ext4's form (version 1),
/// which leaves out the ID wherever the tag needs none.
fn encode_acl(acl: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = acl.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>() else { return None };
    let mut encoded = 1u32.to_le_bytes().to_vec();
    let mut seen = 0;
    for entry in entries {
        let tag = entry.u16_at(0);
        match tag {
            NAMED_USER | NAMED_GROUP => encoded.extend(entry),
            OWNER | OWNING_GROUP | MASK | OTHER if seen & tag == 0 => encoded.extend(&entry[..4]),
            _ => return None,
        }
        seen |= tag;
    }
    // The kernel works out the number of entries from the size, on the assumption that these are there.
    let needed = OWNER | OWNING_GROUP | OTHER | if seen & (NAMED_USER | NAMED_GROUP) != 0 { MASK } else { 0 };
    (seen & needed == needed).then_some(encoded)
}
