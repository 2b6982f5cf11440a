//! Keeping a sandbox's chain of layers short, however many steps it takes.
//!
//! A merge writes a new index and moves no data, so its cost is the size of the layers' records. Each layer is
//! left alone until those above it weigh three times as much. Depth then grows with the logarithm of the
//! number of steps, and so does the number of times that one extent is written again.

use std::sync::Arc;

use aenv_registry_cache::{Error, Registry, Stack, WriteStats};

use crate::Result;

const OUTWEIGHED: u64 = 3;
/// Fewer are not worth two more objects.
const LEAST_MERGED: usize = 4;

/// How much of a chain to merge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urge {
    AsDue,
    /// So that the chain lets go of chunks that nothing can read any more.
    All,
}

/// The same bytes, perhaps in fewer layers. An image's own layers, which others share, always stay.
pub(crate) async fn shorten(
    registry: &Registry,
    stack: Arc<Stack>,
    urge: Urge,
) -> Result<(Arc<Stack>, WriteStats)> {
    let own = stack.layers().iter().rev().take_while(|layer| layer.is_mergeable() && layer.is_referable());
    let weights: Vec<_> = own.map(|layer| layer.weight()).collect();
    let count = if urge == Urge::All { weights.len() } else { due(&weights) };
    if count < 2 {
        return Ok((stack, WriteStats::default()));
    }
    let (mut ids, upper) = (stack.layer_ids(), stack.layers()[stack.layers().len() - count..].to_vec());
    ids.truncate(ids.len() - count);
    let (below, merger) = (registry.open_stack(&ids).await?, registry.clone());
    let merged =
        tokio::task::spawn_blocking(move || merger.merge(&below, &upper)).await.map_err(Error::from)??;
    let Some((layer, stats)) = merged else { return Ok((stack, WriteStats::default())) };
    ids.push(layer.id());
    Ok((registry.open_stack(&ids).await?, stats))
}

/// How many layers to merge, given their weights from the top down.
fn due(weights: &[u64]) -> usize {
    let (mut above, mut count) = (0, 0);
    for (depth, &weight) in (1..).zip(weights) {
        if depth >= LEAST_MERGED && weight * OUTWEIGHED <= above {
            count = depth;
        }
        above += weight;
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_and_rewriting_stay_small_whatever_the_steps_weigh() {
        let patterns: [fn(u64) -> u64; 4] =
            [|_| 100, |step| 10_001 - step, |step| step, |step| 1 + step % 7 * 500];
        for weight_of in patterns {
            let (mut chain, mut deepest, mut rewritten) = (Vec::new(), 0, 0);
            for step in 1..=10_000 {
                chain.insert(0, weight_of(step));
                if let count @ 1.. = due(&chain) {
                    let merged = chain.drain(..count).sum();
                    chain.insert(0, merged);
                    rewritten += merged;
                }
                deepest = chain.len().max(deepest);
            }
            assert!(deepest <= 24 && rewritten <= 8 * chain.iter().sum::<u64>(), "{deepest}, {rewritten}");
        }
    }
}
