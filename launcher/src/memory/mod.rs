//! Admission by measured memory. What a guest is configured with counts for nothing, since most of it is
//! never used.
//!
//! When room runs short the node reclaims from its guests, then parks the idle ones, then refuses to start more.

pub mod host;
mod relief;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use relief::govern;

use crate::error::{Error, Result};

/// What a VM is taken to need until it has been measured: a start and a first command, on either VMM.
pub const START_COST: u64 = 64 << 20;
/// How long a start waits for room to be made.
const RELIEF_PATIENCE: Duration = Duration::from_secs(20);

pub struct Memory {
    /// On what all VMs hold together.
    limit: Option<u64>,
    /// As last measured, plus the cost of those that have started since. Kept only if there is a limit.
    used: AtomicU64,
    starting: AtomicU64,
    /// Told by a start that has found no room.
    wanted: Notify,
    /// Changes after each attempt to make room.
    relieved: watch::Sender<()>,
}

/// Room for one VM, for as long as it is starting.
pub struct Room<'a>(&'a Memory);

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.used.fetch_add(START_COST, Relaxed);
        self.0.starting.fetch_sub(1, Relaxed);
    }
}

impl Memory {
    pub fn new(limit: Option<u64>) -> Self {
        let (used, starting, wanted, relieved) = Default::default();
        Self { limit, used, starting, wanted, relieved }
    }

    pub async fn admit(&self) -> Result<Room<'_>> {
        if self.shortfall() == 0 {
            return Ok(self.take());
        }
        let mut relieved = self.relieved.subscribe();
        let make_room = async {
            // The first attempt may have begun before this start was waiting.
            for _ in 0..2 {
                if self.shortfall() > 0 {
                    self.wanted.notify_one();
                    _ = relieved.changed().await;
                }
            }
        };
        _ = tokio::time::timeout(RELIEF_PATIENCE, make_room).await;
        match self.shortfall() {
            0 => Ok(self.take()),
            missing => Err(Error::NoMemory { missing_mib: missing.div_ceil(1 << 20) }),
        }
    }

    /// For a sandbox that is running already, as far as its client knows.
    pub fn take(&self) -> Room<'_> {
        self.starting.fetch_add(1, Relaxed);
        Room(self)
    }

    /// How many more VMs could start with nothing reclaimed, if none were starting.
    pub fn room(&self, host: host::Host) -> u32 {
        let under_limit = self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.used.load(Relaxed)));
        (host.available.saturating_sub(host.reserve()).min(under_limit) / START_COST) as u32
    }

    /// From 0 to 1.
    pub fn share_used(&self, host: host::Host) -> f32 {
        let of_limit = self.limit.map_or(0.0, |limit| self.used.load(Relaxed) as f32 / limit as f32);
        (1.0 - host.available as f32 / host.total as f32).max(of_limit).min(1.0)
    }

    /// How much would have to be freed for one more VM to start.
    fn shortfall(&self) -> u64 {
        let needed = START_COST * (self.starting.load(Relaxed) + 1);
        let under_limit =
            self.limit.map_or(0, |limit| (self.used.load(Relaxed) + needed).saturating_sub(limit));
        host::measure()
            .map_or(0, |host| (host.reserve() + needed).saturating_sub(host.available))
            .max(under_limit)
    }
}
