//! Sealed layers that this crate wrote: read back, then damaged in every way that is cheap to try.

use std::future::ready;
use std::io::{Cursor, Read};
use std::ops::Range;

use aenv_overlaybd::{
    Algorithm, FileStack, LayerError, LayerFile, MAX_LAYERS, SAFE_CALLS, SealedLayer, SealedWriter,
    StackError, WriteError, stacked_size,
};
use futures::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DISK_SIZE: u64 = 1 << 20;

fn writer(disk_size: u64) -> SealedWriter<Cursor<Vec<u8>>> {
    SealedWriter::new(Cursor::default(), disk_size, Algorithm::Lz4).unwrap()
}

fn sample() -> Vec<u8> {
    let mut writer = writer(DISK_SIZE);
    writer.write(512, &[7; 5120]).unwrap();
    writer.zero(8192, 512).unwrap();
    writer.finish().unwrap().into_inner()
}

fn slice(blob: &[u8], range: Range<u64>) -> &[u8] {
    &blob[range.start as usize..range.end as usize]
}

/// Panics if the reader asks for bytes outside the blob.
fn describe(blob: &[u8]) -> Result<SealedLayer, LayerError> {
    SealedLayer::read(blob.len() as u64, |range| ready(Ok(slice(blob, range)))).now_or_never().unwrap()
}

/// The LSMT file inside a blob.
fn unpack(blob: &[u8]) -> Result<Vec<u8>, LayerError> {
    let packing = describe(blob)?.packing;
    packing.unpack(0..packing.size(), slice(blob, packing.stored_range(0..packing.size())))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn a_stack_reads_as_it_was_written(
        layers in prop::collection::vec(prop::collection::vec((0..40usize, 0..40usize, any::<bool>()), 0..20), 1..4),
    ) {
        let (mut model, mut files) = (vec![0; DISK_SIZE as usize], Vec::new());
        for (number, calls) in layers.iter().enumerate() {
            let algorithm = [Algorithm::Lz4, Algorithm::Zstd][number % 2];
            let mut writer = SealedWriter::new(tempfile::tempfile()?, DISK_SIZE, algorithm)?;
            let mut offset = 0;
            for &(gap, sectors, zero) in calls {
                offset += gap * 512;
                let part = &mut model[offset..][..sectors * 512];
                if zero {
                    part.fill(0);
                    writer.zero(offset as u64, part.len() as u64)?;
                } else {
                    part.iter_mut().zip(offset..).for_each(|(byte, at)| *byte = (at / 7 + number) as u8);
                    writer.write(offset as u64, part)?;
                }
                offset += part.len();
            }
            files.push(LayerFile::open(writer.finish()?)?);
        }
        let mut disk = vec![1; model.len()];
        FileStack::new(&files).read(0, &mut disk)?;
        prop_assert!(disk == model);
    }
}

#[test]
fn a_blob_is_a_tar_of_one_file_that_is_a_layer_too() {
    let blob = sample();
    let mut archive = tar::Archive::new(&blob[..]);
    let mut members = archive.entries().unwrap();
    let (mut member, mut zfile) = (members.next().unwrap().unwrap(), Vec::new());
    assert_eq!(*member.path_bytes(), *b"overlaybd.commit");
    member.read_to_end(&mut zfile).unwrap();
    assert!(members.next().is_none());
    assert_eq!(unpack(&zfile), Ok(unpack(&blob).unwrap()));
}

#[test]
fn damage_to_a_compressed_layer_is_noticed_or_harmless() {
    let blob = sample();
    let whole = unpack(&blob).unwrap();
    for at in 0..blob.len() {
        let mut flipped = blob.clone();
        flipped[at] ^= 0x41;
        for damaged in [&flipped, &blob[..at]] {
            assert!(unpack(damaged).ok().is_none_or(|found| found == whole), "at byte {at}");
        }
    }
}

#[test]
fn a_trailer_that_lies_is_refused_before_anything_is_fetched_for_it() {
    let lsmt = unpack(&sample()).unwrap();
    let with = |field: usize, value: u64| {
        let mut lsmt = lsmt.clone();
        let at = lsmt.len() - 4096 + field;
        lsmt[at..at + 8].copy_from_slice(&value.to_le_bytes());
        describe(&lsmt).unwrap_err()
    };
    for position in [0, lsmt.len() as u64, u64::MAX] {
        assert_eq!(with(32, position), LayerError::Damaged("LSMT trailer"));
    }
    assert_eq!(with(40, 1000), LayerError::Damaged("LSMT trailer"));
    assert!(matches!(with(40, u64::MAX), LayerError::TooLarge { limit: 1_000_000, .. }));
    assert_eq!(describe(&lsmt[..lsmt.len() - 512]), Err(LayerError::NotSealed));
}

#[test]
fn entries_may_not_share_data() {
    let mut lsmt = unpack(&sample()).unwrap();
    let index = 4096 + 5120;
    lsmt.copy_within(index..index + 16, index + 16);
    lsmt[index + 16] = 100;
    assert_eq!(describe(&lsmt), Err(LayerError::Damaged("LSMT index")));
}

#[test]
fn the_writer_keeps_to_what_overlaybd_reads() {
    let scattered = |calls: u64| {
        let mut writer = writer(1 << 30);
        (0..calls).for_each(|call| writer.zero(call * 1024, 512).unwrap());
        writer.finish()
    };
    let fullest = describe(scattered(SAFE_CALLS as u64).unwrap().get_ref()).unwrap();
    assert_eq!(fullest.index.extents().len(), SAFE_CALLS);
    assert!(matches!(scattered(1_000_000), Err(WriteError::TooManyEntries(_))));

    let mut writer = writer(DISK_SIZE);
    writer.zero(4096, 512).unwrap();
    for (offset, length) in [(0, 512), (8192, 100), (DISK_SIZE, 512)] {
        assert!(matches!(writer.zero(offset, length), Err(WriteError::OutOfPlace { .. })));
    }
}

#[test]
fn layers_must_make_a_disk() {
    let empty = |size| describe(writer(size).finish().unwrap().get_ref()).unwrap();
    let layer = describe(&sample()).unwrap();
    assert_eq!(stacked_size(&[&layer, &empty(0)]), Ok(DISK_SIZE));
    assert_eq!(stacked_size(&[&empty(0)]), Err(StackError::NoSize));
    assert_eq!(
        stacked_size(&[&layer, &empty(512)]),
        Err(StackError::BeyondDisk { number: 1, disk_size: 512 })
    );
    assert_eq!(stacked_size(&[&layer; MAX_LAYERS + 1]), Err(StackError::TooDeep(256)));
}
