//! Imports images into a folder store and has other programs judge the result: e2fsck for the filesystem,
//! and for the tree, the kernel's ext4 against what umoci unpacks.
//!
//! Mounting and unpacking need root, so those tests are marked `ignore`; `make test` runs them too.

mod bad_input;
mod diff;
mod exactness;
mod export;
#[cfg(feature = "long-tests")]
mod large;
mod layers;
mod layout;
mod random;
mod rig;
mod sources;
mod storage;
mod tree;
