//! The server's settings for how much one sandbox may take, and for what is kept of one that fails.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::{SettingsError, file, first_given, parse_duration, parse_rate};

/// A packet can be 64 KiB, and a request to a drive a megabyte.
pub const LEAST_RATE: u64 = 1 << 20;
/// Far above any device, and below what the kernel and the VMMs can count.
pub const MOST_RATE: u64 = 16 << 30;
pub const LEAST_OPERATIONS: u64 = 50;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct ContainmentArgs {
    /// The most bytes a second on each drive of a sandbox, or none [default: 1GiB]
    #[arg(long, global = true, env = "AENV_DISK_RATE", value_name = "RATE")]
    disk_rate: Option<String>,
    /// The most requests a second on each drive of a sandbox; 0 is no limit [default: 50000]
    #[arg(long, global = true, env = "AENV_DISK_OPERATIONS", value_name = "COUNT")]
    disk_operations: Option<u32>,
    /// The most bytes a second between a sandbox and the outside, each way, or none [default: 512MiB]
    #[arg(long, global = true, env = "AENV_NETWORK_RATE", value_name = "RATE")]
    network_rate: Option<String>,
    /// How long a VMM may give no answer before its sandbox is ended [default: 60]
    #[arg(long, global = true, env = "AENV_HANG_SECONDS", value_name = "SECONDS")]
    hang_seconds: Option<NonZeroU64>,
    /// How long it can be read why a sandbox ended, and an Idempotency-Key is honoured [default: 24h]
    #[arg(long, global = true, env = "AENV_KEEP_OUTCOMES", value_name = "DURATION")]
    keep_outcomes: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Containment {
    pub disk_rate: Option<NonZeroU64>,
    pub disk_operations: Option<NonZeroU64>,
    pub network_rate: Option<NonZeroU64>,
    pub hang_limit: Duration,
    pub keep_outcomes: Duration,
}

impl ContainmentArgs {
    pub(crate) fn resolve(&self, file: file::Values) -> Result<Containment, SettingsError> {
        let invalid = |flag| move |reason| SettingsError::Value { flag, reason };
        let rate = |flag, given, in_file: Option<file::Size>, default: &str| {
            let text = first_given(given, in_file.map(file::Size::into_text));
            rate_or_none(text.as_deref().unwrap_or(default)).map_err(invalid(flag))
        };
        let operations = self.disk_operations.or(file.disk_operations).unwrap_or(50_000).into();
        if (1..LEAST_OPERATIONS).contains(&operations) {
            return Err(invalid("disk-operations")(format!("{operations} is below {LEAST_OPERATIONS}")));
        }
        let keep = first_given(&self.keep_outcomes, file.keep_outcomes);
        Ok(Containment {
            disk_rate: rate("disk-rate", &self.disk_rate, file.disk_rate, "1GiB")?,
            disk_operations: NonZeroU64::new(operations),
            network_rate: rate("network-rate", &self.network_rate, file.network_rate, "512MiB")?,
            hang_limit: Duration::from_secs(self.hang_seconds.or(file.hang_seconds).map_or(60, u64::from)),
            keep_outcomes: parse_duration(keep.as_deref().unwrap_or("24h"))
                .map_err(invalid("keep-outcomes"))?,
        })
    }
}

fn rate_or_none(text: &str) -> Result<Option<NonZeroU64>, String> {
    if ["none", "0"].contains(&text) {
        return Ok(None);
    }
    let rate = parse_rate(text).ok().filter(|rate| (LEAST_RATE..=MOST_RATE).contains(&rate.get()));
    rate.map(Some).ok_or_else(|| format!("{text:?} is neither `none` nor from 1MiB to 16GiB a second"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_file(text: &str) -> Result<Containment, SettingsError> {
        ContainmentArgs::default().resolve(file::parse(text.as_bytes(), "/etc/a.toml".as_ref())?)
    }

    #[test]
    fn rates_are_read_and_bad_ones_named() {
        let limits = from_file("disk_rate = '2 MiB/s'\nnetwork_rate = 'none'\ndisk_operations = 0").unwrap();
        assert_eq!((limits.disk_rate, limits.network_rate), (NonZeroU64::new(2 << 20), None));
        assert_eq!(limits.disk_operations, None);
        for text in
            ["disk_rate = 500", "network_rate = 'fast'", "disk_operations = 3", "keep_outcomes = 'long'"]
        {
            let flag = text.split(' ').next().unwrap().replace('_', "-");
            assert!(from_file(text).unwrap_err().to_string().contains(&flag), "{text}");
        }
    }
}
