//! The E2B API, the sandbox lifecycle and the proxy to envd.
