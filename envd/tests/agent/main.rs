//! The E2B agent's wire behaviour, outside a VM.

mod client;
mod commands;
mod files;
