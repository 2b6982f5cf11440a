//! What files, symlinks and devices hold.

use std::io::Read;
use std::ops::Range;

use super::extent::{self, Extent};
use super::field::Fields;
use super::inode::{Inode, MAP_SIZE};
use super::{BLOCK_SIZE, Error, Filesystem, Ino, Result};

const BLOCK: u64 = BLOCK_SIZE as u64;
const MAX_FILE_SIZE: u64 = u32::MAX as u64 * BLOCK;
const PIECE_SIZE: usize = 1 << 20;

/// A file of this size or more shares no chunk with its neighbours, so that it is found again in any other
/// image. Smaller ones are left together, because alone they compress badly. For Debian with Python, stored
/// alone and after a minimal Debian, this gave 119 and 59 MB; cutting at every file, 121 and 57; at none, 118
/// and 64.
const OWN_CHUNK_SIZE: u64 = 16 << 10;

/// The part of a file that has been read but has no blocks yet.
#[derive(Default)]
struct Piece {
    first_block: u32,
    bytes: Vec<u8>,
}

impl Filesystem<'_> {
    /// Streams a file to the disk. `content` has the bytes of the `stored` ranges, which ascend and lie
    /// within `size`; the rest of the file is holes.
    pub(super) fn write_file(
        &mut self,
        inode: &mut Inode,
        size: u64,
        stored: &[Range<u64>],
        content: &mut dyn Read,
    ) -> Result<()> {
        if size > MAX_FILE_SIZE {
            return Err(Error::Limit("a file of 16 TiB or more"));
        }
        let stored_size: u64 = stored.iter().map(|range| range.end - range.start).sum();
        if stored_size > u64::from(self.geometry.blocks) * BLOCK {
            return Err(Error::OutOfBlocks);
        }
        if stored_size >= OWN_CHUNK_SIZE {
            self.blocks.cut();
        }
        let mut extents = Vec::new();
        let mut piece = Piece::default();
        for range in stored {
            let mut position = range.start;
            while position < range.end {
                let block = (position / BLOCK) as u32;
                // A piece ends when it is full or at a hole, but two ranges may share a block.
                if block >= piece.first_block + piece.bytes.len().div_ceil(BLOCK_SIZE) as u32 {
                    self.write_piece(&mut piece, &mut extents)?;
                    piece.first_block = block;
                }
                let start = (position - u64::from(piece.first_block) * BLOCK) as usize;
                let length = (range.end - position).min((PIECE_SIZE - start) as u64);
                piece.bytes.resize(start + length as usize, 0);
                content.read_exact(&mut piece.bytes[start..]).map_err(Error::Content)?;
                position += length;
            }
        }
        self.write_piece(&mut piece, &mut extents)?;
        if stored_size >= OWN_CHUNK_SIZE {
            self.blocks.cut();
        }
        inode.size = size;
        self.map_extents(inode, &extents)
    }

    fn write_piece(&mut self, piece: &mut Piece, extents: &mut Vec<Extent>) -> Result<()> {
        piece.bytes.resize(piece.bytes.len().next_multiple_of(BLOCK_SIZE), 0);
        let mut logical = piece.first_block;
        let mut rest = piece.bytes.as_slice();
        while !rest.is_empty() {
            let blocks = self.groups.allocate_blocks((rest.len() / BLOCK_SIZE) as u32)?;
            let data;
            (data, rest) = rest.split_at(blocks.len() * BLOCK_SIZE);
            self.blocks.write_data(blocks.start, data)?;
            extent::append(extents, logical, blocks.clone());
            logical += blocks.end - blocks.start;
        }
        piece.bytes.clear();
        Ok(())
    }

    pub(super) fn write_symlink(&mut self, inode: &mut Inode, target: &[u8]) -> Result<()> {
        if target.is_empty() || target.len() >= BLOCK_SIZE || target.contains(&0) {
            return Err(Error::Limit("a symlink whose target is empty, has a NUL, or is over 4095 bytes"));
        }
        inode.size = target.len() as u64;
        if target.len() < MAP_SIZE {
            inode.map.put(0, target);
            return Ok(());
        }
        let physical = self.groups.allocate_blocks(1)?.start;
        let mut block = [0; BLOCK_SIZE];
        block.put(0, target);
        self.blocks.stage(physical, &block);
        self.map_extents(inode, &[Extent { logical: 0, physical, length: 1 }])
    }

    pub fn read_symlink(&mut self, ino: Ino) -> Result<Vec<u8>> {
        let inode = self.inode(ino)?;
        let holder: &[u8] = match self.extents(&inode)?.first() {
            Some(extent) => self.blocks.read(extent.physical)?,
            None => &inode.map,
        };
        holder.get(..inode.size as usize).map(Vec::from).ok_or(Error::Corrupt("symlink"))
    }
}

/// Small device numbers go in the first word of the map, and others, in Linux's wider form, in the second.
pub(super) fn write_device(inode: &mut Inode, major: u32, minor: u32) -> Result<()> {
    match (major, minor) {
        (0..256, 0..256) => inode.map.put_u32(0, major << 8 | minor),
        (0..0x1000, 0..0x10_0000) => inode.map.put_u32(4, minor & 0xff | major << 8 | (minor & !0xff) << 12),
        _ => return Err(Error::Limit("a device number over 12 and 20 bits")),
    }
    Ok(())
}
