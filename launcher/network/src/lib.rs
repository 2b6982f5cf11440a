//! Guests' way to the outside. Needs root, `ip` and `nft`.
//!
//! ```text
//! guest ──tap0──▶ its own namespace ──veth──▶ the uplink's namespace ──▶ outside
//!                 its policy, NAT             the node's rules, NAT
//!                 DNS, and the gate for names
//! ```
//!
//! The kernel carries packets, so a guest's connections outlive the server. Only DNS and connections that are
//! allowed by name pass through this process.

mod dns;
mod gate;
mod link;
mod namespace;
mod obstacles;
mod policy;
mod rules;
mod uplink;

use std::io;

pub use crate::link::Link;
pub use crate::namespace::{Namespace, TAP};
pub use crate::obstacles::{Obstacle, Survey};
pub use crate::policy::{Opening, Policy, PolicyError};
pub use crate::uplink::{Route, Uplink};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}")]
    System { step: String, source: io::Error },
    #[error("`{program}` failed: {complaint}")]
    Program { program: &'static str, complaint: String },
}

fn during(step: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::System { step: step.into(), source }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
