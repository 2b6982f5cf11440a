//! A client for OCI registries, after the distribution specification and Docker's token protocol.
//!
//! ```text
//! Client ──▶ Repository ──▶ Endpoint ─────────────────▶ Transport
//! settings   pull, push     a mirror or the registry:   one request: TLS, and
//!                           its login and retries       redirects that drop the login
//! ```
//!
//! A [`Repository`] is cheap to clone and meant to be kept: it holds the token, and renews it when it
//! expires or is refused. Manifests are checked against their digests here. Blobs are not, because a range
//! cannot be and a whole blob is better hashed on its reader's thread; [`Hasher`] is for that.

mod auth;
mod client;
mod credentials;
mod digest;
mod endpoint;
mod error;
mod json;
mod pull;
mod push;
mod reference;
mod retry;
mod settings;
mod transport;

pub use client::{Client, Repository};
pub use digest::Hasher;
pub use error::{Error, Result};
pub use json::from_loose_json;
pub use oci_spec::image::Digest;
pub use pull::{BlobStream, MAX_MANIFEST_SIZE, Manifest};
pub use push::Pushed;
pub use reference::{Reference, Version};
pub use settings::{Mirror, Settings};
