//! Builds layer tars, including ones that a careful library would refuse to write.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};
use tar::{EntryType, Header};

pub struct Item {
    path: Vec<u8>,
    header: Header,
    content: Vec<u8>,
    records: Vec<(String, Vec<u8>)>,
}

pub fn node(entry_type: EntryType, path: impl AsRef<[u8]>) -> Item {
    let mut header = Header::new_ustar();
    header.set_entry_type(entry_type);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_600_000_000);
    Item { path: path.as_ref().into(), header, content: Vec::new(), records: Vec::new() }.device(0, 0)
}

pub fn file(path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Item {
    Item { content: content.as_ref().into(), ..node(EntryType::Regular, path) }
}

pub fn dir(path: impl AsRef<[u8]>) -> Item {
    node(EntryType::Directory, path)
}

pub fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Item {
    node(EntryType::Symlink, path).pax("linkpath", target)
}

pub fn hard_link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Item {
    node(EntryType::Link, path).pax("linkpath", target)
}

impl Item {
    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(self, uid: u32, gid: u32) -> Self {
        self.pax("uid", uid.to_string()).pax("gid", gid.to_string())
    }

    pub fn device(mut self, major: u32, minor: u32) -> Self {
        self.header.set_device_major(major).unwrap();
        self.header.set_device_minor(minor).unwrap();
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }
}

pub fn tar(items: impl IntoIterator<Item = Item>) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for mut item in items {
        match item.header.as_old_mut().name.get_mut(..item.path.len()) {
            Some(name) => name.copy_from_slice(&item.path),
            None => item.records.push(("path".into(), item.path)),
        }
        builder.append_pax_extensions(item.records.iter().map(|(key, value)| (&**key, &**value))).unwrap();
        item.header.set_size(item.content.len() as u64);
        item.header.set_cksum();
        builder.append(&item.header, &*item.content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// An ACL, as `setxattr` takes it, for mode 0755 and read access for one more user.
pub fn acl(uid: u32) -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] = [(1, 7, !0), (2, 4, uid), (4, 5, !0), (0x10, 5, !0), (0x20, 5, !0)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    acl
}
