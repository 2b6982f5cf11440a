//! What has to be known of a sealed layer's blob before any of its data can be read.
//!
//! ```text
//! [ tar [ ZFile [ LSMT: header (4096), data, index, trailer (4096) ] ] ]      either wrapper may be absent
//! ```
//!
//! Nothing here does I/O. [`SealedLayer::read`] asks its caller for at most six ranges of the blob, and
//! later reads are [`Packing::stored_range`], a fetch, and [`Packing::unpack`]. Every size that a blob states
//! is compared with a limit and with the blob's own size before anything is fetched or allocated for it.

use std::ops::Range;

use crate::header::{self, Header};
use crate::zfile::record::{self, Record};
use crate::zfile::{MAX_BLOCKS, crc};
use crate::{BlockTable, DATA_START, ENTRY_SIZE, Index, LayerError, StackError, Target, tar};

/// The most index entries, filler included, that overlaybd accepts in a layer.
pub const MAX_ENTRIES: u64 = 1_000_000;
/// The most layers that overlaybd stacks.
pub const MAX_LAYERS: usize = 255;
/// Covers every header, unless the first block of a ZFile is unusually large.
const HEAD_SIZE: u64 = 8192;

/// How an LSMT file lies in its blob.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The blob without its tar wrapper.
    payload: Range<u64>,
    table: Option<BlockTable>,
}

impl Packing {
    pub fn new(payload: Range<u64>, table: Option<BlockTable>) -> Result<Self, LayerError> {
        let needed = table.as_ref().map_or(0, |table| table.stored_range(0..table.expanded_size()).end);
        let fits = payload.end.checked_sub(payload.start).is_some_and(|size| needed <= size);
        fits.then_some(Self { payload, table }).ok_or(LayerError::Cut)
    }

    pub fn payload(&self) -> Range<u64> {
        self.payload.clone()
    }

    /// `None` if the file is not compressed.
    pub fn table(&self) -> Option<&BlockTable> {
        self.table.as_ref()
    }

    /// The size of the LSMT file, inside which every range given to the other methods must lie.
    pub fn size(&self) -> u64 {
        self.table.as_ref().map_or(self.payload.end - self.payload.start, BlockTable::expanded_size)
    }

    /// The bytes of the blob that a range of the LSMT file is made from.
    pub fn stored_range(&self, range: Range<u64>) -> Range<u64> {
        let inner = self.table.as_ref().map_or(range.clone(), |table| table.stored_range(range));
        self.payload.start + inner.start..self.payload.start + inner.end
    }

    /// Makes a range of the LSMT file from the bytes of its [`Self::stored_range`], checking any CRCs.
    pub fn unpack(&self, range: Range<u64>, stored: &[u8]) -> Result<Vec<u8>, LayerError> {
        match &self.table {
            Some(table) => table.expand(range, stored),
            None if stored.len() as u64 == range.end - range.start => Ok(stored.to_vec()),
            None => Err(LayerError::Cut),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SealedLayer {
    pub packing: Packing,
    /// 0 leaves the size to the layers below.
    pub disk_size: u64,
    /// Its positions are in the LSMT file.
    pub index: Index,
}

impl SealedLayer {
    /// Reads the description of a blob, whose bytes `fetch` supplies. No range asked for is empty.
    pub async fn read<E, B, F>(blob_size: u64, mut fetch: impl FnMut(Range<u64>) -> F) -> Result<Self, E>
    where
        E: From<LayerError>,
        B: AsRef<[u8]>,
        F: Future<Output = Result<B, E>>,
    {
        if blob_size == 0 {
            return Err(LayerError::NotALayer.into());
        }
        let head = fetch(0..HEAD_SIZE.min(blob_size)).await?.as_ref().to_vec();
        let payload = tar::payload(&head, blob_size)?;
        let mut blob = Blob { head, fetch };
        let table = blob.table(&payload).await?;
        let packing = Packing::new(payload, table)?;

        let (size, record_size) = (packing.size(), header::SIZE as u64);
        let first = blob.unpacked(&packing, 0..record_size.min(size)).await?;
        let opening = header::IS_HEADER | header::IS_DATA_FILE;
        decode(&first).filter(|first| first.flags & opening == opening).ok_or(LayerError::NotALayer)?;
        let index_limit =
            Some(size - record_size).filter(|&at| at >= DATA_START).ok_or(LayerError::NotSealed)?;
        let last = blob.unpacked(&packing, index_limit..size).await?;
        let Header { index_position, entries, disk_size, .. } = decode(&last)
            .filter(|last| last.flags & (opening | header::IS_SEALED) == header::TRAILER_FLAGS)
            .ok_or(LayerError::NotSealed)?;

        at_most("index entries", entries, MAX_ENTRIES)?;
        let index_end = index_position.saturating_add(entries * ENTRY_SIZE as u64);
        if index_position < DATA_START || index_end > index_limit {
            return Err(LayerError::Damaged("LSMT trailer").into());
        }
        let entries = blob.unpacked(&packing, index_position..index_end).await?;
        let index = Index::decode(&entries, index_position).map_err(LayerError::from)?;
        let layer = Self { packing, disk_size, index };
        // No writer lets entries share data, by which a small blob could stand for terabytes of it.
        if layer.data_size() > index_position - DATA_START {
            return Err(LayerError::Damaged("LSMT index").into());
        }
        Ok(layer)
    }

    /// The bytes of the disk that this layer supplies, not counting zeroed ones.
    pub fn data_size(&self) -> u64 {
        let data = self.index.extents().iter().filter(|extent| extent.value != Target::Zero);
        data.map(|extent| extent.length).sum()
    }
}

/// Checks that layers, given lowest first, make a disk, and returns its size: the highest that is stated.
pub fn stacked_size(layers: &[&SealedLayer]) -> Result<u64, StackError> {
    if layers.len() > MAX_LAYERS {
        return Err(StackError::TooDeep(layers.len()));
    }
    let disk_size = layers.iter().rfind(|layer| layer.disk_size > 0).ok_or(StackError::NoSize)?.disk_size;
    let beyond =
        |layer: &&SealedLayer| layer.index.extents().last().is_some_and(|last| last.end() > disk_size);
    match layers.iter().position(beyond) {
        Some(at) => Err(StackError::BeyondDisk { number: at + 1, disk_size }),
        None => Ok(disk_size),
    }
}

struct Blob<Fetch> {
    head: Vec<u8>,
    fetch: Fetch,
}

impl<E, B, F, Fetch> Blob<Fetch>
where
    E: From<LayerError>,
    B: AsRef<[u8]>,
    F: Future<Output = Result<B, E>>,
    Fetch: FnMut(Range<u64>) -> F,
{
    /// `None` if the payload is not a ZFile.
    async fn table(&mut self, payload: &Range<u64>) -> Result<Option<BlockTable>, E> {
        let (size, record_size) = (payload.end - payload.start, record::SIZE as u64);
        let first = self.bytes(payload.start..payload.start + record_size.min(size)).await?;
        if !Record::starts(&first) {
            return Ok(None);
        }
        let mut record = Record::decode(&first)?;
        if record.flags & record::IS_FINAL == 0 {
            record = Record::decode(&self.bytes(payload.end - record_size..payload.end).await?)?;
            let closing = record::IS_DATA_FILE | record::IS_SEALED;
            if record.flags & (record::IS_HEADER | closing) != closing {
                return Err(LayerError::Cut.into());
            }
        }
        at_most("compressed blocks", record.blocks, MAX_BLOCKS)?;
        let table_end = record.table_position.saturating_add(record.blocks * 4);
        if table_end > size {
            return Err(LayerError::Cut.into());
        }
        let table = self.bytes(payload.start + record.table_position..payload.start + table_end).await?;
        if record.flags & record::HAS_CRCS != 0 && crc(0, &table) != record.table_crc {
            return Err(LayerError::Damaged("ZFile block table").into());
        }
        let lengths = table.as_chunks().0.iter().map(|&length| u32::from_le_bytes(length)).collect();
        Ok(Some(BlockTable::new(record.coding, record.expanded_size, lengths)?))
    }

    async fn unpacked(&mut self, packing: &Packing, range: Range<u64>) -> Result<Vec<u8>, E> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let stored = self.bytes(packing.stored_range(range.clone())).await?;
        Ok(packing.unpack(range, &stored)?)
    }

    async fn bytes(&mut self, range: Range<u64>) -> Result<Vec<u8>, E> {
        let length = range.end - range.start;
        let bytes = match self.head.get(range.start as usize..range.end as usize) {
            Some(bytes) => bytes.to_vec(),
            None if length == 0 => Vec::new(),
            None => (self.fetch)(range).await?.as_ref().to_vec(),
        };
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(LayerError::Cut.into()) }
    }
}

fn decode(bytes: &[u8]) -> Option<Header> {
    Header::decode(bytes.first_chunk()?)
}

fn at_most(what: &'static str, found: u64, limit: u64) -> Result<(), LayerError> {
    if found > limit { Err(LayerError::TooLarge { what, found, limit }) } else { Ok(()) }
}
