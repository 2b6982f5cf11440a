//! Directories. A hashed directory hides its index in records that look unused, so reading every block in
//! order lists both kinds.

use super::{Error, Inode, Result, Volume};
use crate::ext4::field::Fields;

const RECORD_HEADER: usize = 8;
/// Bounds the memory that one directory can claim. It holds ten million names of ordinary length.
const MAX_SIZE: u64 = 512 << 20;
const MAX_NAMES: usize = 10_000_000;
const BAD_ENTRY: Error = Error::Corrupt("directory entry");

impl Volume<'_> {
    /// Each name with its inode's number, sorted. No name comes twice, and none could change a path.
    pub fn entries(&mut self, directory: &Inode) -> Result<Vec<(Vec<u8>, u32)>> {
        if directory.size > MAX_SIZE {
            return Err(Error::Feature("a directory of more than 512 MiB".into()));
        }
        let block_size = self.superblock.block_size;
        let mut entries = Vec::new();
        for run in self.runs(directory)? {
            for disk_offset in (run.disk_offset..run.disk_offset + run.length).step_by(block_size as usize) {
                parse_block(&self.block(disk_offset / block_size)?, &mut entries)?;
                if entries.len() > MAX_NAMES {
                    return Err(Error::Feature("a directory of more than 10 million names".into()));
                }
            }
        }
        entries.sort_unstable();
        if entries.windows(2).any(|pair| pair[0].0 == pair[1].0) { Err(BAD_ENTRY) } else { Ok(entries) }
    }
}

/// A chain of `struct ext4_dir_entry_2`.
fn parse_block(mut block: &[u8], entries: &mut Vec<(Vec<u8>, u32)>) -> Result<()> {
    while block.len() >= RECORD_HEADER {
        let record;
        (record, block) = block.split_at_checked(block.u16_at(4).into()).ok_or(BAD_ENTRY)?;
        let (header, rest) = record.split_at_checked(RECORD_HEADER).ok_or(BAD_ENTRY)?;
        let (inode, name) = (header.u32_at(0), rest.get(..header[6].into()));
        match name {
            _ if inode == 0 => {}
            Some(b"." | b"..") => {}
            Some(name) if !name.is_empty() && !name.contains(&b'/') && !name.contains(&0) => {
                entries.push((name.to_vec(), inode));
            }
            _ => return Err(BAD_ENTRY),
        }
    }
    Ok(())
}
