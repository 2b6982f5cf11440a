//! All that is known of a sandbox. It is kept on disk, so that a restarted server can adopt it.

use std::collections::BTreeMap;

use aenv_network::Policy;
use aenv_registry_cache::format::Format;
use aenv_registry_cache::{RunConfig, SnapshotId};
use aenv_vmm::{Identity, Shape, VmHandle};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Allowance, Content};

pub const SANDBOX: Format = Format { name: "sandbox", magic: *b"AENVSBOX", version: 1 };

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    /// Opens this sandbox's envd. It stays the same through pauses.
    pub token: String,
    pub spec: Spec,
    pub started_at: Timestamp,
    /// When it is killed or paused, if it is running then.
    pub deadline: Timestamp,
    /// Its own latest capture, which it gives up when it makes another or ends.
    pub snapshot: Option<SnapshotId>,
    /// What that capture holds.
    pub content: Content,
    pub state: State,
    pub publication: Publication,
    /// The boot of the node in which this was written.
    pub boot: String,
    /// The one in which its capture was made.
    #[serde(default)]
    pub captured_in: String,
    /// Whether a shutdown or a drain of its node has ever cut its calls off.
    #[serde(default)]
    pub was_paused_by_node: bool,
    /// How long its earlier VMs waited for storage.
    #[serde(default)]
    pub stalled_ms: u64,
    /// Set, and synced, before a guest runs on from a capture that has no deed. Found after a reboot, it means that
    /// the capture may be of an earlier state than clients saw.
    #[serde(default)]
    pub may_have_run: bool,
    /// The latest snapshots that were asked for with an idempotency key, by the request's mark.
    #[serde(default)]
    pub marked_snapshots: Vec<(String, SnapshotId)>,
    /// The same for forks that had children on other nodes.
    #[serde(default)]
    pub marked_forks: Vec<String>,
    /// The node's, when this was written.
    #[serde(default)]
    pub life: u64,
    /// It was paused only to move to another node. To clients it is running, and the node that has it resumes it.
    #[serde(default)]
    pub is_moving: bool,
}

/// What the store may know of a sandbox. It is recorded before the store is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Publication {
    None,
    /// If it has a deed, this node holds that.
    Held,
    /// It is paused, and other nodes may be able to take it.
    Offering,
    /// It is paused and durable: other nodes can take it.
    Offered,
}

impl Publication {
    pub fn is_on_offer(self) -> bool {
        matches!(self, Self::Offering | Self::Offered)
    }
}

/// What a sandbox was created as. Forks inherit it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    /// The name that was asked for, and the snapshot that it meant then.
    pub template: String,
    pub template_id: SnapshotId,
    /// The snapshot that it was started from, or last took or went back to.
    pub parent: SnapshotId,
    /// The sandboxes whose past it shares, the earliest first.
    pub forked_from: Vec<String>,
    pub shape: Shape,
    pub disk_size: u64,
    pub config: RunConfig,
    pub terms: Terms,
    /// That of the request that made it, if that had an idempotency key.
    #[serde(default)]
    pub mark: Option<String>,
}

/// The part of a [`Spec`] that the client chose, whatever the template.
#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub env: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub timeout_seconds: u32,
    pub on_timeout: OnTimeout,
    /// What a pause at the timeout keeps.
    pub timeout_keeps: Content,
    /// How long it must be idle to be parked; `None` is never.
    pub park_seconds: Option<u32>,
    /// Whether a request to one of its ports resumes it.
    pub auto_resume: bool,
    /// How long it may stay paused; `None` is for ever.
    pub retention_seconds: Option<u32>,
    #[serde(default)]
    pub network: Network,
    #[serde(default)]
    pub allowance: Allowance,
}

/// What it may reach, and how its ports are reached.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub egress: Policy,
    /// Whether its ports, envd's aside, ask for its traffic token.
    pub is_private: bool,
    /// Whether a port that is bound only to its loopback stays out of reach.
    pub hides_loopback: bool,
    /// The `Host` that its ports are shown, with `${PORT}` for the number.
    pub host_mask: Option<String>,
    pub tls_ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running(Placement),
    /// Running as far as clients know, with no VM.
    Parked,
    /// Frozen, and not captured yet.
    Pausing {
        placement: Placement,
        since: Timestamp,
        content: Content,
    },
    Paused {
        since: Timestamp,
    },
}

impl State {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Running(_) => "running",
            Self::Parked => "parked",
            Self::Pausing { .. } => "pausing",
            Self::Paused { .. } => "paused",
        }
    }

    pub fn is_paused(&self) -> bool {
        matches!(self, Self::Pausing { .. } | Self::Paused { .. })
    }

    pub fn placement(&self) -> Option<&Placement> {
        match self {
            Self::Running(placement) | Self::Pausing { placement, .. } => Some(placement),
            Self::Parked | Self::Paused { .. } => None,
        }
    }
}

/// Where a running sandbox's VM is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    /// Its name with blockd. Each run has a new one, so that nothing said of an old run is taken for it.
    pub owner: String,
    pub slot: u32,
    pub process: VmHandle,
    /// The VMM that is running, which after an upgrade is not the one that is installed.
    pub vmm: Identity,
}

impl Record {
    pub fn new(id: String, token: String, spec: Spec, placement: Placement) -> Self {
        let started_at = Timestamp::now();
        Self {
            id,
            token,
            started_at,
            deadline: after(started_at, spec.terms.timeout_seconds),
            spec,
            snapshot: None,
            content: Content::Full,
            state: State::Running(placement),
            publication: Publication::None,
            boot: String::new(),
            captured_in: String::new(),
            was_paused_by_node: false,
            stalled_ms: 0,
            may_have_run: false,
            marked_snapshots: Vec::new(),
            marked_forks: Vec::new(),
            life: 0,
            is_moving: false,
        }
    }

    /// As clients see it.
    pub fn is_paused(&self) -> bool {
        self.state.is_paused() && !self.is_moving
    }

    /// Of one that is paused.
    pub fn pause(&self) -> aenv_cluster::wire::Pause {
        let snapshot = self.snapshot.expect("a capture is recorded with the pause");
        aenv_cluster::wire::Pause { snapshot, memory_mib: self.spec.shape.memory_mib }
    }

    /// Opens its ports, if they are private. Whoever holds it learns nothing of envd's token.
    pub fn traffic_token(&self) -> Option<String> {
        let derive = || hex::encode(Sha256::digest(format!("traffic:{}", self.token)));
        self.spec.terms.network.is_private.then(derive)
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let (State::Pausing { since, .. } | State::Paused { since }) = self.state else { return None };
        self.spec.terms.retention_seconds.filter(|_| !self.is_moving).map(|seconds| after(since, seconds))
    }
}

pub fn after(start: Timestamp, seconds: u32) -> Timestamp {
    start.checked_add(SignedDuration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let start = concat!(
            r#"{"id":"i","token":"t","spec":{"template":"base","template_id":"01010101010101010101010101010101","#,
            r#""parent":"02020202020202020202020202020202","forked_from":["f"],"#,
            r#""shape":{"cpus":2,"memory_mib":1024},"disk_size":4096,"config":{"env":{},"user":null,"workdir":null},"#,
            r#""terms":{"env":{"A":"b"},"metadata":{},"timeout_seconds":300,"on_timeout":"pause","#,
            r#""timeout_keeps":"disk_only","park_seconds":5,"auto_resume":false,"#,
            r#""retention_seconds":3600,"network":{"egress":{"internet":false,"allow":["a.org"],"deny":[],"#,
            r#""resolvers":["1.1.1.1"]},"is_private":true,"hides_loopback":false,"host_mask":"h","tls_ports":[443]},"#,
            r#""allowance":{"millicpus":500,"disk_bytes":1,"disk_operations":2,"network_bytes":null}},"mark":"m"},"#,
            r#""started_at":"2026-01-01T00:00:00Z","deadline":"2026-01-01T00:05:00Z","#,
            r#""snapshot":null,"content":"full","state":"#
        );
        let placement = concat!(
            r#"{"owner":"o","slot":1,"process":{"pid":2,"start_time":3},"vmm":{"kind":"qemu","#,
            r#""version":"7","accelerator":"tcg","cpu_model":"c","machine_revision":1}}"#
        );
        let since = r#""since":"2026-01-01T00:01:00Z""#;
        for (state, publication) in [
            (format!(r#"{{"running":{placement}}}"#), "none"),
            (r#""parked""#.into(), "held"),
            (format!(r#"{{"pausing":{{"placement":{placement},{since},"content":"full"}}}}"#), "offering"),
            (format!(r#"{{"paused":{{{since}}}}}"#), "offered"),
        ] {
            let marked = format!(r#""marked_snapshots":[["m","{}"]]"#, "03".repeat(16));
            let boots = r#""boot":"b","captured_in":"a","was_paused_by_node":true"#;
            let end = format!(
                r#"{boots},"stalled_ms":4,"may_have_run":true,{marked},"marked_forks":["f"],"life":5,"is_moving":true"#
            );
            let body = format!(r#"{start}{state},"publication":"{publication}",{end}}}"#);
            let bytes = SANDBOX.seal_json(&serde_json::from_str::<Record>(&body).unwrap());
            assert_eq!(bytes[..bytes.len() - 16], [b"AENVSBOX\x01\0\0\0", body.as_bytes()].concat());
        }
    }
}
