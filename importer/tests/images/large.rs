//! Tests that move gigabytes, for `make test-images-long`.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::layers::{file, noise, tar};
use crate::rig::{Mounted, Rig, read_file};

/// Dense, so that it takes sizes past 32 bits through the tar, the extents and the inode.
#[test]
#[ignore = "needs root"]
fn a_file_may_be_over_4_gib() {
    const PIECE: usize = 64 << 20;
    const PIECES: u64 = 65;
    let size = PIECES * PIECE as u64 + 512;
    let header = tar([file("large", "").pax("size", size.to_string())]);
    let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let mut blob = frame(&header[..header.len() - 1024]);
    blob.extend(frame(&vec![0; PIECE]).repeat(PIECES as usize));
    blob.extend(frame(&[noise(1, 512), tar([file("after", "it")])].concat()));

    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import(&rig.rootfs(&blob)));
    let mounted = Mounted::new(&disk, "ro");
    let (large, mut end) = (fs::File::open(mounted.path().join("large")).unwrap(), [1; 1024]);
    large.read_exact_at(&mut end, size - 1024).unwrap();
    assert_eq!(
        (large.metadata().unwrap().len(), &end[..]),
        (size, &[vec![0; 512], noise(1, 512)].concat()[..])
    );
    assert_eq!(read_file(&disk, "/after"), "it");
}

#[test]
fn a_layer_may_not_have_over_10_million_entries() {
    let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let last = tar([file("again", "")]);
    let ten_million = frame(&last[..512].repeat(100_000)).repeat(100);
    let rig = Rig::new();
    rig.assert_refused(&rig.rootfs(&[ten_million, frame(&last)].concat()), "more than 10 million entries");
}
