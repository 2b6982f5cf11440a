//! The last bytes of one output, addressed by their offsets in all of it.

use std::collections::VecDeque;

/// A power of two, which the buffer doubles up to.
pub const TAIL_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    end: u64,
}

impl Tail {
    pub fn push(&mut self, data: &[u8]) {
        self.end += data.len() as u64;
        let data = &data[data.len().saturating_sub(TAIL_BYTES)..];
        self.bytes.drain(..(self.bytes.len() + data.len()).saturating_sub(TAIL_BYTES));
        self.bytes.reserve_exact((self.bytes.len() + data.len()).next_power_of_two() - self.bytes.len());
        self.bytes.extend(data);
    }

    /// How many bytes from `offset` on are gone, and those after them. `None` for an offset past the end.
    pub fn since(&self, offset: u64) -> Option<(u64, Vec<u8>)> {
        let wanted = self.end.checked_sub(offset)?;
        let kept = wanted.min(self.bytes.len() as u64);
        let skipped = self.bytes.len() - kept as usize;
        let (front, back) = self.bytes.as_slices();
        let parts = [&front[skipped.min(front.len())..], &back[skipped.saturating_sub(front.len())..]];
        Some((wanted - kept, parts.concat()))
    }

    /// The length of all the output so far.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn forget(&mut self) {
        self.bytes = VecDeque::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_keeping_everything() {
        let (mut tail, mut all) = (Tail::default(), Vec::new());
        for length in [0, 1, 70_000, 65_536, 126_607, 1, 3, 200_000, TAIL_BYTES + 5, 99_999] {
            let data: Vec<u8> = (all.len()..all.len() + length).map(|at| (at % 251) as u8).collect();
            tail.push(&data);
            all.extend(data);
            let oldest = all.len().saturating_sub(TAIL_BYTES);
            for offset in
                [0, oldest.saturating_sub(1), oldest, all.len() / 2, all.len() - length / 2, all.len()]
            {
                let start = offset.max(oldest);
                assert!(tail.since(offset as u64) == Some(((start - offset) as u64, all[start..].to_vec())));
            }
            assert!(tail.since(all.len() as u64 + 1).is_none() && tail.memory_bytes() <= TAIL_BYTES);
        }
        tail.forget();
        assert_eq!(tail.since(7), Some((all.len() as u64 - 7, Vec::new())));
    }
}
