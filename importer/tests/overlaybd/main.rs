//! overlaybd images on their way in and out, with a folder store and a real registry.

mod export;
mod in_place;
mod lies;
mod local;
mod origin;
mod rig;
