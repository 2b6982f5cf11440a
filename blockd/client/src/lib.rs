//! The protocol of aenv-blockd, and its client.
