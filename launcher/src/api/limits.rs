//! A sandbox's limits, as clients write and read them.

use std::num::NonZeroU64;

use aenv_settings::{Containment, LEAST_OPERATIONS, LEAST_RATE, MOST_RATE};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::ApiError;
use crate::sandbox::Allowance;

/// With less, a guest could not answer its start in time.
const LEAST_CPU: f64 = 0.1;
const MOST_CPU: f64 = 64.0;

/// Each can only lower what the node allows.
#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    /// How many of the host's CPUs it may keep busy, such as 0.5.
    cpu: Option<f64>,
    /// For each drive.
    disk_bytes_per_second: Option<u64>,
    disk_operations_per_second: Option<u64>,
    /// To the outside, and from there, each.
    network_bytes_per_second: Option<u64>,
}

impl Limits {
    pub fn into_allowance(self, node: &Containment) -> Result<Allowance, ApiError> {
        let rate = |name: &str, asked: Option<u64>, least: u64, most: Option<NonZeroU64>| {
            let most = most.map_or(MOST_RATE, u64::from);
            match asked {
                Some(asked) if !(least..=most).contains(&asked) => Err(ApiError::invalid(format!(
                    "limits.{name} is {asked}, but must be from {least} to {most}"
                ))),
                _ => Ok(asked.and_then(NonZeroU64::new)),
            }
        };
        if let Some(cpu) = self.cpu.filter(|cpu| !(LEAST_CPU..=MOST_CPU).contains(cpu)) {
            return Err(ApiError::invalid(format!(
                "limits.cpu is {cpu}, but must be from {LEAST_CPU} to {MOST_CPU}"
            )));
        }
        Ok(Allowance {
            millicpus: self.cpu.map(|cpu| (cpu * 1000.0).round() as u32),
            disk_bytes: rate("diskBytesPerSecond", self.disk_bytes_per_second, LEAST_RATE, node.disk_rate)?,
            disk_operations: rate(
                "diskOperationsPerSecond",
                self.disk_operations_per_second,
                LEAST_OPERATIONS,
                node.disk_operations,
            )?,
            network_bytes: rate(
                "networkBytesPerSecond",
                self.network_bytes_per_second,
                LEAST_RATE,
                node.network_rate,
            )?,
        })
    }
}

impl From<Allowance> for Limits {
    fn from(allowance: Allowance) -> Self {
        Self {
            cpu: allowance.millicpus.map(|millicpus| f64::from(millicpus) / 1000.0),
            disk_bytes_per_second: allowance.disk_bytes.map(u64::from),
            disk_operations_per_second: allowance.disk_operations.map(u64::from),
            network_bytes_per_second: allowance.network_bytes.map(u64::from),
        }
    }
}
