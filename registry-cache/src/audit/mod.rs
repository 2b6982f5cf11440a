//! Looking at a whole store without changing it: whether it is sound, and what takes its space.
//!
//! Both run beside writers and collectors, and their memory does not grow with the number of chunks.

mod fsck;
mod layers;
mod usage;

pub use fsck::{Affected, Depth, Findings, Problem, fsck};
pub use usage::{ImageUsage, StoreUsage, store_usage};
