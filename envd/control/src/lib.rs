//! The protocol by which the host controls envd, and the link that it runs over.
//!
//! The host connects to [`CONTROL_PORT`], sends one [`Request`] as a line of JSON, and reads one [`Reply`]
//! as a line of JSON. envd answers only [`HOST_ADDRESS`], which no unprivileged guest process can speak from.
//!
//! A snapshot keeps its envd alive for as long as it is stored, so a new host must be able to talk to
//! every old envd. Hence the rules: unknown fields are ignored, new fields have defaults, and an unknown
//! call is refused as [`FailureKind::Unsupported`]. Each reply carries envd's [`VERSION`], from which the
//! host can tell what was understood.

mod report;

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

pub use aenv_guest_pages::Layout;
use serde::{Deserialize, Serialize};

pub use crate::report::{Event, Report, Usage};

/// Raised whenever a call or a field is added.
pub const VERSION: u32 = 5;

/// The version of E2B's envd whose behaviour the agent offers. Clients turn features on by it.
pub const E2B_VERSION: &str = "0.6.4";

/// Where the E2B agent listens.
pub const AGENT_PORT: u16 = 49983;
/// Where envd takes [`Request`]s. A proxy must never forward to it.
pub const CONTROL_PORT: u16 = 49982;

/// The host's end of every guest's link. RFC 7335 sets 192.0.0.0/29 aside for links that never leave a
/// machine, so it hides no network that a guest might want to reach.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// The address of every guest.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// The link's netmask.
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// The hardware address of every TAP device, so that a restored guest's neighbour table is still right.
pub const HOST_MAC: [u8; 6] = [0x06, 0xae, 192, 0, 0, 1];
/// The hardware address of every guest.
pub const GUEST_MAC: [u8; 6] = [0x06, 0xae, 192, 0, 0, 2];

/// The longest request that envd reads. Environment variables make up nearly all of it.
pub const MAX_REQUEST_BYTES: u64 = 4 << 20;
/// The longest reply that the host reads.
pub const MAX_REPLY_BYTES: u64 = 16 << 10;

/// What the host sends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    /// The sender's [`VERSION`].
    pub version: u32,
    #[serde(flatten)]
    pub call: Call,
}

/// What the host asks for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Call {
    /// Does nothing. An answer shows that the guest has booted.
    Ping,
    /// Follows every restore, before any command. Sending it again does no harm, except that it closes
    /// every connection to the agent, since those from before a restore have no peer any more.
    Init {
        now: SystemTime,
        /// Fresh random bytes, from which the kernel's generator is reseeded.
        entropy: [u8; 32],
        sandbox: Box<Init>,
    },
    /// Corrects the clock of a guest that was frozen and thawed in place. Connections are kept.
    SetClock { now: SystemTime },
    /// Writes out all that the filesystems hold, leaves them clean, and stops their writers until
    /// [`Call::ThawDisk`], [`Call::SetClock`] or [`Call::Init`]. Since version 2.
    FreezeDisk,
    /// Undoes [`Call::FreezeDisk`], if there was one. Since version 2.
    ThawDisk,
    /// Writes out all that the filesystems hold, and stops nobody. Since version 5.
    SyncDisk,
    /// Asks for [`Reply::activity`]. Since version 2.
    Activity,
    /// Gives the host all the memory that the guest can do without. Since version 2.
    Reclaim,
    /// Asks for [`Reply::report`]. Since version 3.
    Report,
    /// After a reply with no failure, the connection leads to this port of the guest's loopback. Since version 3.
    Tunnel { port: u16 },
    /// A call from a later version.
    #[serde(other)]
    Unknown,
}

/// Who a guest is from now on. It replaces all that an earlier [`Call::Init`] said.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Init {
    /// Opens the E2B agent. While it is empty, nothing does.
    pub access_token: String,
    /// When this changes, the guest also gets a new boot ID.
    pub sandbox_id: String,
    pub template_id: String,
    pub hostname: String,
    /// The image's environment.
    pub image_env: BTreeMap<String, String>,
    /// The sandbox's own variables, which win over the image's.
    pub env: BTreeMap<String, String>,
    /// A name or number, with an optional `:group`. Root if absent.
    pub default_user: Option<String>,
    /// The user's home if absent.
    pub default_workdir: Option<String>,
    /// Set for a start from the blank. Ignored once a root is mounted.
    pub mount_root: Option<RootDrive>,
    /// The most that the root filesystem may hold, if that is less than its size. Since version 3.
    pub root_limit_bytes: Option<u64>,
    /// Whether to fail if a filesystem already holds more than its limit. Since version 3.
    pub must_fit: bool,
    /// From `/dev/vdb` on. Those that are mounted already are left alone. Since version 3.
    pub drives: Vec<Drive>,
}

/// An ext4 drive beyond the root.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drive {
    pub size_bytes: u64,
    pub limit_bytes: Option<u64>,
    pub mount_path: String,
    /// The folder of it that is shown, as a relative path.
    pub sub_path: Option<String>,
    pub read_only: bool,
}

/// Leaves out the token and the variables, which are secrets.
impl fmt::Debug for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Init")
            .field("sandbox_id", &self.sandbox_id)
            .field("mount_root", &self.mount_root)
            .finish_non_exhaustive()
    }
}

/// The ext4 drive that has taken the place of the blank's placeholder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootDrive {
    /// The guest knows that the swap has reached it when its drive has this size.
    pub size_bytes: u64,
}

/// What envd answers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Reply {
    /// envd's [`VERSION`].
    pub version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    /// In every reply, if the kernel tells it. Since version 4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
}

/// What a guest is doing. Asking changes none of it, so an idle guest gives equal answers.
///
/// The totals run from the boot. They are the guest's word, so a later one may be smaller.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    /// Commands that envd started and that still run.
    pub commands: u32,
    /// Clients' calls that are not over: streams, uploads and downloads.
    pub streams: u32,
    /// All processes but envd and the kernel's threads, so detached and sleeping jobs too.
    pub processes: u32,
    /// The total for such processes, living and ended.
    pub cpu_time: Duration,
    /// The total of reads and writes on all drives.
    pub disk_requests: u64,
    /// The total in both directions on the guest's link, less those of envd's two ports.
    pub network_packets: u64,
}

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// The step that failed and the system's reason.
    pub message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// What a [`Failure`] is to be blamed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The request was malformed, or its call is unknown to this envd.
    Unsupported,
    /// A drive never reached its expected size: the VMM's fault.
    RootMissing,
    /// A drive holds no filesystem that can be used, or lacks what was asked of it: the image's fault.
    RootUnmountable,
    /// Anything else, kinds from later versions included.
    #[serde(other)]
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_host_is_understood() {
        let entropy = serde_json::to_string(&[7; 32]).unwrap();
        let text = format!(
            r#"{{"version":9,"call":"init","novel":1,"entropy":{entropy},
                "now":{{"secs_since_epoch":5,"nanos_since_epoch":0}},
                "sandbox":{{"hostname":"a","mount_root":{{"size_bytes":4096,"novel":2}},"novel":3}}}}"#
        );
        let Call::Init { sandbox, .. } = serde_json::from_str::<Request>(&text).unwrap().call else {
            panic!("not an init");
        };
        let mount_root = Some(RootDrive { size_bytes: 4096 });
        assert_eq!(*sandbox, Init { hostname: "a".into(), mount_root, ..Init::default() });

        let request: Request = serde_json::from_str(r#"{"version":9,"call":"novel","x":1}"#).unwrap();
        assert!(matches!(request.call, Call::Unknown));
    }

    #[test]
    fn a_later_failure_is_understood() {
        let text = r#"{"version":9,"failure":{"kind":"novel","message":"m"}}"#;
        assert_eq!(serde_json::from_str::<Reply>(text).unwrap().failure.unwrap().kind, FailureKind::Other);
    }
}
