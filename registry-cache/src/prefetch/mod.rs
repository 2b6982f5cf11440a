//! Fetching ahead of a guest's reads.
