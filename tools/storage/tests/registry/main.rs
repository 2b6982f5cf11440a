//! Runs `aenv-image` against Debian's `docker-registry` on loopback, filled by skopeo and buildah, with a
//! proxy before it that misbehaves on demand. Mirrors stand in for every other host, and nothing else may
//! be asked.

mod faults;
mod lists;
mod logins;
mod memory;
mod proxy;
mod pulls;
mod rig;
mod tls;
