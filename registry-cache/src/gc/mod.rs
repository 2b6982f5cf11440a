//! Garbage collection, safe by agreement and not by clocks.
//!
//! Nodes and imports are *members*: each has a card in the store, and polls one small object, the state.
//! A collector goes through these steps:
//!
//! 1. It calls the roll. Each member writes its *roots*, all that it [`Hold`]s, on its card.
//! 2. It lists the store and marks from names and roots. What is left, and packs that are partly dead, it
//!    publishes as *condemned*, and calls the roll again.
//! 3. A member that has heard the list refers to no condemned pack. If it comes to need a condemned snapshot
//!    or layer, it *rescues* that by writing it into the state.
//! 4. Once all have answered or been fenced, the collector marks again, and moves the living chunks out of
//!    condemned packs.
//! 5. It makes the verdict *final* by a conditional write, spares what was rescued until then, and deletes.
//!
//! No member ever waits for a collector. One that wants to write a layer or an image whose ID is in a final
//! verdict gives it another ID. So a deletion, however late it arrives, never meets something new.
//!
//! Time only decides when to stop waiting. A process may be frozen with any write on its way, so each write
//! that could do harm later is announced first, and is either conditional, and then outdated by whoever fences
//! the writer, or a deletion, whose IDs are then retired.

mod admission;
mod build_cache;
mod card;
mod census;
mod collect;
mod holds;
mod mark;
mod member;
mod object;
mod repack;
mod report;
mod roll;
mod state;
mod sweep;
pub(crate) mod table;
mod turn;

use std::time::Duration;

pub use card::{Card, Role, Standing};
pub use collect::collect;
pub use holds::Hold;
pub(crate) use holds::{Generation, Holds, PackHolds, Sighting};
pub(crate) use member::Member;
pub use member::Membership;
pub use object::Object;
pub use report::{Amount, CollectError, DEFAULT_GRACE, DEFAULT_KEEP_BUILD_CACHE, Options, Report, Stage};
pub use roll::{fence, fence_node};
pub(crate) use state::State;

pub(crate) const CONCURRENT_REQUESTS: usize = 64;
/// How many objects are announced at once. A collector that is interrupted retires this many IDs.
const BATCH: usize = 256;

/// How often the parties look at the store. Safety depends on none of it.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// For a node, while no collection runs.
    pub node_poll: Duration,
    /// For everyone else.
    pub busy_poll: Duration,
    /// How often an import shows that it lives.
    pub heartbeat: Duration,
    /// The least that an import or another collector is waited for, however short the grace.
    pub least_patience: Duration,
    pub node_patience: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        let [node_poll, busy_poll, heartbeat, least_patience, node_patience] =
            [10, 1, 10, 4, 40].map(Duration::from_secs);
        Self { node_poll, busy_poll, heartbeat, least_patience, node_patience }
    }
}

fn this_host() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

fn this_process() -> String {
    format!("{}, process {}", this_host(), std::process::id())
}
