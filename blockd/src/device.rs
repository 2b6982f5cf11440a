//! A volume as the front ends see it, with the rule for what happens when storage fails.
//!
//! A request that fails is tried again until the stall limit. After that it either gets an error or, for a
//! guest, is held unanswered while the fault is reported, because a guest that went on after an I/O error
//! would look healthy and be wrong.

use std::sync::OnceLock;
use std::time::Duration;

use aenv_blockd_client::OnFault;
use aenv_registry_cache::describe;
use aenv_snapshotter::{Error, Volume};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const RETRY_DELAYS: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Disk,
    /// Guest memory as it was restored: read-only, and shared through the host's page cache.
    Memory,
    /// The same memory plus the pages that have changed since, which are written here before a capture.
    Sink,
}

#[derive(Clone)]
pub struct FaultPolicy {
    pub on_fault: OnFault,
    pub stall_limit: Duration,
    /// Told whenever a device gets a fault.
    pub faults: watch::Sender<()>,
}

pub struct Device {
    /// Random and never used again. It is the inode number on FUSE, so no cached page outlives its device.
    pub number: u64,
    pub role: Role,
    pub volume: Volume,
    policy: FaultPolicy,
    fault: OnceLock<String>,
    closed: CancellationToken,
}

impl Device {
    pub fn new(number: u64, role: Role, volume: Volume, policy: FaultPolicy) -> Self {
        Self { number, role, volume, policy, fault: OnceLock::new(), closed: CancellationToken::new() }
    }

    pub fn new_number() -> u64 {
        rand::random_range(2..1 << 63)
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    /// From now on the device's contents cannot be trusted to be what its user wrote, so it is never captured.
    pub fn set_fault(&self, cause: String) {
        if self.fault.set(cause).is_ok() {
            tracing::error!(device = self.number, cause = self.fault(), "storage fault");
            self.policy.faults.send_replace(());
        }
    }

    /// Fails the requests that are waiting or held.
    pub fn close(&self) {
        self.closed.cancel();
    }

    pub async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Errno> {
        let mut patience = Patience::new(self);
        while !patience.attempt(self.volume.read(offset, buffer)).await? {}
        Ok(())
    }

    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), Errno> {
        let mut patience = Patience::new(self);
        while !patience.attempt(self.volume.write(offset, data)).await? {}
        Ok(())
    }

    pub async fn zero(&self, offset: u64, length: u64) -> Result<(), Errno> {
        let mut patience = Patience::new(self);
        while !patience.attempt(self.volume.zero(offset, length)).await? {}
        Ok(())
    }
}

/// One request's attempts.
struct Patience<'a> {
    device: &'a Device,
    since: Instant,
    delay: Duration,
}

impl<'a> Patience<'a> {
    fn new(device: &'a Device) -> Self {
        Self { device, since: Instant::now(), delay: RETRY_DELAYS.start }
    }

    /// Returns whether the operation succeeded; if it did not, it is time to try again.
    async fn attempt(&mut self, operation: impl Future<Output = Result<(), Error>>) -> Result<bool, Errno> {
        let closed = &self.device.closed;
        let attempt = async {
            match operation.await {
                Ok(()) => Ok(true),
                Err(Error::ReadOnly) => Err(Errno::EROFS),
                Err(Error::OutOfRange { .. }) => Err(Errno::ENOSPC),
                Err(error) => self.endure(&error).await.map(|()| false),
            }
        };
        closed.run_until_cancelled(attempt).await.unwrap_or(Err(Errno::EIO))
    }

    async fn endure(&mut self, error: &Error) -> Result<(), Errno> {
        let Device { number, policy, .. } = self.device;
        if self.since.elapsed() < policy.stall_limit {
            if self.delay == RETRY_DELAYS.start {
                tracing::warn!(device = number, error = describe(error), "a request is stalled");
            }
            tokio::time::sleep(self.delay).await;
            self.delay = (self.delay * 2).min(RETRY_DELAYS.end);
            return Ok(());
        }
        match policy.on_fault {
            OnFault::Fail => Err(Errno::EIO),
            OnFault::Hold => {
                self.device.set_fault(describe(error));
                std::future::pending().await
            }
        }
    }
}
