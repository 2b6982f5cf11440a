//! Directories in memory, and their blocks.
//!
//! A directory that fits in one block is a plain list. A larger one gets a hash index, because the kernel
//! never adds one later and would scan the whole list on every lookup. Its blocks are the index's root,
//! the leaves in hash order, and then, if the root cannot name all the leaves, one level of inner nodes.
//! Index blocks look like unused space to a reader of plain lists, so one parser serves both kinds.

use std::collections::BTreeMap;

use super::field::Fields;
use super::name_hash::{HALF_MD4, name_hash};
use super::{BLOCK_SIZE, Block, Error, Ino, Kind, Result};

const RECORD_HEADER: usize = 8;
const DOTS_SIZE: usize = 24;
/// Where the table of hashes and blocks starts in the root and in an inner node.
const ROOT_TABLE: usize = 32;
const NODE_TABLE: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub ino: Ino,
    pub kind: Kind,
    /// Whether the layer being written made this name, or something under it. Not kept on disk.
    pub in_this_layer: bool,
}

pub(super) struct Directory {
    pub parent: Ino,
    pub entries: BTreeMap<Box<[u8]>, Entry>,
    pub changed: bool,
}

#[derive(Clone, Copy)]
struct Record<'name> {
    name: &'name [u8],
    ino: Ino,
    kind: Kind,
}

impl Record<'_> {
    fn size(&self) -> usize {
        RECORD_HEADER + self.name.len().next_multiple_of(4)
    }
}

/// A row of an index: the lowest hash under a child, and the child's position in the directory.
#[derive(Clone, Copy)]
struct Child {
    hash: u32,
    block: u32,
}

impl Directory {
    pub fn new(parent: Ino) -> Self {
        Self { parent, entries: BTreeMap::new(), changed: true }
    }

    /// Adds the entries that one of its blocks holds.
    pub fn absorb(&mut self, block: &Block) -> Result<()> {
        let corrupt = || Error::Corrupt("directory");
        let mut rest = block.as_slice();
        while !rest.is_empty() {
            let length = rest.get(..RECORD_HEADER).ok_or_else(corrupt)?.u16_at(4).into();
            let record;
            (record, rest) =
                rest.split_at_checked(length).filter(|_| length >= RECORD_HEADER).ok_or_else(corrupt)?;
            let Some(ino) = record.u32_at(0).checked_sub(1).map(Ino::from_index) else { continue };
            let kind = Kind::ALL.into_iter().find(|&kind| kind as u8 == record[7]).ok_or_else(corrupt)?;
            match record[RECORD_HEADER..].get(..record[6].into()).ok_or_else(corrupt)? {
                b"." => {}
                b".." => self.parent = ino,
                name => _ = self.entries.insert(name.into(), Entry { ino, kind, in_this_layer: false }),
            }
        }
        Ok(())
    }

    /// Its blocks: one if it is a plain list, more if it is indexed.
    pub fn encode(&self, own: Ino) -> Result<Vec<Block>> {
        let dots = [(&b"."[..], own), (b"..", self.parent)].map(|(name, ino)| Record {
            name,
            ino,
            kind: Kind::Directory,
        });
        let records =
            self.entries.iter().map(|(name, entry)| Record { name, ino: entry.ino, kind: entry.kind });
        if DOTS_SIZE + records.clone().map(|record| record.size()).sum::<usize>() <= BLOCK_SIZE {
            return Ok(vec![list_block(dots.into_iter().chain(records))]);
        }

        let mut blocks = vec![list_block(dots)];
        let mut children = push_leaves(&mut blocks, records);
        let has_inner_nodes = children.len() > table_capacity(ROOT_TABLE);
        if has_inner_nodes {
            children = push_inner_nodes(&mut blocks, &children);
        }
        if children.len() > table_capacity(ROOT_TABLE) {
            return Err(Error::Limit("a directory of more than 1 GiB of names"));
        }
        // `struct dx_root_info`: reserved, the hash, this structure's length, the levels below, flags
        blocks[0].put(DOTS_SIZE, &[0, 0, 0, 0, HALF_MD4, 8, has_inner_nodes.into(), 0]);
        put_table(&mut blocks[0], ROOT_TABLE, &children);
        Ok(blocks)
    }
}

fn push_leaves<'name>(blocks: &mut Vec<Block>, records: impl Iterator<Item = Record<'name>>) -> Vec<Child> {
    let mut hashed: Vec<_> = records.map(|record| (name_hash(record.name), record)).collect();
    hashed.sort_by_key(|(hash, _)| *hash);

    let mut leaves = Vec::new();
    let mut previous_hash = None;
    let mut rest = hashed.as_slice();
    while let Some(&(hash, _)) = rest.first() {
        let mut used = 0;
        let fits = |(_, record): &&(u32, Record)| {
            used += record.size();
            used <= BLOCK_SIZE
        };
        let leaf;
        (leaf, rest) = rest.split_at(rest.iter().take_while(fits).count());
        // The lowest bit tells a lookup that names with this hash began in the leaf before.
        leaves
            .push(Child { hash: hash | u32::from(previous_hash == Some(hash)), block: blocks.len() as u32 });
        previous_hash = leaf.last().map(|(hash, _)| *hash);
        blocks.push(list_block(leaf.iter().map(|(_, record)| *record)));
    }
    leaves
}

fn push_inner_nodes(blocks: &mut Vec<Block>, leaves: &[Child]) -> Vec<Child> {
    let mut nodes = Vec::new();
    for children in leaves.chunks(table_capacity(NODE_TABLE)) {
        let mut block = list_block([]);
        put_table(&mut block, NODE_TABLE, children);
        nodes.push(Child { hash: children[0].hash, block: blocks.len() as u32 });
        blocks.push(block);
    }
    nodes
}

/// A run of `struct ext4_dir_entry_2`, the last of which stretches to the end of the block.
fn list_block<'name>(records: impl IntoIterator<Item = Record<'name>>) -> Block {
    let mut block = [0; BLOCK_SIZE];
    let (mut last, mut next) = (0, 0);
    for record in records {
        block.put_u32(next, record.ino.number());
        block.put_u16(next + 4, record.size() as u16);
        block.put(next + 6, &[record.name.len() as u8, record.kind as u8]);
        block.put(next + RECORD_HEADER, record.name);
        (last, next) = (next, next + record.size());
    }
    block.put_u16(last + 4, (BLOCK_SIZE - last) as u16);
    block
}

const fn table_capacity(start: usize) -> usize {
    (BLOCK_SIZE - start) / 8
}

fn put_table(block: &mut Block, start: usize, children: &[Child]) {
    for (row, child) in children.iter().enumerate() {
        block.put_u32(start + 8 * row, child.hash);
        block.put_u32(start + 8 * row + 4, child.block);
    }
    // The first hash is implied, and its place holds the table's capacity and length.
    block.put_u16(start, table_capacity(start) as u16);
    block.put_u16(start + 2, children.len() as u16);
}
