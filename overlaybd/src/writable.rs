//! The layer that takes a disk's writes, in two LSMT files.
//!
//! `NAME.data` is sparse: disk byte N lies at byte 4096 + N, so an overwrite takes no new space.
//! `NAME.index` logs an entry whenever blocks change state, later ones winning. The holes of the data file
//! could not serve instead: they cannot tell "zeroed" from "never written".
//!
//! Data is written before its entry and both before the write is reported, so whatever was reported
//! survives the death of the process. Nothing is synced unless [`WritableLayer::sync`] is called.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::{Mutex, RwLock};

use crate::header::{self, Header};
use crate::{BLOCK_SIZE, DATA_START, ENTRY_SIZE, Extent, Sliceable, Target, Warmth, entry};

const DATA_FLAGS: u32 = header::IS_HEADER | header::IS_DATA_FILE | header::IS_SPARSE;
const LOG_FLAGS: u32 = header::IS_HEADER;
/// Blocks per page of the state table: a 512-byte page describes 2 MiB of disk.
const PAGE_BLOCKS: u64 = 512;

#[derive(Debug, thiserror::Error)]
pub enum WritableError {
    #[error("cannot {action} {path}")]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{0} is not a writable layer, or is damaged")]
    Damaged(PathBuf),
    #[error("{path} has LSMT version {version}, which is newer than this program reads")]
    NewerVersion { path: PathBuf, version: u8 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockState {
    /// The layers below decide.
    Untouched,
    Data,
    Zero,
}

impl Sliceable for BlockState {
    fn skip(self, _: u64) -> Self {
        self
    }
}

#[derive(Debug, Default)]
struct StateTable {
    pages: BTreeMap<u64, Box<[BlockState; PAGE_BLOCKS as usize]>>,
}

impl StateTable {
    fn set(&mut self, range: Range<u64>, state: BlockState) {
        let (mut block, end) = (range.start / BLOCK_SIZE, range.end / BLOCK_SIZE);
        while block < end {
            let count = (PAGE_BLOCKS - block % PAGE_BLOCKS).min(end - block);
            let page = self.pages.entry(block / PAGE_BLOCKS);
            let page = page.or_insert_with(|| Box::new([BlockState::Untouched; _]));
            page[(block % PAGE_BLOCKS) as usize..][..count as usize].fill(state);
            block += count;
        }
    }

    fn runs(&self, range: Range<u64>) -> Vec<Extent<BlockState>> {
        let (first, end) = (range.start / BLOCK_SIZE, range.end / BLOCK_SIZE);
        let mut runs = Vec::new();
        let mut push = |from: u64, to: u64, value| {
            if from < to {
                Extent { start: from * BLOCK_SIZE, length: (to - from) * BLOCK_SIZE, value }
                    .append_to(&mut runs);
            }
        };
        let mut next = first;
        for (&number, page) in self.pages.range(first / PAGE_BLOCKS..end.div_ceil(PAGE_BLOCKS)) {
            let blocks = first.max(number * PAGE_BLOCKS)..end.min((number + 1) * PAGE_BLOCKS);
            push(next, blocks.start, BlockState::Untouched);
            next = blocks.end;
            blocks.for_each(|block| push(block, block + 1, page[(block % PAGE_BLOCKS) as usize]));
        }
        push(next, end, BlockState::Untouched);
        runs
    }
}

/// All ranges given to it are whole blocks inside the disk. It is safe to share between threads.
#[derive(Debug)]
pub struct WritableLayer {
    stem: PathBuf,
    disk_size: u64,
    data: File,
    log: File,
    /// Where the next entry goes. Held while the table is changed, so that both see one order.
    log_end: Mutex<u64>,
    table: RwLock<StateTable>,
    warmth: Warmth,
}

impl WritableLayer {
    /// Creates `stem.data` and `stem.index`, which must not exist. A failure leaves neither.
    pub fn create(stem: &Path, disk_size: u64) -> Result<Self, WritableError> {
        let create = |path: PathBuf, flags| {
            let header = Header::new(flags, disk_size);
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
            let begin = |file: File| {
                let written = file.write_all_at(&header.encode(), 0);
                written.map(|()| file).inspect_err(|_| drop(fs::remove_file(&path)))
            };
            file.and_then(begin).map_err(|source| WritableError::Io { action: "create", path, source })
        };
        let data_path = stem.with_extension("data");
        Ok(Self {
            data: create(data_path.clone(), DATA_FLAGS)?,
            log: create(stem.with_extension("index"), LOG_FLAGS)
                .inspect_err(|_| drop(fs::remove_file(&data_path)))?,
            stem: stem.to_owned(),
            disk_size,
            log_end: Mutex::new(DATA_START),
            table: RwLock::default(),
            warmth: Warmth::default(),
        })
    }

    /// Opens a layer that another process left, by replaying its log.
    pub fn open(stem: &Path) -> Result<Self, WritableError> {
        let log_path = stem.with_extension("index");
        let (data, disk_size) = open_checked(stem.with_extension("data"), DATA_FLAGS)?;
        let (log, _) = open_checked(log_path.clone(), LOG_FLAGS)?;
        let bytes = fs::read(&log_path).map_err(|source| WritableError::Io {
            action: "read",
            path: log_path.clone(),
            source,
        })?;
        // A part of an entry at the end belongs to a write that was never reported.
        let (entries, _) = bytes[header::SIZE..].as_chunks::<ENTRY_SIZE>();
        let mut table = StateTable::default();
        for extent in entries.iter().filter_map(entry::decode) {
            let fits = extent.length > 0 && (extent.start | extent.length) % BLOCK_SIZE == 0;
            let state = match extent.value {
                _ if !fits || extent.end() > disk_size => return Err(WritableError::Damaged(log_path)),
                Target::Data(position) if position == Self::position_of(extent.start) => BlockState::Data,
                Target::Data(_) => return Err(WritableError::Damaged(log_path)),
                Target::Zero => BlockState::Zero,
            };
            table.set(extent.start..extent.end(), state);
        }
        let log_end = Mutex::new(DATA_START + (entries.len() * ENTRY_SIZE) as u64);
        let (table, warmth) = (RwLock::new(table), Warmth::default());
        Ok(Self { stem: stem.to_owned(), disk_size, data, log, log_end, table, warmth })
    }

    pub fn disk_size(&self) -> u64 {
        self.disk_size
    }

    /// Whether nothing was ever written or zeroed.
    pub fn is_empty(&self) -> bool {
        self.table.read().pages.is_empty()
    }

    /// The states of all of `range`, as ascending runs.
    pub fn runs(&self, range: Range<u64>) -> Vec<Extent<BlockState>> {
        let runs = self.table.read().runs(range);
        // Every read of the data file starts here, whoever then makes it.
        if runs.iter().any(|run| run.value == BlockState::Data) {
            self.warmth.touch();
        }
        runs
    }

    /// The data file, for callers that do their own I/O at [`Self::position_of`].
    pub fn data_file(&self) -> &File {
        &self.data
    }

    pub fn position_of(disk_offset: u64) -> u64 {
        DATA_START + disk_offset
    }

    /// Reads blocks that are in the state [`BlockState::Data`].
    pub fn read(&self, offset: u64, blocks: &mut [u8]) -> Result<(), WritableError> {
        self.warmth.touch();
        self.data.read_exact_at(blocks, Self::position_of(offset)).map_err(self.failed("read", "data"))
    }

    pub fn write(&self, offset: u64, blocks: &[u8]) -> Result<(), WritableError> {
        self.stage(offset, blocks)?;
        self.mark_written(offset..offset + blocks.len() as u64)
    }

    /// Writes blocks that a later [`Self::commit`] makes visible.
    pub fn stage(&self, offset: u64, blocks: &[u8]) -> Result<(), WritableError> {
        self.data.write_all_at(blocks, Self::position_of(offset)).map_err(self.failed("write", "data"))
    }

    /// Makes runs [`BlockState::Data`], as staged, or [`BlockState::Zero`], with one write for all of them.
    pub fn commit(&self, runs: &[Extent<BlockState>]) -> Result<(), WritableError> {
        let mut entries = Vec::with_capacity(runs.len() * ENTRY_SIZE);
        for &Extent { start, length, value } in runs {
            let aligned = (start | length).is_multiple_of(BLOCK_SIZE);
            assert!(
                aligned && start + length <= self.disk_size,
                "{start}+{length} is not whole blocks of the disk"
            );
            let value = match value {
                BlockState::Data => Target::Data(Self::position_of(start)),
                BlockState::Zero => Target::Zero,
                BlockState::Untouched => panic!("the log cannot say that a block is untouched"),
            };
            entry::encode(Extent { start, length, value }, &mut entries);
        }
        self.warmth.touch();

        let mut log_end = self.log_end.lock();
        if let Err(error) = self.log.write_all_at(&entries, *log_end) {
            // Entries that did fit would otherwise be replayed after later, shorter records.
            let _ = self.log.set_len(*log_end);
            return Err(self.failed("write", "index")(error));
        }
        *log_end += entries.len() as u64;
        let mut table = self.table.write();
        runs.iter().for_each(|run| table.set(run.start..run.end(), run.value));
        Ok(())
    }

    /// Makes blocks visible that the caller has written to the data file itself.
    pub fn mark_written(&self, range: Range<u64>) -> Result<(), WritableError> {
        self.record(range, BlockState::Data)
    }

    pub fn zero(&self, range: Range<u64>) -> Result<(), WritableError> {
        self.record(range.clone(), BlockState::Zero)?;
        // This only gives space back: the entry already hides the data, so a failure changes no read.
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (position, length) = (Self::position_of(range.start), range.end - range.start);
        let _ = fallocate(&self.data, punch, position.cast_signed(), length.cast_signed());
        Ok(())
    }

    /// Waits until both files are on the host's disk.
    pub fn sync(&self) -> Result<(), WritableError> {
        self.data.sync_data().map_err(self.failed("sync", "data"))?;
        self.log.sync_data().map_err(self.failed("sync", "index"))
    }

    /// See [`Warmth::cool`].
    pub fn cool(&self) {
        self.warmth.cool(&self.data);
    }

    /// Removes both files. Whoever still holds the layer can go on reading it.
    pub fn unlink(&self) -> Result<(), WritableError> {
        ["index", "data"].into_iter().try_for_each(|extension| {
            fs::remove_file(self.stem.with_extension(extension)).map_err(self.failed("remove", extension))
        })
    }

    fn record(&self, range: Range<u64>, state: BlockState) -> Result<(), WritableError> {
        if self.runs(range.clone()).iter().all(|run| run.value == state) {
            return Ok(());
        }
        self.commit(&[Extent { start: range.start, length: range.end - range.start, value: state }])
    }

    fn failed(&self, action: &'static str, extension: &str) -> impl FnOnce(io::Error) -> WritableError {
        move |source| WritableError::Io { action, path: self.stem.with_extension(extension), source }
    }
}

fn open_checked(path: PathBuf, flags: u32) -> Result<(File, u64), WritableError> {
    let mut bytes = [0; header::SIZE];
    let file = File::options().read(true).write(true).open(&path);
    let file = match file.and_then(|file| file.read_exact_at(&mut bytes, 0).map(|()| file)) {
        Ok(file) => file,
        Err(source) => return Err(WritableError::Io { action: "open", path, source }),
    };
    match Header::decode(&bytes) {
        Some(Header { version, .. }) if version > header::VERSION => {
            Err(WritableError::NewerVersion { path, version })
        }
        Some(header) if header.flags == flags => Ok((file, header.disk_size)),
        _ => Err(WritableError::Damaged(path)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::BlockState::{Data, Untouched, Zero};
    use super::*;

    const DISK: u64 = 64 << 30;

    fn states(layer: &WritableLayer) -> Vec<(u64, BlockState)> {
        layer.runs(0..DISK).iter().map(|run| (run.start / BLOCK_SIZE, run.value)).collect()
    }

    #[test]
    fn a_layer_reopens_as_it_was_left_even_after_half_an_entry() {
        let dir = tempfile::tempdir().unwrap();
        let stem = dir.path().join("layer");
        let layer = WritableLayer::create(&stem, DISK).unwrap();
        layer.write(510 * BLOCK_SIZE, &[7; 4 * 4096]).unwrap();
        layer.zero(511 * BLOCK_SIZE..512 * BLOCK_SIZE).unwrap();
        let mut log = File::options().append(true).open(stem.with_extension("index")).unwrap();
        log.write_all(&[1; 9]).unwrap();

        let layer = WritableLayer::open(&stem).unwrap();
        layer.write(0, &[8; 4096]).unwrap();
        let layer = WritableLayer::open(&stem).unwrap();
        let expected = [(0, Data), (1, Untouched), (510, Data), (511, Zero), (512, Data), (514, Untouched)];
        assert_eq!(states(&layer), expected);
        let mut block = [0; 4096];
        layer.read(513 * BLOCK_SIZE, &mut block).unwrap();
        assert_eq!(block, [7; 4096]);
    }

    #[test]
    fn bytes_are_pinned_and_an_overwrite_logs_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let stem = dir.path().join("layer");
        let layer = WritableLayer::create(&stem, DISK).unwrap();
        layer.write(4096, &[1; 4096]).unwrap();
        layer.write(4096, &[2; 4096]).unwrap();

        let data = fs::read(stem.with_extension("data")).unwrap();
        assert_eq!(data[..8], *b"LSMT\0\x01\x02\0");
        assert_eq!(data[24..32], [0x86, 1, 0, 0, 0x13, 0, 0, 0]);
        assert_eq!(data[48..56], DISK.to_le_bytes());
        assert_eq!(data[132..134], [1, 1]);
        assert_eq!(data[8192..], [2; 4096]);
        let log = fs::read(stem.with_extension("index")).unwrap();
        assert_eq!(log[28], 1);
        assert_eq!(log[4096..], [8, 0, 0, 0, 0, 0, 0x20, 0, 16, 0, 0, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn a_newer_or_foreign_file_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let stem = dir.path().join("layer");
        let layer = WritableLayer::create(&stem, DISK).unwrap();
        layer.data_file().write_all_at(&[2], 132).unwrap();
        assert!(matches!(WritableLayer::open(&stem), Err(WritableError::NewerVersion { version: 2, .. })));
        layer.data_file().write_all_at(b"junk", 0).unwrap();
        assert!(matches!(WritableLayer::open(&stem), Err(WritableError::Damaged(_))));
    }
}
