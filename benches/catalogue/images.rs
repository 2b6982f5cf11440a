//! The catalogue's images: each is `scale-base` with its own text in the blocks of the file `/task`.

use std::ops::Range;
use std::sync::Arc;

use aenv_registry_cache::{Registry, Snapshot, Stack};
use anyhow::{Context, Result};

pub const BLOCK: usize = 4096;
/// What fills `/task` in the base.
const PLACEHOLDER: u8 = b'?';

pub fn name(number: u64) -> String {
    format!("tasks/{:04}:{:03}", number / 1000, number % 1000)
}

/// Blocks that no other image has, and that compress well, so that 1.5 million fit a small disk.
pub fn text(number: u64, blocks: Range<u64>) -> Vec<u8> {
    let block = |block| format!("{:<63}\n", format!("image {number}, block {block}")).repeat(BLOCK / 64);
    blocks.map(block).collect::<String>().into_bytes()
}

pub struct Base {
    pub snapshot: Snapshot,
    pub stack: Arc<Stack>,
    /// All of its data, by offset.
    pub data: Vec<(u64, Vec<u8>)>,
    /// Where `/task` lies, and its length in blocks.
    pub task: (u64, u64),
}

impl Base {
    pub async fn open(registry: &Registry) -> Result<Self> {
        let snapshot = registry.catalogue().resolve("scale-base").await?;
        let stack = registry.open_stack(&snapshot.disks[0].layers).await?;
        let (mut data, mut task) = (Vec::new(), None);
        for range in stack.data_ranges() {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            stack.read(range.start, &mut bytes).await?;
            for (block, offset) in bytes.chunks(BLOCK).zip(range.clone().step_by(BLOCK)) {
                if block == [PLACEHOLDER; BLOCK] {
                    task.get_or_insert((offset, 0)).1 += 1;
                }
            }
            data.push((range.start, bytes));
        }
        Ok(Self { snapshot, stack, data, task: task.context("scale-base has no /task")? })
    }
}
