//! What a daemon tells its operator: logs, and metrics for Prometheus.
//!
//! Other crates speak only `tracing`. A span with the target `stage` is timed into a histogram by `stages`, whether or
//! not it is logged, and the fields of the spans around an event become part of its line. [`request::observe`] gives
//! each call of the API an ID, a span, a line and a measurement.
//!
//! What happens is counted as it does, in a [`counters`] or a [`histograms`]. What merely is, such as the cache's
//! size, is read at each scrape into a [`Page`]. Every label has few values: none is ever an ID or a name.

mod endpoint;
mod json;
mod logs;
mod metrics;
mod process;
pub mod request;
mod stages;

pub use endpoint::{CannotListen, listen, respond};
pub use logs::{init_logging, sandbox_span};
pub use metrics::{Page, counters, histograms};
pub use prometheus::{HistogramVec, IntCounterVec};
