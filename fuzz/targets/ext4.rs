//! The ext4 reader with its journal, under an export and under a diff. It checks no checksums.
//!
//! An input is a list of patches to a small filesystem: a place (2), a length (1) and bytes. Places count only the
//! parts of the disk that are not blank, so that most patches hit something.

#![no_main]

use std::sync::{Arc, LazyLock};

use aenv_fuzz::{sow, tars};
use aenv_importer::fuzzing::MemoryDisk;

const JOURNAL_MAGIC: u32 = 0xc03b_3998;
const LINE: usize = 32;

static BASE: LazyLock<(MemoryDisk, Vec<u64>)> = LazyLock::new(|| {
    let mut disk = MemoryDisk::default().with_layer(&tars::base()).unwrap();
    add_transaction(&mut disk);
    disk.export().unwrap();
    let lines = disk.0.iter().flat_map(|(&start, block)| (start..).step_by(LINE).zip(block.chunks(LINE)));
    let used = lines.filter(|(_, line)| line.iter().any(|&byte| byte != 0 && byte != 0xff));
    let places = used.flat_map(|(start, _)| start..start + LINE as u64).collect();
    (disk, places)
});

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |input: &[u8]| {
    let ((base, places), mut input) = (&*BASE, input);
    let mut disk = base.clone();
    while let [low, high, length, rest @ ..] = input {
        let (bytes, rest) = rest.split_at(rest.len().min(1 + usize::from(length % 8)));
        patch(&mut disk, places[usize::from(u16::from_le_bytes([*low, *high])) % places.len()], bytes);
        input = rest;
    }
    let _ = disk.export();
    // What differs one way differs the other way, and the paths ascend.
    if let (Ok(forth), Ok(back)) = (base.diff(&disk), disk.diff(base)) {
        assert!(forth.changes.is_sorted_by(|a, b| a.path < b.path));
        assert!(forth.changes.iter().map(|it| &it.path).eq(back.changes.iter().map(|it| &it.path)));
    }
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    (0..BASE.1.len() as u16).step_by(64).map(|place| [&place.to_le_bytes()[..], &[0, 0xff]].concat())
}

fn patch(disk: &mut MemoryDisk, start: u64, bytes: &[u8]) {
    for (offset, &byte) in (start..).zip(bytes) {
        let block = disk.0.entry(offset - offset % 4096).or_insert_with(|| [0; 4096].into());
        Arc::make_mut(block)[offset as usize % 4096] = byte;
    }
}

/// A committed one that has a copy of the group descriptors, and revokes a block.
fn add_transaction(disk: &mut MemoryDisk) {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    let (&journal, _) = disk.0.iter().find(|(_, block)| block.starts_with(&words(&[JOURNAL_MAGIC]))).unwrap();
    let (features, descriptors) = (disk.0[&0][1024 + 0x60], disk.0[&4096].clone());
    patch(disk, 1024 + 0x60, &[features | 4]);
    patch(disk, journal + 0x18, &words(&[7, 1]));
    patch(disk, journal + 0x28, &words(&[1]));
    patch(disk, journal + 4096, &words(&[JOURNAL_MAGIC, 1, 7, 1, 0xa]));
    patch(disk, journal + 2 * 4096, &descriptors[..]);
    patch(disk, journal + 3 * 4096, &words(&[JOURNAL_MAGIC, 5, 7, 20, 9]));
    patch(disk, journal + 4 * 4096, &words(&[JOURNAL_MAGIC, 2, 7]));
}
