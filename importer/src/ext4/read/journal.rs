//! Replays a jbd2 journal into the [`Device`](super::Device)'s list of replacements.
//!
//! The log is a ring of big-endian blocks. A transaction is descriptor blocks, each followed by the copies
//! that its tags announce; revoke blocks; and a commit block. The log ends at the first block that does not
//! carry the expected sequence number, and a transaction without its commit never happened.
//!
//! Checksums are not looked at. They tell a torn write from a whole one, but a commit is issued only after
//! its transaction's writes have completed, and a capture holds every completed write. The modes in which
//! that is not so are refused.

use std::collections::BTreeMap;

use super::device::Replacement;
use super::{Error, Result, Run, Volume};

const MAGIC: [u8; 4] = 0xc03b_3998_u32.to_be_bytes();
const HEADER_SIZE: usize = 12;
const UUID_SIZE: usize = 16;
/// The most that mke2fs makes, which bounds the memory of a replay.
const MAX_BLOCKS: u64 = 10_240_000;

const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK_V2: u32 = 4;
const REVOKE: u32 = 5;

const FEATURE_REVOKE: u32 = 0x1;
const FEATURE_64BIT: u32 = 0x2;
const FEATURE_CHECKSUM_V2: u32 = 0x8;
const FEATURE_CHECKSUM_V3: u32 = 0x10;

/// The copy began with the journal's magic, which was blanked.
const TAG_ESCAPED: u32 = 0x1;
const TAG_SAME_UUID: u32 = 0x2;
const TAG_LAST: u32 = 0x8;

const BAD_JOURNAL: Error = Error::Corrupt("journal");

struct Log {
    runs: Vec<Run>,
    block_size: u64,
    features: u32,
    first: u64,
    end: u64,
    position: u64,
    /// Stops a log that would go round for ever.
    blocks_left: u64,
}

impl Volume<'_> {
    /// Returns the number of transactions.
    pub(super) fn replay_journal(&mut self) -> Result<u32> {
        if self.superblock.journal_inode == 0 {
            return Err(Error::Feature("a journal on another device".into()));
        }
        let inode = self.inode(self.superblock.journal_inode)?;
        let (runs, block_size) = (self.runs(&inode)?, self.superblock.block_size);
        let header = self.block(runs.first().ok_or(BAD_JOURNAL)?.disk_offset / block_size)?;
        let [end, first, start] = [0x10, 0x14, 0x1c].map(|offset| u64::from(word(&header, offset)));
        if header[..4] != MAGIC || u64::from(word(&header, 0x0c)) != block_size {
            return Err(BAD_JOURNAL);
        }
        if start == 0 {
            return Ok(0);
        }
        let features = if word(&header, 4) == SUPERBLOCK_V2 { word(&header, 0x28) } else { 0 };
        if features & !(FEATURE_REVOKE | FEATURE_64BIT | FEATURE_CHECKSUM_V2 | FEATURE_CHECKSUM_V3) != 0 {
            return Err(Error::Feature("an unreplayed journal with fast or asynchronous commits".into()));
        }
        if !(first..end).contains(&start) || end > MAX_BLOCKS {
            return Err(BAD_JOURNAL);
        }
        let log = Log { runs, block_size, features, first, end, position: start, blocks_left: end - first };
        self.replay(log, word(&header, 0x18))
    }

    fn replay(&mut self, mut log: Log, first_sequence: u32) -> Result<u32> {
        // Kept apart until the end, so that the log is read as it is stored.
        let mut committed = BTreeMap::new();
        let (mut copies, mut revoked) = (Vec::new(), Vec::new());
        let mut transactions = 0;
        while let Some(disk_offset) = log.advance()? {
            let block = self.block(disk_offset / log.block_size)?;
            if block[..4] != MAGIC || word(&block, 8) != first_sequence.wrapping_add(transactions) {
                break;
            }
            match word(&block, 4) {
                DESCRIPTOR => {
                    for (target, flags) in log.tags(&block) {
                        let disk_offset = log.advance()?.ok_or(BAD_JOURNAL)?;
                        let prefix: &[u8] = if flags & TAG_ESCAPED != 0 { &MAGIC } else { &[] };
                        copies.push((target, Replacement { disk_offset, length: log.block_size, prefix }));
                    }
                }
                REVOKE if revoked.len() as u64 > self.superblock.blocks => return Err(BAD_JOURNAL),
                REVOKE => revoked.extend(log.revoked(&block)?),
                COMMIT => {
                    committed.extend(copies.drain(..));
                    // A revoked block may be file data by now. This cancels the copies up to and including
                    // this transaction's, and no later one.
                    revoked.drain(..).for_each(|target| _ = committed.remove(&target));
                    transactions += 1;
                }
                _ => break,
            }
        }
        for (target, replacement) in committed {
            if target >= self.device.size / log.block_size {
                return Err(BAD_JOURNAL);
            }
            self.device.replacements.insert(target * log.block_size, replacement);
        }
        Ok(transactions)
    }
}

impl Log {
    /// Where on the disk the next block is; `None` after a whole turn.
    fn advance(&mut self) -> Result<Option<u64>> {
        if self.blocks_left == 0 {
            return Ok(None);
        }
        let offset = self.position * self.block_size;
        self.position = if self.position + 1 == self.end { self.first } else { self.position + 1 };
        self.blocks_left -= 1;
        let run = self.runs.get(self.runs.partition_point(|run| run.end() <= offset));
        let run = run.filter(|run| run.offset <= offset).ok_or(BAD_JOURNAL)?;
        Ok(Some(run.disk_offset + (offset - run.offset)))
    }

    /// The block that each copy replaces, and its flags.
    fn tags(&self, descriptor: &[u8]) -> Vec<(u64, u32)> {
        let has = |feature| self.features & feature != 0;
        let size = match has(FEATURE_CHECKSUM_V3) {
            true => 16,
            false => 8 + 4 * usize::from(has(FEATURE_64BIT)) + 2 * usize::from(has(FEATURE_CHECKSUM_V2)),
        };
        let end = descriptor.len() - if has(FEATURE_CHECKSUM_V2 | FEATURE_CHECKSUM_V3) { 4 } else { 0 };
        let mut tags = Vec::new();
        let mut position = HEADER_SIZE;
        while position + size <= end {
            let high = if has(FEATURE_64BIT) { word(descriptor, position + 8) } else { 0 };
            // In every form of tag, the flags are in the low bits of the second word.
            let flags = word(descriptor, position + 4);
            tags.push((u64::from(high) << 32 | u64::from(word(descriptor, position)), flags));
            if flags & TAG_LAST != 0 {
                break;
            }
            position += size + if flags & TAG_SAME_UUID == 0 { UUID_SIZE } else { 0 };
        }
        tags
    }

    fn revoked(&self, block: &[u8]) -> Result<impl Iterator<Item = u64>> {
        let records = block.get(HEADER_SIZE + 4..word(block, HEADER_SIZE) as usize).ok_or(BAD_JOURNAL)?;
        let records = records.chunks_exact(if self.features & FEATURE_64BIT != 0 { 8 } else { 4 });
        Ok(records.map(|record| record.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))))
    }
}

fn word(block: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes([block[offset], block[offset + 1], block[offset + 2], block[offset + 3]])
}
