//! Bytes at rest: the store, chunks and packs, the catalogue and the local cache.
