//! A layer on top of another. Whatever the importer takes must make a filesystem that can be read.

#![no_main]

use std::sync::LazyLock;

use aenv_fuzz::{sow, tars};
use aenv_importer::fuzzing::MemoryDisk;

static BASE: LazyLock<MemoryDisk> =
    LazyLock::new(|| MemoryDisk::default().with_layer(&tars::base()).unwrap());

libfuzzer_sys::fuzz_target!(init: sow(tars::seeds()), |tar: &[u8]| {
    if let Ok(disk) = BASE.with_layer(&tars::mended(tar)) {
        BASE.diff(&disk).unwrap();
        assert!(disk.diff(&disk).unwrap().changes.is_empty());
    }
});
