//! The filesystem's view of the disk: metadata blocks wait in memory, and file data passes straight through.
//!
//! Every directory and long symlink has a block of its own that is nearly all zeros, and a layer of
//! `node_modules` can have 100,000 of them. So all but the latest blocks wait compressed.

use std::collections::{BTreeMap, btree_map};
use std::ops::Range;

use super::{BLOCK_SIZE, Block, Disk, Error, Result};

/// 8 MiB.
const MAX_PLAIN_BLOCKS: usize = 2048;

pub(super) struct Blocks<'disk> {
    disk: &'disk mut dyn Disk,
    /// No block is in both of these.
    plain: BTreeMap<u32, Held<Block>>,
    packed: BTreeMap<u32, Held<[u8]>>,
}

struct Held<Data: ?Sized> {
    data: Box<Data>,
    changed: bool,
}

impl Held<Block> {
    fn pack(self) -> Held<[u8]> {
        // Copied, since shrinking the buffer in place would leave the heap full of gaps.
        Held { data: lz4_flex::block::compress(&*self.data).as_slice().into(), changed: self.changed }
    }
}

impl Held<[u8]> {
    fn unpack(self) -> Held<Block> {
        let mut data = Box::new([0; BLOCK_SIZE]);
        lz4_flex::block::decompress_into(&self.data, &mut *data).expect("it was packed from a block");
        Held { data, changed: self.changed }
    }
}

impl<'disk> Blocks<'disk> {
    pub fn new(disk: &'disk mut dyn Disk) -> Self {
        Self { disk, plain: BTreeMap::new(), packed: BTreeMap::new() }
    }

    /// A metadata block, with what has been staged for it.
    pub fn read(&mut self, number: u32) -> Result<&Block> {
        Ok(&self.hold(number)?.data)
    }

    /// Replaces a metadata block. If it was read and comes out the same, the layer does not get it.
    pub fn stage(&mut self, number: u32, data: &Block) {
        self.make_plain(number);
        if self.plain.get(&number).is_none_or(|held| *held.data != *data) {
            self.plain.insert(number, Held { data: Box::new(*data), changed: true });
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
        self.plain.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.packed.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.disk.zero(offset_of(range.start), offset_of(range.end - range.start)).map_err(Error::Disk)
    }

    /// Writes the changed blocks in disk order, apart from any file's data.
    pub fn flush(mut self) -> Result<()> {
        self.pack_all();
        self.disk.cut();
        for (number, held) in self.packed.into_iter().filter(|(_, held)| held.changed) {
            self.disk.write(offset_of(number), &*held.unpack().data).map_err(Error::Disk)?;
        }
        Ok(())
    }

    /// Makes room for one more plain block, and unpacks this one if it is held.
    fn make_plain(&mut self, number: u32) {
        if self.plain.len() >= MAX_PLAIN_BLOCKS {
            self.pack_all();
        }
        self.plain.extend(self.packed.remove(&number).map(|held| (number, held.unpack())));
    }

    fn pack_all(&mut self) {
        let plain = std::mem::take(&mut self.plain);
        self.packed.extend(plain.into_iter().map(|(number, held)| (number, held.pack())));
    }

    fn hold(&mut self, number: u32) -> Result<&mut Held<Block>> {
        self.make_plain(number);
        Ok(match self.plain.entry(number) {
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
