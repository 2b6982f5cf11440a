//! Tars that use every form that the importer reads.

use tar::{Builder, EntryType, Header};

const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Gives each block that looks like a header the checksum that it should have.
pub fn mended(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.as_chunks_mut::<512>().0 {
        if block[257..].starts_with(b"us") || block[CHECKSUM.start] == b'0' {
            block[CHECKSUM].fill(b' ');
            let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
            block[CHECKSUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
        }
    }
    tar
}

struct Item<'a>(EntryType, &'a str, &'a [(&'a str, &'a [u8])], &'a [u8]);

const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x04\0\x09\0\0\0\x04\0\x05\0\xff\xff\xff\xff\
    \x10\0\x05\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

/// One of everything that a filesystem can hold.
pub fn base() -> Vec<u8> {
    let scattered = b"0,1,9000,1,18000,1,27000,1,36000,1,45000,1";
    tar(&[
        Item(EntryType::Directory, "d", &[("SCHILY.xattr.system.posix_acl_default", ACL)], b""),
        Item(EntryType::Regular, "d/f", &[("SCHILY.xattr.user.a", &[7; 300])], b"content"),
        Item(EntryType::Link, "d/h", &[("linkpath", b"d/f")], b""),
        Item(EntryType::Symlink, "s", &[("linkpath", b"d")], b""),
        Item(EntryType::Symlink, "long", &[("linkpath", &[b't'; 70])], b""),
        Item(EntryType::Char, "c", &[("SCHILY.xattr.security.b", b"1")], b""),
        Item(
            EntryType::Regular,
            "holes",
            &[("GNU.sparse.size", b"50000"), ("GNU.sparse.map", scattered)],
            b"123456",
        ),
    ])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file =
        |records: &[(&str, &[u8])], content: &[u8]| tar(&[Item(EntryType::Regular, "f", records, content)]);
    let map_in_content = [&b"2\n0\n1\n5000\n1\n"[..], &[0; 499], b"ab"].concat();
    let mut gnu = Header::new_gnu();
    let fields = gnu.as_gnu_mut().unwrap();
    fields.set_real_size(9000);
    fields.sparse[0].set_offset(4096);
    fields.sparse[0].set_length(2);
    let mut old_sparse = Builder::new(Vec::new());
    append(&mut old_sparse, gnu, &Item(EntryType::GNUSparse, &"n".repeat(120), &[], b"ab"));
    vec![
        base(),
        old_sparse.into_inner().unwrap(),
        file(&[("path", b"s/../d/x"), ("uid", b"70000"), ("mtime", b"-1.5"), ("size", b"1")], b"x"),
        file(&[("SCHILY.xattr.system.posix_acl_access", ACL)], b""),
        file(
            &[
                ("GNU.sparse.size", b"9000"),
                ("GNU.sparse.numblocks", b"1"),
                ("GNU.sparse.offset", b"5"),
                ("GNU.sparse.numbytes", b"2"),
            ],
            b"ab",
        ),
        file(
            &[
                ("GNU.sparse.major", b"1"),
                ("GNU.sparse.minor", b"0"),
                ("GNU.sparse.name", b"g"),
                ("GNU.sparse.realsize", b"9000"),
            ],
            &map_in_content,
        ),
        tar(&["d/.wh..wh..opq", ".wh.s", "s/new", "d/f/under"]
            .map(|it| Item(EntryType::Regular, it, &[], b""))),
    ]
}

fn tar(items: &[Item]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    items.iter().for_each(|item| append(&mut builder, Header::new_ustar(), item));
    builder.into_inner().unwrap()
}

fn append(builder: &mut Builder<Vec<u8>>, mut header: Header, Item(kind, path, records, content): &Item) {
    builder.append_pax_extensions(records.iter().copied()).unwrap();
    header.set_entry_type(*kind);
    header.set_mode(0o755);
    header.set_size(content.len() as u64);
    builder.append_data(&mut header, path, *content).unwrap();
}
