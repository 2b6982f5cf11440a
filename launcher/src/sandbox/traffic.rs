//! The calls that are passing through the proxy to one sandbox. A sandbox is never parked under one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub struct Traffic(Mutex<Calls>);

struct Calls {
    open: usize,
    last_ended: Instant,
    /// Also while it is being parked.
    is_parked: bool,
}

/// One call, for as long as this lives.
pub struct Visit(Arc<Traffic>);

impl Drop for Visit {
    fn drop(&mut self) {
        let mut calls = self.0.0.lock();
        calls.open -= 1;
        calls.last_ended = Instant::now();
    }
}

impl Calls {
    fn is_quiet_for(&self, time: Duration) -> bool {
        self.open == 0 && self.last_ended.elapsed() >= time
    }
}

impl Traffic {
    pub fn new(is_parked: bool) -> Self {
        Self(Mutex::new(Calls { open: 0, last_ended: Instant::now(), is_parked }))
    }

    /// `None` means that the sandbox must be woken first.
    pub fn enter(self: &Arc<Self>) -> Option<Visit> {
        let mut calls = self.0.lock();
        (!calls.is_parked).then(|| {
            calls.open += 1;
            Visit(self.clone())
        })
    }

    pub fn is_quiet_for(&self, time: Duration) -> bool {
        self.0.lock().is_quiet_for(time)
    }

    pub fn park_if_quiet_for(&self, time: Duration) -> bool {
        let mut calls = self.0.lock();
        calls.is_parked = calls.is_quiet_for(time);
        calls.is_parked
    }

    pub fn set_parked(&self, is_parked: bool) {
        let mut calls = self.0.lock();
        (calls.is_parked, calls.last_ended) = (is_parked, Instant::now());
    }
}
