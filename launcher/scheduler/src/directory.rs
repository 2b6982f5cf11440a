//! Which node last told of each sandbox.

use std::collections::{HashMap, VecDeque};

use aenv_routing::ids::ID_LENGTH;

/// Sandboxes that have ended are remembered too, since their node knows why. This many take about 100 MB.
const MOST_ENDED: usize = 1 << 20;

pub type SandboxId = [u8; ID_LENGTH];

#[derive(Default)]
pub struct Directory {
    /// The node, and whether it still has the sandbox.
    by_id: HashMap<SandboxId, (u64, bool)>,
    ended: VecDeque<SandboxId>,
}

impl Directory {
    pub fn node_of(&self, id: &SandboxId) -> Option<u64> {
        self.by_id.get(id).map(|(node, _)| *node)
    }

    pub fn add(&mut self, id: SandboxId, node: u64) {
        self.by_id.insert(id, (node, true));
    }

    pub fn remove(&mut self, id: SandboxId, node: u64) {
        if let Some(entry) = self.by_id.get_mut(&id).filter(|entry| **entry == (node, true)) {
            entry.1 = false;
            self.ended.push_back(id);
        }
        if self.ended.len() > MOST_ENDED
            && let Some(oldest) = self.ended.pop_front()
            && self.by_id.get(&oldest).is_some_and(|(_, has_it)| !has_it)
        {
            self.by_id.remove(&oldest);
        }
    }
}
