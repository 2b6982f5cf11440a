//! The nodes, as this scheduler knows them. It does no I/O and reads no clock.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::proto::{Load, NodeReport, ReportReply, Sandbox};
use aenv_cluster::{Member, Roster, State, node_number};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::directory::{Directory, SandboxId};

/// A start that was placed this long before a report came is counted in that report.
const REPORT_LAG: Duration = Duration::from_millis(700);
/// A node is taken to have the layers that it was sent for, until it has had the time to say so itself.
const ASSUMPTION_TIME: Duration = Duration::from_secs(30);
/// What a start reads of a layer that nobody has reported.
const ASSUMED_KIB: u32 = 8 << 10;
const MOST_SOURCES: usize = 3;
/// A node's sources are drawn from this many before it, so that a layer's first holder does not serve everyone.
const SOURCE_WINDOW: usize = 16;

pub struct Fleet {
    pub(crate) nodes: HashMap<u64, Node>,
    /// Those that are ready by the roster, to draw from.
    pub(crate) ready: Vec<u64>,
    pub(crate) layers: HashMap<u64, Layer>,
    pub(crate) schedulers: u32,
    pub(crate) lease: Duration,
    pub(crate) random: SmallRng,
    directory: Directory,
    /// Sandboxes that two nodes have told of.
    doubles: Vec<(SandboxId, [u64; 2])>,
}

pub(crate) struct Node {
    pub member: Arc<Member>,
    /// Of its VMM.
    pub vmm: String,
    pub load: Load,
    pub heard_at: Option<Instant>,
    /// Starts that its load does not count yet.
    pub placed: VecDeque<Instant>,
    /// With the time, those that are only assumed.
    pub layers: HashMap<u64, Option<Instant>>,
    pub sandboxes: HashMap<SandboxId, Entry>,
    assumed: VecDeque<(Instant, u64)>,
    /// The series and the number of the report that should come next.
    expected: (u64, u64),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub is_offered: bool,
    pub started_at_ms: i64,
    pub metadata: Box<str>,
}

pub(crate) struct Layer {
    /// In the order in which they came by it.
    pub holders: Vec<u64>,
    /// What one of them last said that it has.
    reported_kib: Option<u32>,
}

impl Layer {
    pub fn kib(&self) -> u32 {
        self.reported_kib.unwrap_or(ASSUMED_KIB)
    }
}

impl Fleet {
    /// A node that has not reported for a `lease` gets no sandboxes.
    pub fn new(lease: Duration, seed: u64) -> Self {
        let (nodes, ready, layers, directory, doubles) = Default::default();
        Self {
            nodes,
            ready,
            layers,
            schedulers: 1,
            lease,
            random: SmallRng::seed_from_u64(seed),
            directory,
            doubles,
        }
    }

    pub fn set_roster(&mut self, roster: &Roster) {
        let members = roster.members().filter(|member| member.state != State::Lost);
        let members: Vec<_> = members.map(|member| (node_number(member.id()), member)).collect();
        let kept: HashSet<_> = members.iter().map(|(number, _)| *number).collect();
        for gone in self.nodes.keys().filter(|number| !kept.contains(number)).copied().collect::<Vec<_>>() {
            self.clear(gone, &HashSet::new());
            self.nodes.remove(&gone);
        }
        for &(number, member) in &members {
            let node = self.nodes.entry(number).or_insert_with(|| Node::new(member));
            if node.member.registration.vmm != member.registration.vmm {
                node.vmm = member.registration.vmm.to_string();
            }
            node.member = member.clone();
        }
        self.ready =
            members.iter().filter(|(_, it)| it.state == State::Ready).map(|(number, _)| *number).collect();
        self.schedulers = roster.schedulers().count().max(1) as u32;
    }

    pub fn report(&mut self, report: NodeReport, now: Instant) -> ReportReply {
        let NodeReport {
            node: number,
            sequence,
            series,
            load,
            sandboxes,
            gone_sandboxes,
            layers,
            gone_layers,
        } = report;
        let Some(node) =
            self.nodes.get_mut(&number).filter(|it| sequence == 0 || it.expected == (series, sequence))
        else {
            let is_draining = self.nodes.get(&number).is_some_and(|it| it.member.state == State::Draining);
            return ReportReply { wants_whole: true, is_draining };
        };
        (node.load, node.heard_at, node.expected) =
            (load.unwrap_or_default(), Some(now), (series, sequence + 1));
        while node.placed.pop_front_if(|at| now.duration_since(*at) >= REPORT_LAG).is_some() {}
        let mut expired = Vec::new();
        while let Some((at, layer)) =
            node.assumed.pop_front_if(|(at, _)| now.duration_since(*at) >= ASSUMPTION_TIME)
        {
            expired.extend((node.layers.get(&layer) == Some(&Some(at))).then_some(layer));
        }
        let is_draining = node.member.state == State::Draining;

        if sequence == 0 {
            self.clear(number, &layers.iter().map(|layer| layer.id).collect());
        }
        gone_layers.into_iter().chain(expired).for_each(|layer| self.drop_layer(number, layer));
        for layer in layers {
            self.hold(number, layer.id, None).reported_kib = Some(layer.cached_kib);
        }
        for id in gone_sandboxes.iter().filter_map(|id| id.as_bytes().try_into().ok()) {
            self.nodes.get_mut(&number).and_then(|node| node.sandboxes.remove(&id));
            self.directory.remove(id, number);
        }
        for Sandbox { id, is_offered, started_at_ms, metadata } in sandboxes {
            if let Ok(id) = id.as_bytes().try_into() {
                self.add_sandbox(number, id, Entry { is_offered, started_at_ms, metadata: metadata.into() });
            }
        }
        ReportReply { wants_whole: false, is_draining }
    }

    pub fn locate(&self, sandbox: &str) -> Option<u64> {
        self.directory.node_of(sandbox.as_bytes().try_into().ok()?)
    }

    /// The addresses of nodes that came by a layer before this one, which is taken to have it from now on.
    pub fn sources(&mut self, asker: u64, layer: u64, now: Instant) -> Vec<String> {
        if !self.nodes.contains_key(&asker) {
            return Vec::new();
        }
        self.assume(asker, layer, now);
        let holders = &self.layers[&layer].holders;
        let earlier = &holders[..holders.iter().position(|it| *it == asker).unwrap_or_default()];
        // A tree: each of the first holders serves a few of those that follow.
        let (nearer, farther) = earlier.split_at(earlier.len().saturating_sub(1) / MOST_SOURCES);
        let address = |number: &u64| {
            let node = Some(&self.nodes[number]).filter(|node| node.is_heard(now, self.lease))?;
            node.member.registration.peer_address.clone()
        };
        let tree = farther.iter().chain(nearer.iter().rev()).take(SOURCE_WINDOW);
        let mut sources: Vec<_> = tree.filter_map(address).take(MOST_SOURCES - 1).collect();
        // The latest may be starting the same image now, and have just the chunks that the others never read.
        let mut latest = earlier.iter().rev().take(SOURCE_WINDOW).filter_map(address);
        sources.extend(latest.find(|it| !sources.contains(it)));
        sources
    }

    /// Those that are still on both of their nodes.
    pub(crate) fn take_doubles(&mut self) -> Vec<(SandboxId, [u64; 2])> {
        let has = |node: &u64, id| self.nodes.get(node).is_some_and(|it| it.sandboxes.contains_key(id));
        let doubles = std::mem::take(&mut self.doubles);
        doubles.iter().filter(|(id, nodes)| nodes.iter().all(|node| has(node, id))).copied().collect()
    }

    /// What a node had when it was last heard, less what others have now.
    pub(crate) fn sandboxes_of(&self, number: u64) -> Vec<(SandboxId, Entry)> {
        let all = self.nodes.get(&number).into_iter().flat_map(|node| &node.sandboxes);
        all.filter(|(id, _)| self.elsewhere(id, number).is_none()).map(|(id, it)| (*id, it.clone())).collect()
    }

    pub(crate) fn assume(&mut self, number: u64, layer: u64, now: Instant) {
        let node = self.nodes.get_mut(&number).expect("only a known node is chosen");
        if !node.layers.contains_key(&layer) {
            node.assumed.push_back((now, layer));
            self.hold(number, layer, Some(now));
        }
    }

    fn add_sandbox(&mut self, number: u64, id: SandboxId, entry: Entry) {
        let other = self.elsewhere(&id, number).map(|(other, theirs)| (other, theirs.is_offered));
        self.doubles.extend(other.map(|(other, _)| (id, [other, number])));
        // A node that returns still lists what it had on offer, though another has taken that since.
        if !(entry.is_offered && other.is_some_and(|(_, is_offered)| !is_offered)) {
            self.directory.add(id, number);
        }
        self.nodes.get_mut(&number).expect("only a known node has anything").sandboxes.insert(id, entry);
    }

    /// Another node that says that it has a sandbox.
    fn elsewhere(&self, id: &SandboxId, number: u64) -> Option<(u64, &Entry)> {
        let other = self.directory.node_of(id).filter(|other| *other != number)?;
        Some((other, self.nodes.get(&other)?.sandboxes.get(id)?))
    }

    fn hold(&mut self, number: u64, layer: u64, assumed_at: Option<Instant>) -> &mut Layer {
        let node = self.nodes.get_mut(&number).expect("only a known node holds anything");
        let entry = self.layers.entry(layer).or_insert(Layer { holders: Vec::new(), reported_kib: None });
        if node.layers.insert(layer, assumed_at).is_none() {
            entry.holders.push(number);
        }
        entry
    }

    fn drop_layer(&mut self, number: u64, layer: u64) {
        if self.nodes.get_mut(&number).and_then(|node| node.layers.remove(&layer)).is_some()
            && let Some(Layer { holders, .. }) = self.layers.get_mut(&layer)
        {
            holders.retain(|holder| *holder != number);
            if holders.is_empty() {
                self.layers.remove(&layer);
            }
        }
    }

    /// Forgets a node's sandboxes, and all of its layers but those in `kept`.
    fn clear(&mut self, number: u64, kept: &HashSet<u64>) {
        let node = self.nodes.get_mut(&number).expect("only a known node is cleared");
        node.sandboxes.drain().for_each(|(id, _)| self.directory.remove(id, number));
        let layers: Vec<_> = node.layers.keys().filter(|layer| !kept.contains(layer)).copied().collect();
        layers.into_iter().for_each(|layer| self.drop_layer(number, layer));
    }
}

impl Node {
    fn new(member: &Arc<Member>) -> Self {
        let (load, heard_at, placed, layers, sandboxes, assumed, expected) = Default::default();
        let (vmm, member) = (member.registration.vmm.to_string(), member.clone());
        Self { member, vmm, load, heard_at, placed, layers, sandboxes, assumed, expected }
    }

    pub fn is_heard(&self, now: Instant, lease: Duration) -> bool {
        self.heard_at.is_some_and(|at| now.duration_since(at) < lease)
    }
}
