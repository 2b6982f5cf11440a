//! A volume as the front ends see it, with the rule for what happens when storage fails.
//!
//! A request that fails is tried again until the stall limit. After that it either gets an error or, for a
//! guest, is held unanswered while the fault is reported, because a guest that went on after an I/O error
//! would look healthy and be wrong.
//!
//! A memory file is shared, so its faults are not the file's: a read is tried for as long as the thread that
//! asked lives, and past the limit that thread's process is reported.

use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::time::Duration;

use aenv_blockd_client::{Fault, OnFault, Subject};
use aenv_registry_cache::{Tenant, describe};
use aenv_snapshotter::{Error, Volume};
use nix::errno::Errno;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::early_pages::EarlyPages;
use crate::error::is_disk_full;
use crate::stalls::{self, Account, Micros, PageFaults, Timeline};
use crate::thread::{Fate, Thread};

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
    pub disk_full: Arc<Notify>,
    /// Since when a request that the last daemon left counts as stalled.
    pub last_served: Micros,
}

/// What one owner's devices share.
pub struct User {
    pub account: Account,
    tenant: Tenant,
    /// A write may block its thread, as when the host has too many dirty pages. So an owner gets one thread.
    write_turn: tokio::sync::Mutex<()>,
}

impl User {
    pub fn new(account: Account) -> Arc<Self> {
        Arc::new(Self { account, tenant: Tenant::unique(), write_turn: Default::default() })
    }
}

/// Whose a device's requests are.
pub enum Users {
    One(Arc<User>),
    /// Of a memory file.
    Processes(PageFaults),
}

pub struct Device {
    /// Random. It is the inode number on FUSE, so no cached page outlives its device, except by [`crate::succession`].
    pub number: u64,
    pub role: Role,
    pub volume: Volume,
    /// Only a memory file's are noted.
    pub early_pages: Arc<EarlyPages>,
    users: Users,
    policy: FaultPolicy,
    fault: OnceLock<String>,
    /// The latest cause of a stall, for as long as a request is still waiting because of it.
    stall: Mutex<Weak<String>>,
    /// Of a memory file: one for each request that is still waiting, past the limit.
    overdue: Mutex<Vec<Weak<Fault>>>,
    closed: CancellationToken,
}

impl Device {
    pub fn new(number: u64, role: Role, volume: Volume, users: Users, policy: FaultPolicy) -> Self {
        Self {
            number,
            role,
            volume,
            early_pages: Arc::default(),
            users,
            policy,
            fault: OnceLock::new(),
            stall: Mutex::default(),
            overdue: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    pub fn new_number() -> u64 {
        rand::random_range(2..1 << 63)
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    pub fn stall(&self) -> Option<String> {
        self.stall.lock().upgrade().map(Arc::unwrap_or_clone)
    }

    pub fn overdue(&self) -> Vec<Fault> {
        self.overdue.lock().iter().filter_map(Weak::upgrade).map(Arc::unwrap_or_clone).collect()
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

    pub fn page_faults(&self) -> Option<&PageFaults> {
        if let Users::Processes(faults) = &self.users { Some(faults) } else { None }
    }

    /// Counts a request as having waited for all the time in which no daemon served.
    pub fn note_left_over(&self, asker: Option<Thread>) {
        drop(self.timeline(self.process(asker)).wait(self.policy.last_served));
    }

    /// `asker` is the thread that wants the bytes, if the front end knows it.
    pub async fn read(&self, offset: u64, buffer: &mut [u8], asker: Option<Thread>) -> Result<(), Errno> {
        let read = async {
            let mut patience = Patience::new(self);
            patience.asker = asker;
            while !patience.attempt(self.volume.read(offset, buffer)).await? {}
            Ok(())
        };
        self.charged(self.process(asker), read).await
    }

    /// Writes on this thread, if that needs no waiting. False means: use [`Self::write_in_turn`].
    pub fn try_write(&self, offset: u64, data: &[u8]) -> bool {
        let Users::One(user) = &self.users else { return false };
        user.write_turn.try_lock().is_ok_and(|_turn| self.write_blocks(offset, data))
    }

    pub async fn write_in_turn(self: Arc<Self>, offset: u64, data: Arc<[u8]>) -> Result<(), Errno> {
        if let Users::One(user) = &self.users {
            let (_turn, device, data) = (user.write_turn.lock().await, self.clone(), data.clone());
            if tokio::task::spawn_blocking(move || device.write_blocks(offset, &data)).await.unwrap_or(false)
            {
                return Ok(());
            }
        }
        self.write(offset, &data).await
    }

    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), Errno> {
        let write = async {
            let mut patience = Patience::new(self);
            while !patience.attempt(self.volume.write(offset, data)).await? {}
            Ok(())
        };
        self.charged(None, write).await
    }

    pub async fn zero(&self, offset: u64, length: u64) -> Result<(), Errno> {
        let zero = async {
            let mut patience = Patience::new(self);
            while !patience.attempt(self.volume.zero(offset, length)).await? {}
            Ok(())
        };
        self.charged(None, zero).await
    }

    fn write_blocks(&self, offset: u64, data: &[u8]) -> bool {
        self.volume.begin_write(offset, data.len() as u64).is_some_and(|top| top.write(offset, data).is_ok())
    }

    /// Runs a request on its user's share of the store, and counts its time if it has to wait.
    async fn charged<T>(&self, process: Option<u32>, request: impl Future<Output = T>) -> T {
        let tenant = match &self.users {
            Users::One(user) => user.tenant,
            Users::Processes(_) => Tenant::of_process(process.unwrap_or(0)),
        };
        let (mut request, since) = (pin!(tenant.scope(request)), stalls::now());
        if let Poll::Ready(outcome) = futures::poll!(&mut request) {
            return outcome;
        }
        let _wait = self.timeline(process).wait(since);
        request.await
    }

    /// Only a memory file has to ask.
    fn process(&self, asker: Option<Thread>) -> Option<u32> {
        self.page_faults().and(asker)?.user_process()
    }

    fn timeline(&self, process: Option<u32>) -> Arc<Timeline> {
        match &self.users {
            Users::One(user) => user.account.timeline.clone(),
            Users::Processes(faults) => faults.of(process),
        }
    }
}

/// One request's attempts.
struct Patience<'a> {
    device: &'a Device,
    since: Instant,
    delay: Duration,
    cause: Option<Arc<String>>,
    asker: Option<Thread>,
    overdue: Option<Arc<Fault>>,
}

impl Drop for Patience<'_> {
    fn drop(&mut self) {
        if self.overdue.take().is_some() {
            self.device.overdue.lock().retain(|fault| fault.strong_count() > 0);
            self.device.policy.faults.send_replace(());
        }
    }
}

impl<'a> Patience<'a> {
    fn new(device: &'a Device) -> Self {
        Self {
            device,
            since: Instant::now(),
            delay: RETRY_DELAYS.start,
            cause: None,
            asker: None,
            overdue: None,
        }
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
        let Device { number, role, policy, stall, overdue, .. } = self.device;
        let cause = self.cause.insert(Arc::new(describe(error)));
        // One line for each stall, not for each request that it holds up.
        if std::mem::replace(&mut *stall.lock(), Arc::downgrade(cause)).strong_count() == 0
            && self.delay == RETRY_DELAYS.start
        {
            tracing::warn!(device = number, %cause, "a request is stalled");
        }
        if is_disk_full(error) {
            policy.disk_full.notify_one();
        }
        let too_long = self.since.elapsed() >= policy.stall_limit;
        match (role, policy.on_fault) {
            (Role::Memory, _) => match self.asker.map(Thread::fate) {
                // It cannot end until it is answered. Whoever else wants the page will ask for it again.
                Some(Fate::Ending) => return Err(Errno::EIO),
                Some(Fate::Lives { process }) if too_long && self.overdue.is_none() => {
                    let fault = Fault { subject: Subject::Process(process), cause: cause.to_string() };
                    overdue.lock().push(Arc::downgrade(self.overdue.insert(Arc::new(fault))));
                    policy.faults.send_replace(());
                }
                _ => {}
            },
            (_, OnFault::Fail) if too_long => return Err(Errno::EIO),
            (_, OnFault::Hold) if too_long => {
                self.device.set_fault(cause.to_string());
                return std::future::pending().await;
            }
            _ => {}
        }
        tokio::time::sleep(self.delay).await;
        self.delay = (self.delay * 2).min(RETRY_DELAYS.end);
        Ok(())
    }
}
