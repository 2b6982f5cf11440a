//! The E2B agent's wire behaviour, outside a VM.
//!
//! Commands here run on the host, with no cgroups. Whatever could harm a machine belongs in a test with a guest.

mod client;
mod commands;
mod files;
mod replay;
mod tokens;
