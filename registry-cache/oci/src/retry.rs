//! When to ask again.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::{Error, Result};

const FIRST_WAIT: Duration = Duration::from_millis(250);
/// About four seconds in all, so that a mistyped host is soon reported.
const FAILURES: u32 = 4;
/// About a minute in all, which is the window of most rate limits.
const RATE_LIMITS: u32 = 8;
/// Docker Hub can ask for hours. Then the user had better be told.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits if another try is worthwhile, and gives the error back if not.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        let (limit, asked) = match &error {
            Error::RateLimited { retry_after, .. } => (RATE_LIMITS, *retry_after),
            Error::Status { retry_after, .. } => (FAILURES, *retry_after),
            _ => (FAILURES, None),
        };
        if !error.is_transient() || self.retries >= limit || asked.is_some_and(|asked| asked > LONGEST_WAIT) {
            return Err(error);
        }
        // Spread, so that parallel imports do not all come back at once.
        let own = (FIRST_WAIT * (1 << self.retries)).mul_f64(rand::random_range(0.75..1.25));
        let wait = own.max(asked.unwrap_or_default());
        tracing::debug!("{error}; retrying in {wait:.1?}");
        self.retries += 1;
        tokio::time::sleep(wait).await;
        Ok(())
    }
}

pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(mut attempt: impl FnMut() -> F) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Err(error) => backoff.wait(error).await?,
            done => return done,
        }
    }
}

/// The header holds seconds or a date (RFC 9110, section 10.2.3).
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(date.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    })
}
