//! Captures of this very process, which treats a memory file as the two VMMs do.

use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;

use aenv_snapshotter::{Error, ProcessMemory, copy_changed_pages};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous};
use rand::RngExt;

use super::*;

const REGION_PAGES: usize = 600;
const SIZE: usize = 2 * REGION_PAGES * BLOCK;
const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Two private mappings of one file, which are never unmapped.
struct Guest([&'static mut [u8]; 2]);

impl Guest {
    fn map(file: &std::fs::File) -> Self {
        let length = NonZeroUsize::new(SIZE / 2).unwrap();
        // SAFETY: each is a new private mapping of a file that only this test knows.
        Self([0, SIZE as i64 / 2].map(|offset| unsafe {
            let address = mmap(None, length, ACCESS, MapFlags::MAP_PRIVATE, file, offset).unwrap();
            std::slice::from_raw_parts_mut(address.as_ptr().cast(), SIZE / 2)
        }))
    }

    /// Fewer than `count` at the end of a region.
    fn pages(&mut self, first: usize, count: usize) -> &mut [u8] {
        let rest = &mut self.0[first / REGION_PAGES][first % REGION_PAGES * BLOCK..];
        let length = rest.len().min(count * BLOCK);
        &mut rest[..length]
    }
}

fn discard_as_qemu(pages: &mut [u8]) {
    // SAFETY: these are whole pages that nothing else refers to.
    unsafe { madvise(NonNull::from(&mut *pages).cast(), pages.len(), MmapAdvise::MADV_DONTNEED) }.unwrap();
}

fn discard_as_firecracker(pages: &mut [u8]) {
    let (address, length) = (NonZeroUsize::new(pages.as_ptr().addr()), pages.len().try_into().unwrap());
    // SAFETY: these are whole pages that nothing else refers to, and they stay mapped.
    unsafe { mmap_anonymous(address, length, ACCESS, MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED) }.unwrap();
}

/// One test, since a capture clears the soft-dirty bits of the whole process.
#[tokio::test(flavor = "multi_thread")]
async fn captures_are_exact_and_copy_only_what_changed() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let (path, original) = (folder.path().join("memory"), noise(0, SIZE));
    std::fs::write(&path, &original).unwrap();
    let file = std::fs::File::open(&path).unwrap();
    let mut guest = Guest::map(&file);
    let addresses = |region: &&mut [u8]| region.as_ptr() as u64..region.as_ptr_range().end as u64;
    let (regions, inode) = (guest.0.iter().map(addresses).collect(), file.metadata().unwrap().ino());
    let mut source = ProcessMemory { pid: std::process::id(), regions, inode, layout: None };
    let sink = node.zeros(SIZE).await;
    sink.write(0, &original).await.unwrap();
    let capture = |source: &ProcessMemory| {
        let copied = copy_changed_pages(source, &sink).unwrap();
        [copied.bytes_read, copied.bytes_written].map(|bytes| bytes as usize / BLOCK)
    };

    assert!(guest.0.concat() == original);
    assert_eq!(capture(&source), [0, 0], "reading makes no page dirty");
    for page in [0, 1, REGION_PAGES - 1, REGION_PAGES] {
        guest.pages(page, 1)[1] ^= 1;
    }
    guest.pages(5, 3).fill(0);
    guest.pages(20, 100).fill(1);
    discard_as_firecracker(guest.pages(20, 100));
    assert_eq!(capture(&source), [7, 4], "zeros are not copied, and discarded pages are not even read");
    guest.pages(1, 1)[1] ^= 2;
    assert_eq!(capture(&source)[1], 1);
    assert!(contents(&sink).await == guest.0.concat());

    // What QEMU has discarded is undefined until it is written again.
    let (mut random, mut undefined) = (StdRng::seed_from_u64(1), [false; 2 * REGION_PAGES]);
    for round in 0..60 {
        for _ in 0..8 {
            let first = random.random_range(0..2 * REGION_PAGES);
            let pages = guest.pages(first, random.random_range(1..300));
            let action = random.random_range(0..6);
            undefined[first..][..pages.len() / BLOCK].fill(action == 0);
            match action {
                0 => discard_as_qemu(pages),
                1 => discard_as_firecracker(pages),
                2 => random.fill_bytes(pages),
                // Few values, so that pages often return to what an earlier capture saw.
                3 => pages.fill(random.random_range(0..2)),
                4 => pages.iter_mut().step_by(BLOCK).for_each(|byte| *byte ^= 1),
                _ => pages.copy_from_slice(&original[first * BLOCK..][..pages.len()]),
            }
        }
        capture(&source);
        let saved = contents(&Volume::new(&node.seal(&sink).await, None)).await;
        for (page, saved) in saved.chunks(BLOCK).enumerate().filter(|(page, _)| !undefined[*page]) {
            assert!(saved == guest.pages(page, 1), "page {page} in round {round}");
        }
    }

    source.regions = Guest::map(&file).0.iter().map(addresses).rev().collect();
    assert!(matches!(copy_changed_pages(&source, &sink), Err(Error::NotMapped { mapped: 0, .. })));
}
