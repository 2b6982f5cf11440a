//! The daemon that owns the cache and the writable layers and serves devices.
