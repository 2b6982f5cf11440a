//! Why a sandbox ended, and what is kept of it for a time afterwards.

use std::collections::BTreeMap;
use std::fmt;

use aenv_registry_cache::format::Format;
use aenv_vmm::{Cause, Exit};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::record::Record;

pub const OUTCOME: Format = Format { name: "an outcome", magic: *b"AENVENDS", version: 1 };

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Killed,
    Timeout,
    RetentionOver,
    GuestOutOfMemory,
    GuestPanic(String),
    GuestShutdown,
    /// It died, or stopped answering.
    VmmCrash(String),
    StorageFault(String),
    /// Its VM did not survive a reboot, a reset or the server's absence.
    Lost,
    /// Busy guests outgrew the host, and it was the largest.
    NodeOutOfMemory,
    /// Another node has taken it, and runs it at this place if it still does.
    Moved(Option<String>),
}

impl EndReason {
    /// As clients see it.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::Timeout => "timeout",
            Self::RetentionOver => "retention_over",
            Self::GuestOutOfMemory => "guest_out_of_memory",
            Self::GuestPanic(_) => "guest_panic",
            Self::GuestShutdown => "guest_shutdown",
            Self::VmmCrash(_) => "vmm_crash",
            Self::StorageFault(_) => "storage_fault",
            Self::Lost => "node_lost",
            Self::NodeOutOfMemory => "node_out_of_memory",
            Self::Moved(_) => "moved",
        }
    }

    /// Whether neither its client nor its guest brought this about.
    pub fn is_platform_fault(&self) -> bool {
        matches!(self, Self::VmmCrash(_) | Self::StorageFault(_) | Self::Lost | Self::NodeOutOfMemory)
    }
}

impl From<&Exit> for EndReason {
    fn from(exit: &Exit) -> Self {
        match exit.cause() {
            Cause::GuestOutOfMemory => Self::GuestOutOfMemory,
            Cause::GuestPanic(reason) => Self::GuestPanic(reason),
            Cause::GuestShutdown => Self::GuestShutdown,
            Cause::VmmCrash => Self::VmmCrash(exit.to_string()),
        }
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed => write!(f, "it was killed"),
            Self::Timeout => write!(f, "it reached its timeout"),
            Self::RetentionOver => write!(f, "it stayed paused past its retention"),
            Self::GuestOutOfMemory => write!(f, "its kernel ran out of memory"),
            Self::GuestPanic(reason) => write!(f, "its kernel panicked ({reason})"),
            Self::GuestShutdown => write!(f, "it shut itself down"),
            Self::VmmCrash(how) => f.write_str(how),
            Self::StorageFault(cause) => write!(f, "it ended on a storage fault ({cause})"),
            Self::Lost => write!(f, "it was lost while the node or its server was down"),
            Self::NodeOutOfMemory => write!(f, "it was ended because the node ran out of memory"),
            Self::Moved(Some(place)) => write!(f, "it runs on another node ({})", place.escape_debug()),
            Self::Moved(None) => write!(f, "it ended on another node"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub reason: EndReason,
    /// Unknown if a power cut took its record, as the metadata is then.
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
    pub metadata: BTreeMap<String, String>,
    pub stalled_ms: u64,
    pub was_paused_by_node: bool,
    /// Whether its VMM gave no answer when it was killed or timed out.
    pub was_unresponsive: bool,
}

impl Outcome {
    pub fn new(record: &Record, reason: EndReason) -> Self {
        Self {
            reason,
            started_at: Some(record.started_at),
            metadata: record.spec.terms.metadata.clone(),
            stalled_ms: record.stalled_ms,
            was_paused_by_node: record.was_paused_by_node,
            ..Self::without_record(&record.id)
        }
    }

    pub fn without_record(id: &str) -> Self {
        let (reason, metadata) = (EndReason::Lost, BTreeMap::new());
        Self {
            id: id.into(),
            reason,
            started_at: None,
            ended_at: Timestamp::now(),
            metadata,
            stalled_ms: 0,
            was_paused_by_node: false,
            was_unresponsive: false,
        }
    }

    /// If not, this node only knows that it no longer has the sandbox, and the store may offer it.
    pub fn is_final(&self) -> bool {
        self.started_at.is_some() && !matches!(self.reason, EndReason::Moved(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let plain =
            "killed timeout retention_over guest_out_of_memory guest_shutdown lost node_out_of_memory";
        let detailed =
            "guest_panic vmm_crash storage_fault moved".split(' ').map(|it| format!(r#"{{"{it}":"d"}}"#));
        for reason in plain.split(' ').map(|it| format!("{it:?}")).chain(detailed) {
            let rest =
                r#""started_at":null,"ended_at":"2026-01-01T00:00:00Z","metadata":{"a":"b"},"stalled_ms":3"#;
            let flags = r#""was_paused_by_node":true,"was_unresponsive":false"#;
            let body = format!(r#"{{"id":"i","reason":{reason},{rest},{flags}}}"#);
            let bytes = OUTCOME.seal_json(&serde_json::from_str::<Outcome>(&body).unwrap());
            assert_eq!(bytes[..bytes.len() - 16], [b"AENVENDS\x01\0\0\0", body.as_bytes()].concat());
        }
    }
}
