//! The filesystem's view of the disk: metadata blocks wait in memory, and file data passes straight through.

use std::collections::{BTreeMap, btree_map};
use std::ops::Range;

use super::{BLOCK_SIZE, Block, Disk, Error, Result};

pub(super) struct Blocks<'disk> {
    disk: &'disk mut dyn Disk,
    held: BTreeMap<u32, Held>,
}

struct Held {
    data: Box<Block>,
    changed: bool,
}

impl<'disk> Blocks<'disk> {
    pub fn new(disk: &'disk mut dyn Disk) -> Self {
        Self { disk, held: BTreeMap::new() }
    }

    /// A metadata block, with what has been staged for it.
    pub fn read(&mut self, number: u32) -> Result<&Block> {
        Ok(&self.hold(number)?.data)
    }

    /// Replaces a metadata block. If it was read and comes out the same, the layer does not get it.
    pub fn stage(&mut self, number: u32, data: &Block) {
        if self.held.get(&number).is_none_or(|held| *held.data != *data) {
            self.held.insert(number, Held { data: Box::new(*data), changed: true });
        }
    }

    /// Replaces part of a metadata block.
    pub fn patch(&mut self, number: u32, offset: usize, bytes: &[u8]) -> Result<()> {
        let held = self.hold(number)?;
        let part = &mut held.data[offset..offset + bytes.len()];
        held.changed |= part != bytes;
        part.copy_from_slice(bytes);
        Ok(())
    }

    pub fn write_data(&mut self, first: u32, data: &[u8]) -> Result<()> {
        self.disk.write(offset_of(first), data).map_err(Error::Disk)
    }

    pub fn cut(&mut self) {
        self.disk.cut();
    }

    pub fn zero(&mut self, range: Range<u32>) -> Result<()> {
        self.held.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.disk.zero(offset_of(range.start), offset_of(range.end - range.start)).map_err(Error::Disk)
    }

    /// Writes the changed blocks in disk order, apart from any file's data.
    pub fn flush(self) -> Result<()> {
        self.disk.cut();
        for (number, held) in self.held.into_iter().filter(|(_, held)| held.changed) {
            self.disk.write(offset_of(number), &*held.data).map_err(Error::Disk)?;
        }
        Ok(())
    }

    fn hold(&mut self, number: u32) -> Result<&mut Held> {
        Ok(match self.held.entry(number) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => {
                let mut data = Box::new([0; BLOCK_SIZE]);
                self.disk.read_below(offset_of(number), &mut *data).map_err(Error::Disk)?;
                entry.insert(Held { data, changed: false })
            }
        })
    }
}

fn offset_of(block: u32) -> u64 {
    u64::from(block) * BLOCK_SIZE as u64
}
