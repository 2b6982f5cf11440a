//! The reader of tar, pax and sparse files.

#![no_main]

use aenv_fuzz::{sow, tars};

libfuzzer_sys::fuzz_target!(init: sow(tars::seeds()), |tar: &[u8]| {
    let _ = aenv_importer::fuzzing::read_tar(&tars::mended(tar));
});
