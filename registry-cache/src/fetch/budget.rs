//! Sharing the bytes that may be in flight, so that one reader's flood leaves room for the others.
//!
//! A tenant may take more only while it holds less than is free, as in a switch's shared buffer. So one that
//! floods gets half of the budget, two get a third each, and a newcomer finds room even if none of their requests
//! ever ends. What comes free goes to whoever holds least.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::oneshot;

tokio::task_local! {
    static CURRENT: Tenant;
}

/// Someone who gets a fair share of the store. Reads for no tenant share one queue, which has no cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tenant(u64);

impl Tenant {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1 << u32::BITS);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub fn of_process(pid: u32) -> Self {
        Self(pid.into())
    }

    /// Charges the misses of `work` to this tenant.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub(super) fn current() -> Option<Self> {
        CURRENT.try_with(|tenant| *tenant).ok()
    }
}

pub struct Budget {
    total: u64,
    state: Mutex<State>,
}

struct State {
    free: u64,
    arrivals: u64,
    shares: HashMap<Option<Tenant>, Share>,
}

#[derive(Default)]
struct Share {
    held: u64,
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    cost: u64,
    arrival: u64,
    grant: oneshot::Sender<Permit>,
}

pub struct Permit {
    budget: Arc<Budget>,
    tenant: Option<Tenant>,
    cost: u64,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.change(|state| {
            state.free += self.cost;
            state.shares.entry(self.tenant).and_modify(|share| share.held -= self.cost);
        });
    }
}

impl Budget {
    pub fn new(total: u64) -> Arc<Self> {
        Arc::new(Self {
            total,
            state: Mutex::new(State { free: total, arrivals: 0, shares: HashMap::new() }),
        })
    }

    pub async fn admit(self: &Arc<Self>, tenant: Option<Tenant>, cost: u64) -> Permit {
        let (grant, granted) = oneshot::channel();
        self.change(|state| {
            state.arrivals += 1;
            let waiter = Waiter { cost: cost.clamp(1, self.total), arrival: state.arrivals, grant };
            state.shares.entry(tenant).or_default().waiting.push_back(waiter);
        });
        granted.await.expect("a waiter stays until it is granted")
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let admitted: Vec<_> = std::iter::from_fn(|| state.admit_next()).collect();
        // A permit whose waiter has just gone is dropped here, which takes the lock.
        drop(state);
        for (tenant, Waiter { cost, grant, .. }) in admitted {
            drop(grant.send(Permit { budget: self.clone(), tenant, cost }));
        }
    }
}

impl State {
    fn admit_next(&mut self) -> Option<(Option<Tenant>, Waiter)> {
        self.shares.retain(|_, share| {
            while share.waiting.pop_front_if(|waiter| waiter.grant.is_closed()).is_some() {}
            share.held > 0 || !share.waiting.is_empty()
        });
        let free = self.free;
        let (&tenant, share) = (self.shares.iter_mut())
            .filter(|(tenant, share)| !share.waiting.is_empty() && (tenant.is_none() || share.held < free))
            .min_by_key(|(_, share)| (share.held, share.waiting[0].arrival))?;
        // Nobody overtakes it meanwhile, or a large request might never fit.
        let waiter = share.waiting.pop_front_if(|waiter| waiter.cost <= free)?;
        share.held += waiter.cost;
        self.free -= waiter.cost;
        Some((tenant, waiter))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn take_all(budget: &Arc<Budget>, tenant: Option<Tenant>) -> Vec<Permit> {
        std::iter::from_fn(|| budget.admit(tenant, 1).now_or_never()).collect()
    }

    #[test]
    fn each_flood_leaves_half_of_what_it_found() {
        let budget = Budget::new(128);
        let floods = [(); 3].map(|()| take_all(&budget, Some(Tenant::unique())));
        assert_eq!(floods.each_ref().map(Vec::len), [64, 32, 16]);
        drop(floods);
        assert_eq!(take_all(&budget, None).len(), 128);
        assert!(budget.state.lock().shares.is_empty());
    }

    #[test]
    fn what_comes_free_goes_to_whoever_holds_least_however_late_it_came() {
        let budget = Budget::new(8);
        let mut held = take_all(&budget, None);
        let mut early = Box::pin(budget.admit(None, 1));
        let mut late = Box::pin(budget.admit(Some(Tenant::unique()), 2));
        assert!((&mut early).now_or_never().is_none() && (&mut late).now_or_never().is_none());
        held.truncate(6);
        assert!((&mut early).now_or_never().is_none());
        assert!(late.now_or_never().is_some());
        assert!(early.now_or_never().is_some());
    }
}
