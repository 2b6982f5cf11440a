//! The aenv command: a client of the HTTP API.
