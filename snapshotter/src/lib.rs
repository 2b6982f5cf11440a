//! Writable volumes, and their deltas as deduplicated layers.
