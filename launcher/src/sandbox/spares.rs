//! Slots that are made before anyone asks for them, so that a start spawns no process that it need not.
//!
//! A spare has its namespace, its way out under the default policy and, if the VMM can be started that early, a process
//! that waits to be told what to load. None of it is recorded: to the next server a spare is a slot that nobody claims.

use std::sync::Arc;

use aenv_network::{Link, Policy};
use aenv_registry_cache::describe;
use aenv_vmm::Slot;
use parking_lot::Mutex;

use super::Allowance;
use crate::error::Result;
use crate::node::Node;

/// A waiting Firecracker takes about 5 MB, most of it the jailer's copy of the program.
const BOUNDS: std::ops::RangeInclusive<usize> = 2..=64;

pub struct Spares {
    wanted: usize,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    ready: Vec<(Slot, Link)>,
    being_made: usize,
}

impl Spares {
    pub fn for_cores(cores: usize) -> Self {
        Self { wanted: (2 * cores).clamp(*BOUNDS.start(), *BOUNDS.end()), stock: Mutex::default() }
    }
}

impl Node {
    /// A spare if there is one, and else a new slot with no link.
    pub(super) async fn take_slot(self: &Arc<Self>) -> Result<(Slot, Option<Link>)> {
        loop {
            let spare = self.spares.stock.lock().ready.pop();
            // Until half are gone, a spare is replaced when its VM ends, and not while that needs the CPU to start.
            self.make_spares(self.spares.wanted / 2);
            match spare {
                Some((slot, link)) if slot.is_usable() => return Ok((slot, Some(link))),
                Some((slot, _)) => self.slots.release(slot).await?,
                None => return Ok((self.prepared_slot().await?, None)),
            }
        }
    }

    /// Returns at once.
    pub fn restock(self: &Arc<Self>) {
        self.make_spares(self.spares.wanted);
    }

    pub async fn discard_spares(&self) {
        let ready = std::mem::take(&mut self.spares.stock.lock().ready);
        futures::future::join_all(ready.into_iter().map(|(slot, _)| self.slots.release(slot))).await;
    }

    fn make_spares(self: &Arc<Self>, count: usize) {
        let mut stock = self.spares.stock.lock();
        while stock.ready.len() + stock.being_made < count && self.is_door_open() {
            stock.being_made += 1;
            let node = self.clone();
            tokio::spawn(async move {
                // A start that finds none makes its own, and reports what is wrong.
                let spare = node.make_spare().await;
                let spare =
                    spare.inspect_err(|error| tracing::debug!(error = describe(error), "no spare slot"));
                let mut stock = node.spares.stock.lock();
                stock.being_made -= 1;
                stock.ready.extend(spare);
            });
        }
    }

    async fn make_spare(&self) -> Result<(Slot, Link)> {
        let (slot, rate) =
            (self.prepared_slot().await?, Allowance::default().on(&self.containment).network_bytes);
        match Link::open(slot.namespace(), self.uplink.clone(), Policy::default(), rate).await {
            Ok(link) => Ok((slot, link)),
            Err(error) => Err(self.slots.release(slot).await.map_or_else(Into::into, |()| error.into())),
        }
    }

    async fn prepared_slot(&self) -> Result<Slot> {
        let slot = self.slots.take().await?;
        match self.vmm.prepare(&slot).await {
            Ok(()) => Ok(slot),
            Err(error) => Ok(self.slots.release(slot).await.and(Err(error))?),
        }
    }
}
