//! The snapshot record: the one kind of thing that can be started.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::Format;
use crate::{Checkpoint, LayerId, SnapshotId};

pub const SNAPSHOT: Format = Format { name: "snapshot", magic: *b"AENVSNAP", version: 1 };

/// Immutable and complete: it lists all of its layers, so it needs no other snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    /// Only a label; the parent may be gone.
    pub parent: Option<SnapshotId>,
    /// The root disk first. A blank has none.
    pub disks: Vec<Disk>,
    pub config: RunConfig,
    pub memory: Option<Memory>,
    /// There is one if a user took it of a sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub size: u64,
    /// Lowest first.
    pub layers: Vec<LayerId>,
}

/// What commands get unless they ask for something else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunConfig {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// A sandbox runs neither of these. They are kept so that an export is the same image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    /// The most that the root filesystem may hold, if that is less than its disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_limit: Option<u64>,
    /// One for each disk after the root.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<Drive>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub built: Option<Built>,
}

/// What a template's build asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Built {
    /// The size of its sandboxes, unless they ask for another.
    pub cpus: u32,
    pub memory_mib: u32,
    /// These ran at the end of the build. A build on top of it runs them again.
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

/// How a disk beyond the root is mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    pub id: String,
    pub size: u64,
    pub limit: Option<u64>,
    pub mount_path: String,
    pub sub_path: Option<String>,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub size: u64,
    /// Lowest first.
    pub layers: Vec<LayerId>,
    /// The VMM's own state: registers and devices.
    pub state: Blob,
    /// What can restore it: the VMM, the CPU and the VM's shape. Storage keeps this without reading it.
    pub machine: serde_json::Value,
}

/// A small file, kept as a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub layer: LayerId,
    pub length: u64,
}

impl Snapshot {
    /// An image. Its ID comes from its content, so that importing it again changes nothing.
    pub fn image(disk: Disk, config: RunConfig) -> Self {
        let mut image = Self {
            id: SnapshotId([0; 16]),
            parent: None,
            disks: vec![disk],
            config,
            memory: None,
            checkpoint: None,
        };
        let hash = blake3::hash(&SNAPSHOT.seal_json(&image));
        image.id.0.copy_from_slice(&hash.as_bytes()[..16]);
        image
    }

    /// Every layer that it needs.
    pub fn layers(&self) -> Vec<LayerId> {
        let memory = self.memory.iter().flat_map(|memory| memory.layers.iter().chain([&memory.state.layer]));
        self.disks.iter().flat_map(|disk| &disk.layers).chain(memory).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_and_an_images_id_are_pinned() {
        let layer = LayerId([0xaa; 32]);
        let config = RunConfig {
            env: [("A".into(), "b".into())].into(),
            user: Some("u".into()),
            ..Default::default()
        };
        let mut snapshot = Snapshot::image(Disk { size: 4096, layers: vec![layer] }, config);
        let state = Blob { layer, length: 5 };
        snapshot.memory = Some(Memory { size: 8192, layers: vec![], state, machine: "m".into() });

        let bytes = SNAPSHOT.seal_json(&snapshot);
        assert_eq!(bytes[..12], *b"AENVSNAP\x01\0\0\0");
        assert_eq!(
            str::from_utf8(SNAPSHOT.open(&bytes).unwrap()).unwrap().replace(&layer.to_string(), "L"),
            concat!(
                r#"{"id":"2782e61e0e37f318de0d8f183b1fcd5f","parent":null,"disks":[{"size":4096,"layers":["L"]}],"#,
                r#""config":{"env":{"A":"b"},"user":"u","workdir":null},"#,
                r#""memory":{"size":8192,"layers":[],"state":{"layer":"L","length":5},"machine":"m"}}"#
            )
        );
        assert_eq!(SNAPSHOT.open_json(&bytes), Ok(snapshot));
    }

    #[test]
    fn drives_are_pinned() {
        let text = concat!(
            r#"{"env":{},"user":null,"workdir":null,"disk_limit":1,"drives":[{"id":"d","size":3,"limit":2,"#,
            r#""mount_path":"/m","sub_path":"s","read_only":true}]}"#
        );
        assert_eq!(serde_json::to_string(&serde_json::from_str::<RunConfig>(text).unwrap()).unwrap(), text);
    }
}
