//! Choosing nodes.
//!
//! Each sandbox goes to the node where it should start soonest: the cost of a node is the time to fetch what it lacks,
//! plus the time behind the starts that it has, plus a charge for being busy or full. Only a few holders of each layer
//! and a few nodes at random are looked at, so a choice takes no longer in a large cluster.

use std::time::Instant;

use aenv_cluster::State;
use aenv_cluster::proto::{Choice, PlaceRequest};
use rand::seq::IndexedRandom;

use crate::fleet::{Fleet, Node};

/// All costs are seconds, roughly.
const FETCH_KIB_PER_SECOND: f32 = 100_000.0;
/// What a node's cores take for one start each.
const ROUND_OF_STARTS: f32 = 1.0;
/// For a snapshot that must first be uploaded, and whose pages are shared only where it was taken.
const NOT_THE_HOLDER: f32 = 0.75;
/// At the utmost. Both rise slowly at first.
const BUSY: f32 = 1.0;
const FULL: f32 = 1.0;
const HOLDERS_LOOKED_AT: usize = 6;
const LAYERS_LOOKED_AT: usize = 4;
const STRANGERS_LOOKED_AT: usize = 4;
const MOST_AT_ONCE: u32 = 1000;

/// What starting a template takes.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub disk_layers: Vec<u64>,
    pub memory_layers: Vec<u64>,
    /// The VMM that can restore its memory, as in a node's registration, and the memory's size.
    pub machine: Option<(String, u32)>,
}

struct Wish<'a> {
    request: &'a PlaceRequest,
    layers: Vec<u64>,
    vmm: Option<String>,
    memory_mib: u32,
    now: Instant,
}

impl Fleet {
    /// One choice for each sandbox, or none if no node could run them even when empty.
    pub fn place(&mut self, request: &PlaceRequest, needs: &Needs, now: Instant) -> Vec<Choice> {
        let uses_memory = !request.ignores_memory;
        let machine = needs.machine.as_ref().filter(|_| uses_memory);
        let holder = request.holder.and_then(|number| self.nodes.get(&number)).filter(|_| uses_memory);
        let memory_layers = needs.memory_layers.iter().filter(|_| uses_memory);
        let wish = Wish {
            request,
            layers: needs.disk_layers.iter().chain(memory_layers).copied().collect(),
            vmm: holder.map(|node| &node.vmm).or(machine.map(|(vmm, _)| vmm)).cloned(),
            memory_mib: request.memory_mib.max(machine.map_or(0, |(_, mib)| *mib)),
            now,
        };
        (0..request.count.clamp(1, MOST_AT_ONCE)).map_while(|_| self.place_one(&wish)).collect()
    }

    fn place_one(&mut self, wish: &Wish) -> Option<Choice> {
        let weights: Vec<_> =
            wish.layers.iter().filter_map(|id| Some((*id, self.layers.get(id)?.kib()))).collect();
        let likely = self.likely_nodes(wish);
        let best = |numbers: &[u64], needs_room: bool| {
            let nodes = numbers.iter().filter_map(|number| Some((*number, self.nodes.get(number)?)));
            let fit = nodes.filter(|(number, node)| self.could_run(*number, node, wish));
            let fit = fit.filter(|(_, node)| {
                !needs_room || wish.request.is_idle || self.queued(node) < node.load.room
            });
            let costs = fit.map(|(number, node)| (number, self.cost(number, node, wish, &weights)));
            costs.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(number, _)| number)
        };
        let with_room = best(&likely, true).or_else(|| best(&self.ready, true));
        let number = with_room.or_else(|| best(&self.ready, false))?;
        if !wish.request.is_idle {
            wish.layers.iter().for_each(|layer| self.assume(number, *layer, wish.now));
            self.nodes.get_mut(&number)?.placed.push_back(wish.now);
        }
        let address = self.nodes[&number].member.registration.address.clone();
        Some(Choice { node: number, address, is_last_resort: with_room.is_none() })
    }

    fn likely_nodes(&mut self, wish: &Wish) -> Vec<u64> {
        let mut held: Vec<_> = wish.layers.iter().filter_map(|layer| self.layers.get(layer)).collect();
        // Whoever has a rare layer has the common ones below it too.
        held.sort_unstable_by_key(|layer| layer.holders.len());
        let mut likely: Vec<_> = wish.request.holder.into_iter().collect();
        for layer in held.into_iter().take(LAYERS_LOOKED_AT) {
            likely.extend(layer.holders.sample(&mut self.random, HOLDERS_LOOKED_AT));
        }
        likely.extend(self.ready.sample(&mut self.random, STRANGERS_LOOKED_AT));
        likely
    }

    fn could_run(&self, number: u64, node: &Node, wish: &Wish) -> bool {
        node.member.state == State::Ready
            && node.is_heard(wish.now, self.lease)
            && node.load.memory_mib >= wish.memory_mib
            && wish.vmm.as_ref().is_none_or(|vmm| *vmm == node.vmm)
            && !wish.request.avoid.contains(&number)
    }

    /// The starts that a node has not reported yet. Each other scheduler is taken to have sent as many.
    fn queued(&self, node: &Node) -> u32 {
        node.placed.len() as u32 * self.schedulers
    }

    fn cost(&self, number: u64, node: &Node, wish: &Wish, weights: &[(u64, u32)]) -> f32 {
        let lacking = weights.iter().filter(|(layer, _)| !node.layers.contains_key(layer));
        let lacking_kib: f32 = lacking.map(|(_, kib)| *kib as f32).sum();
        let starts = (node.load.starting as usize + node.placed.len()) as f32;
        let is_far = wish.request.holder.is_some_and(|holder| holder != number);
        lacking_kib / FETCH_KIB_PER_SECOND
            + ROUND_OF_STARTS * starts / node.load.cores.max(1) as f32
            + if is_far { NOT_THE_HOLDER } else { 0.0 }
            + BUSY * node.load.cpu_used.powi(4)
            + FULL * node.load.memory_used.powi(4)
    }
}
