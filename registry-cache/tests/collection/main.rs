//! Garbage collection, `fsck` and `du` on a real folder store, with processes that can be stopped at any write.

mod audit;
mod gate;
mod members;
mod races;
mod random;
mod removal;
mod site;
