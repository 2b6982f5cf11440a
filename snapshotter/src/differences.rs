//! Where two views of a volume may differ, told from their indexes alone.

use std::ops::Range;

use aenv_overlaybd::BlockState;
use aenv_registry_cache::Stack;

use crate::Layers;

impl Layers {
    /// Ascending ranges, outside which the two read the same. Neither may be taking writes. No data is read.
    pub fn differences(&self, other: &Self) -> Vec<Range<u64>> {
        let (one, other) = (self.rebased(), other.rebased());
        let whole = 0..one.size.max(other.size);
        let (mut ranges, shared) = if one.size != other.size {
            return vec![whole];
        } else if one.base.layer_ids() == other.base.layer_ids() {
            (Vec::new(), one.deltas.iter().zip(&other.deltas).take_while(|(a, b)| a.id == b.id).count())
        } else if one.base.is_open() && other.base.is_open() {
            (of_stacks(&one.base, &other.base, one.size), 0)
        } else {
            return vec![whole];
        };
        for delta in one.deltas[shared..].iter().chain(&other.deltas[shared..]) {
            let runs = delta.layer.runs(whole.clone()).into_iter();
            ranges.extend(
                runs.filter(|run| run.value != BlockState::Untouched).map(|run| run.start..run.end()),
            );
        }
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        ranges
    }
}

fn of_stacks(one: &Stack, other: &Stack, size: u64) -> Vec<Range<u64>> {
    let (mut ranges, mut at) = (Vec::new(), 0);
    while at < size {
        let ((first, length), (second, other_length)) =
            (one.provenance(at..size), other.provenance(at..size));
        let end = at + length.min(other_length);
        ranges.extend((first != second).then_some(at..end));
        at = end;
    }
    ranges
}
