//! The protocol by which the host controls envd.
