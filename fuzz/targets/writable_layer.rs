//! A writable layer that another process left. An input is the start of its header (56), and then its log.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use aenv_fuzz::{scratch, sow};
use aenv_overlaybd::{BlockState, WritableLayer};

const FIELDS: usize = 56;

/// The data file and the log of a sound one.
static SOUND: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let folder = scratch();
    let layer = WritableLayer::create(&folder.path().join("layer"), 1 << 30).unwrap();
    layer.write(4096, &[7; 8192]).and_then(|()| layer.zero(8192..20 << 20)).unwrap();
    ["layer.data", "layer.index"].map(|name| fs::read(folder.path().join(name)).unwrap())
});

libfuzzer_sys::fuzz_target!(init: sow([[&SOUND[0][..FIELDS], &SOUND[1][4096..]].concat()]), |input: &[u8]| {
    let Some((fields, entries)) = input.split_at_checked(FIELDS) else { return };
    let folder = scratch();
    fs::write(folder.path().join("layer.data"), [fields, &SOUND[0][FIELDS..]].concat()).unwrap();
    fs::write(folder.path().join("layer.index"), [&SOUND[1][..4096], entries].concat()).unwrap();
    let Ok(layer) = WritableLayer::open(&folder.path().join("layer")) else { return };
    let (runs, size) = (layer.runs(0..layer.disk_size()), layer.disk_size());
    assert_eq!(runs.iter().map(|run| run.length).sum::<u64>(), size - size % 4096);
    for run in runs.iter().filter(|run| run.value == BlockState::Data) {
        let _ = layer.read(run.start, &mut [0; 4096]);
    }
});
