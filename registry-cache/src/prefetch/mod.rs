//! Fetching ahead of a guest's reads: as they run on through a file, and as earlier starts went.
//!
//! What a start reads is recorded *for each layer*. So images that share a base share its record, and one that
//! never ran has those of its ancestors. For a layer with no record there is a guess. A record lists chunks,
//! and where that pays it has a *copy* of them side by side, which a cold node fetches in a request or two.
//!
//! All of this is only hints. Any of it may be missing, stale or damaged, at the cost of time alone.

mod guess;
mod lookup;
mod read_ahead;
mod record;
mod recorder;
mod start;
mod warm;

pub(crate) use lookup::Startups;
pub use read_ahead::ReadAhead;
pub(crate) use record::record_key;
pub use recorder::Trace;
pub use start::{Role, Start};
pub use warm::Extent;

pub use crate::fetch::Pace;
