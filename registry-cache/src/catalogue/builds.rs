//! Builds of templates: `builds/xx/ID`, an "AENVBILD" record, and `builds/xx/ID.log`, an "AENVBLOG" record.
//! Both are JSON.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Catalogue;
use crate::format::{Format, FormatError};
use crate::store::{Version, Versioned, keys};
use crate::{MemberId, Result, SnapshotId};

const BUILD: Format = Format { name: "build", magic: *b"AENVBILD", version: 1 };
const LOG: Format = Format { name: "build log", magic: *b"AENVBLOG", version: 1 };

/// Written as a UUID, which E2B's clients insist on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BuildId(pub [u8; 16]);

#[derive(Clone, Debug, thiserror::Error)]
#[error("a build's ID is a UUID, in lower case")]
pub struct BuildIdError;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub id: BuildId,
    pub repository: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub min_free_disk_mib: Option<u64>,
    /// Whether its sandboxes were promised more than one size.
    pub is_resizable: bool,
    /// It gets them when it starts.
    pub tags: Vec<String>,
    pub created_at: Timestamp,
    /// Its node renews this while it works.
    pub updated_at: Timestamp,
    pub state: BuildState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildState {
    /// Its client is uploading files, and has yet to say what to build.
    Requested,
    Running {
        node: MemberId,
    },
    Ready {
        snapshot: SnapshotId,
        disk_size: u64,
    },
    Failed {
        step: Option<String>,
        message: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEntry {
    pub timestamp: Timestamp,
    pub level: LogLevel,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

/// One state of a build's record, against which it can be replaced.
#[derive(Clone, Debug)]
pub struct BuildVersion(Version);

impl Catalogue {
    pub async fn build(&self, id: BuildId) -> Result<Option<(Build, BuildVersion)>> {
        let decode = |bytes: &[u8]| match BUILD.open_json::<Build>(bytes)? {
            build if build.id == id => Ok(build),
            _ => Err(FormatError::damaged("the record of another build")),
        };
        let found = self.store.get_versioned(&keys::build(id), decode).await?;
        found.map(|Versioned { value, version }| Ok((value?, BuildVersion(version)))).transpose()
    }

    pub async fn put_build(&self, build: &Build) -> Result<()> {
        self.store.put(&keys::build(build.id), BUILD.seal_json(build)).await
    }

    /// Writes a record if it is still at `read`. Returns whether it did.
    pub async fn replace_build(&self, build: &Build, read: &BuildVersion) -> Result<bool> {
        self.store.swap(&keys::build(build.id), Some(&read.0), BUILD.seal_json(build)).await
    }

    pub async fn build_log(&self, id: BuildId) -> Result<Vec<LogEntry>> {
        let found = self.store.get(&keys::build_log(id), |bytes| LOG.open_json(&bytes)).await?;
        Ok(found.unwrap_or_default())
    }

    pub async fn put_build_log(&self, id: BuildId, entries: &[LogEntry]) -> Result<()> {
        self.store.put(&keys::build_log(id), LOG.seal_json(&entries)).await
    }

    /// Its record and its log. What it made stays for as long as it has a name.
    pub async fn delete_build(&self, id: BuildId) -> Result<()> {
        self.store.delete(&keys::build_log(id)).await?;
        self.store.delete(&keys::build(id)).await
    }
}

impl BuildId {
    /// Of version 4.
    pub fn random() -> Self {
        let mut bytes: [u8; 16] = rand::random();
        (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
        Self(bytes)
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&[0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&self.0[part])).join("-"))
    }
}

impl FromStr for BuildId {
    type Err = BuildIdError;

    fn from_str(text: &str) -> Result<Self, BuildIdError> {
        let id = hex::FromHex::from_hex(text.replace('-', "")).map(Self);
        id.ok().filter(|id| id.to_string() == text).ok_or(BuildIdError)
    }
}

impl TryFrom<String> for BuildId {
    type Error = BuildIdError;

    fn try_from(text: String) -> Result<Self, BuildIdError> {
        text.parse()
    }
}

impl From<BuildId> for String {
    fn from(id: BuildId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let start = concat!(
            r#"{"id":"01010101-0101-0101-0101-010101010101","repository":"a","cpus":2,"memory_mib":512,"#,
            r#""min_free_disk_mib":null,"is_resizable":false,"tags":["v1"],"#,
            r#""created_at":"1970-01-01T00:00:01Z","#,
            r#""updated_at":"1970-01-01T00:00:02Z","state":"#
        );
        for state in [
            r#""requested""#,
            r#"{"running":{"node":"0202020202020202"}}"#,
            r#"{"ready":{"snapshot":"03030303030303030303030303030303","disk_size":4096}}"#,
            r#"{"failed":{"step":"1","message":"m"}}"#,
        ] {
            let body = format!("{start}{state}}}");
            let bytes = BUILD.seal_json(&serde_json::from_str::<Build>(&body).unwrap());
            assert_eq!(bytes[..bytes.len() - 16], [b"AENVBILD\x01\0\0\0", body.as_bytes()].concat());
        }
        let body = r#"[{"timestamp":"1970-01-01T00:00:01Z","level":"warn","message":"m","step":"base"}]"#;
        let bytes = LOG.seal_json(&serde_json::from_str::<Vec<LogEntry>>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVBLOG\x01\0\0\0", body.as_bytes()].concat());
        assert_eq!(keys::build_log(BuildId([1; 16])), format!("builds/01/{}.log", "01".repeat(16)));
    }

    #[test]
    fn an_id_has_one_spelling() {
        let id = BuildId::random();
        assert_eq!(id.to_string().parse::<BuildId>().unwrap(), id);
        assert!(hex::encode(id.0).parse::<BuildId>().is_err());
    }
}
