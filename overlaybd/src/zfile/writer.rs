//! Writing a ZFile from front to back.

use std::io::{self, Write};

use super::record::{self, Record};
use super::{Algorithm, BLOCK_CRC_SEED, Coding, crc};

/// overlaybd's default. It could not read back an incompressible block of its largest size, 64 KiB.
const BLOCK_SIZE: usize = 4096;
const ZSTD_LEVEL: i32 = 3;

pub struct Writer<W> {
    out: W,
    /// `None` for LZ4.
    zstd: Option<zstd::bulk::Compressor<'static>>,
    /// Its counts are those so far.
    record: Record,
    table: Vec<u8>,
    open_block: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, algorithm: Algorithm) -> io::Result<Self> {
        let record = Record {
            flags: record::IS_HEADER | record::IS_DATA_FILE | record::HAS_CRCS,
            table_position: record::SIZE as u64,
            blocks: 0,
            expanded_size: 0,
            table_crc: 0,
            coding: Coding { algorithm, block_size: BLOCK_SIZE as u32, checksums: true },
        };
        out.write_all(&record.encode())?;
        let zstd = (algorithm == Algorithm::Zstd).then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL));
        Ok(Self { out, zstd: zstd.transpose()?, record, table: Vec::new(), open_block: Vec::new() })
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(BLOCK_SIZE - self.open_block.len()));
            self.open_block.extend_from_slice(part);
            if self.open_block.len() == BLOCK_SIZE {
                self.close_block()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Also returns a better header, which spares readers the trailer if it is put in place of the first.
    pub fn finish(mut self) -> io::Result<(W, [u8; record::SIZE])> {
        if !self.open_block.is_empty() {
            self.close_block()?;
        }
        self.record.table_crc = crc(0, &self.table);
        let trailer =
            Record { flags: record::IS_DATA_FILE | record::IS_SEALED | record::HAS_CRCS, ..self.record };
        self.out.write_all(&self.table)?;
        self.out.write_all(&trailer.encode())?;
        self.record.flags |= record::IS_FINAL;
        Ok((self.out, self.record.encode()))
    }

    fn close_block(&mut self) -> io::Result<()> {
        let mut stored = match &mut self.zstd {
            Some(zstd) => zstd.compress(&self.open_block)?,
            None => lz4_flex::block::compress(&self.open_block),
        };
        stored.extend(crc(BLOCK_CRC_SEED, &stored).to_le_bytes());
        self.out.write_all(&stored)?;
        self.table.extend((stored.len() as u32).to_le_bytes());
        self.record.table_position += stored.len() as u64;
        self.record.blocks += 1;
        self.record.expanded_size += self.open_block.len() as u64;
        self.open_block.clear();
        Ok(())
    }
}
