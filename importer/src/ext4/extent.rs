//! Extent trees, which map a file's blocks to the disk's.
//!
//! A node is a 12-byte header and 12-byte records, each starting with the first logical block that it
//! covers. The root is in the inode and holds four. A tree is always built whole, from the leaves up.

use std::ops::Range;

use super::field::Fields;
use super::inode::{FLAG_EXTENTS, Inode, MAP_SIZE};
use super::{BLOCK_SIZE, Error, Filesystem, Result};

const MAGIC: u16 = 0xf30a;
const RECORD_SIZE: usize = 12;
const MAX_DEPTH: u16 = 5;
/// Longer lengths would mean "unwritten".
const MAX_LENGTH: u32 = 32_768;

type Record = [u8; RECORD_SIZE];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub logical: u32,
    pub physical: u32,
    pub length: u32,
}

impl Extent {
    pub fn blocks(self) -> Range<u32> {
        self.physical..self.physical + self.length
    }
}

/// Maps `blocks` from `logical` on, lengthening the last extent where that is possible.
pub(super) fn append(extents: &mut Vec<Extent>, logical: u32, blocks: Range<u32>) {
    for (offset, physical) in (0..).zip(blocks) {
        let logical = logical + offset;
        match extents.last_mut() {
            Some(last)
                if last.logical + last.length == logical
                    && last.blocks().end == physical
                    && last.length < MAX_LENGTH =>
            {
                last.length += 1;
            }
            _ => extents.push(Extent { logical, physical, length: 1 }),
        }
    }
}

impl Filesystem<'_> {
    /// Gives a tree to an inode that has none.
    pub(super) fn map_extents(&mut self, inode: &mut Inode, extents: &[Extent]) -> Result<()> {
        inode.flags |= FLAG_EXTENTS;
        inode.mapped_blocks = extents.iter().map(|extent| extent.length).sum();
        let mut records: Vec<_> = extents.iter().map(leaf_record).collect();
        let mut depth = 0;
        while records.len() > capacity(MAP_SIZE) {
            let mut parents = Vec::new();
            for children in records.chunks(capacity(BLOCK_SIZE)) {
                let block = self.groups.allocate_blocks(1)?.start;
                self.blocks.stage(block, &encode_node(depth, children));
                inode.mapped_blocks += 1;
                parents.push(index_record(children[0].u32_at(0), block));
            }
            records = parents;
            depth += 1;
        }
        inode.map = encode_node(depth, &records);
        Ok(())
    }

    /// The inode's extents, in logical order.
    pub(super) fn extents(&mut self, inode: &Inode) -> Result<Vec<Extent>> {
        Ok(self.read_tree(inode)?.extents)
    }

    /// Releases the blocks of the tree itself, and hands the extents to the caller.
    pub(super) fn unmap_extents(&mut self, inode: &mut Inode) -> Result<Vec<Extent>> {
        let tree = self.read_tree(inode)?;
        for block in tree.nodes {
            self.groups.release_blocks(block..block + 1);
        }
        inode.flags &= !FLAG_EXTENTS;
        Ok(tree.extents)
    }

    fn read_tree(&mut self, inode: &Inode) -> Result<Tree> {
        let mut tree = Tree::default();
        if inode.flags & FLAG_EXTENTS != 0 {
            self.read_node(&inode.map, MAX_DEPTH + 1, &mut tree)?;
        }
        Ok(tree)
    }

    fn read_node(&mut self, node: &[u8], parent_depth: u16, tree: &mut Tree) -> Result<()> {
        let (count, depth) = (usize::from(node.u16_at(2)), node.u16_at(6));
        if node.u16_at(0) != MAGIC || count > capacity(node.len()) || depth >= parent_depth {
            return Err(Error::Corrupt("extent tree"));
        }
        for record in node.chunks_exact(RECORD_SIZE).skip(1).take(count) {
            if depth == 0 {
                let length = record.u16_at(4).into();
                tree.extents.push(Extent { logical: record.u32_at(0), physical: record.u32_at(8), length });
            } else {
                let block = record.u32_at(4);
                tree.nodes.push(block);
                let child = *self.blocks.read(block)?;
                self.read_node(&child, depth, tree)?;
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Tree {
    extents: Vec<Extent>,
    nodes: Vec<u32>,
}

const fn capacity(node_size: usize) -> usize {
    node_size / RECORD_SIZE - 1
}

fn encode_node<const SIZE: usize>(depth: u16, records: &[Record]) -> [u8; SIZE] {
    let mut node = [0; SIZE];
    node.put_u16(0, MAGIC);
    node.put_u16(2, records.len() as u16);
    node.put_u16(4, capacity(SIZE) as u16);
    node.put_u16(6, depth);
    node.put(RECORD_SIZE, records.as_flattened());
    node
}

fn leaf_record(extent: &Extent) -> Record {
    let mut record = [0; RECORD_SIZE];
    record.put_u32(0, extent.logical);
    record.put_u16(4, extent.length as u16);
    record.put_u32(8, extent.physical);
    record
}

fn index_record(logical: u32, child: u32) -> Record {
    let mut record = [0; RECORD_SIZE];
    record.put_u32(0, logical);
    record.put_u32(4, child);
    record
}
