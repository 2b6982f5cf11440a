//! Sending a slow request a second time, and taking the first answer.
//!
//! An object store's slowest requests are slow by chance, and another try usually is not. "Slow" follows the
//! store's recent times as TCP's timeout does. Each request earns a tenth of a second try, so a store that is
//! slow for everyone gets at most a tenth more load.

use std::ops::Range;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{Either, select};
use parking_lot::Mutex;

use super::Fetcher;
use crate::{Error, Result};

/// S3 answers 99 in 100 small reads sooner.
const MIN_DELAY: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(3);
/// Allowed for the body, at a quarter of what one connection to S3 usually brings.
const SECONDS_PER_BYTE: f64 = 1.0 / 20e6;
/// The size that is assumed of a whole object.
const RECORD_SIZE: u64 = 1 << 20;
const EARNED_PER_REQUEST: f64 = 0.1;
const MAX_CREDIT: f64 = 16.0;

pub struct Hedger(Mutex<Times>);

/// In seconds.
struct Times {
    mean: f64,
    deviation: f64,
    credit: f64,
}

impl Default for Hedger {
    fn default() -> Self {
        Self(Mutex::new(Times { mean: 0.0, deviation: 0.0, credit: MAX_CREDIT }))
    }
}

impl Hedger {
    fn delay(&self) -> Duration {
        let times = self.0.lock();
        Duration::from_secs_f64(times.mean + 4.0 * times.deviation).clamp(MIN_DELAY, MAX_DELAY)
    }

    fn observe(&self, took: Duration) {
        let mut times = self.0.lock();
        let error = took.as_secs_f64() - times.mean;
        times.mean += error / 8.0;
        times.deviation += (error.abs() - times.deviation) / 4.0;
        times.credit = (times.credit + EARNED_PER_REQUEST).min(MAX_CREDIT);
    }

    fn spend(&self) -> bool {
        let mut times = self.0.lock();
        let allowed = times.credit >= 1.0;
        times.credit -= f64::from(allowed);
        allowed
    }
}

impl Fetcher {
    pub async fn get_hedged(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let length = range.as_ref().map_or(RECORD_SIZE, |range| range.end - range.start);
        let transfer = Duration::from_secs_f64(length as f64 * SECONDS_PER_BYTE);
        let attempt = async || {
            let started = Instant::now();
            let bytes = self.store.get_once(key, range.clone()).await?;
            self.hedger.observe(started.elapsed().saturating_sub(transfer));
            Ok(bytes)
        };
        let mut first = pin!(attempt());
        if let Ok(outcome) = tokio::time::timeout(self.hedger.delay() + transfer, &mut first).await {
            return outcome;
        }
        if !self.hedger.spend() {
            return first.await;
        }
        match select(first, pin!(attempt())).await {
            Either::Left((Err(Error::Unavailable { .. }), other))
            | Either::Right((Err(Error::Unavailable { .. }), other)) => other.await,
            Either::Left((outcome, _)) | Either::Right((outcome, _)) => outcome,
        }
    }
}
