//! A stock overlaybd blob: LSMT, ZFile and the tar around them.
//!
//! The tar's checksums are mended. ZFile's CRCs are optional, and most seeds have them turned off.

#![no_main]

use std::future::ready;
use std::io::Cursor;
use std::ops::Range;

use aenv_fuzz::{sow, tars};
use aenv_overlaybd::{Algorithm, LayerError, MergedIndex, SealedLayer, SealedWriter, stacked_size};

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |blob: &[u8]| {
    let (head, rest) = blob.split_at(if blob.get(257) == Some(&b'u') { blob.len().min(1536) } else { 0 });
    let blob = [&tars::mended(head), rest].concat();
    let Ok(layer) = open(&blob) else { return };
    let _ = stacked_size(&[&layer, &layer]);
    for extent in MergedIndex::new([&layer.index]).lookup(0, u64::MAX).take(16) {
        let range = extent.value.position..extent.value.position + extent.length;
        if let Ok(data) = layer.packing.unpack(range.clone(), part(&blob, layer.packing.stored_range(range))) {
            assert_eq!(data.len() as u64, extent.length);
        }
    }
});

/// It panics at a range outside the blob, which must never be asked for.
fn part(blob: &[u8], range: Range<u64>) -> &[u8] {
    &blob[range.start as usize..range.end as usize]
}

fn open(blob: &[u8]) -> Result<SealedLayer, LayerError> {
    futures::executor::block_on(SealedLayer::read(blob.len() as u64, |range| ready(Ok(part(blob, range)))))
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd] {
        let mut writer = SealedWriter::new(Cursor::new(Vec::new()), 1 << 20, algorithm).unwrap();
        writer.write(512, &[7; 1024]).and_then(|()| writer.zero(4096, 512)).unwrap();
        let blob = writer.finish().unwrap().into_inner();
        let packing = open(&blob).unwrap().packing;
        let all = 0..packing.size();
        let lsmt = packing.unpack(all.clone(), part(&blob, packing.stored_range(all))).unwrap();
        let unchecked = without_crcs(part(&blob, packing.payload()), packing.table().unwrap().lengths());
        open(&unchecked).unwrap();
        let mut by_trailer = unchecked.clone();
        by_trailer[32] &= !8;
        seeds.extend([blob, lsmt, unchecked, by_trailer]);
    }
    seeds
}

fn without_crcs(zfile: &[u8], lengths: &[u32]) -> Vec<u8> {
    let (mut blocks, mut table, mut rest) = (Vec::new(), Vec::new(), &zfile[512..]);
    for &length in lengths {
        blocks.extend(&rest.split_off(..length as usize).unwrap()[..length as usize - 4]);
        table.extend((length - 4).to_le_bytes());
    }
    let [header, trailer] = [&zfile[..512], &zfile[zfile.len() - 512..]].map(|record| {
        let mut record = record.to_vec();
        (record[32], record[88]) = (record[32] & !0x10, 0);
        record[40..48].copy_from_slice(&(512 + blocks.len() as u64).to_le_bytes());
        record
    });
    [header, blocks, table, trailer].concat()
}
