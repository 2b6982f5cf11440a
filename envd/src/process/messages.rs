//! The service's messages, in the JSON form of proto3: any field may be missing.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::signal::Signal;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::ending::End;
use super::family::Reach;
use crate::error::{Error, Result};
use crate::rpc::Frame;

/// E2B's SDKs have no other way to give a tag.
const TAG_VARIABLE: &str = "AENV_TAG";
/// A tag is kept after its command has ended.
const MAX_TAG_BYTES: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Deserialize)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    tag: Option<String>,
    /// Open unless refused.
    pub stdin: Option<bool>,
}

impl Start {
    pub fn tag(&self) -> Result<Option<String>> {
        match self.tag.as_ref().or(self.process.envs.get(TAG_VARIABLE)) {
            Some(tag) if tag.len() > MAX_TAG_BYTES => {
                Err(Error::invalid(format_args!("the tag is longer than {MAX_TAG_BYTES} bytes")))
            }
            tag => Ok(tag.cloned()),
        }
    }
}

#[derive(Deserialize)]
pub struct Pty {
    #[serde(default)]
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Serialize)]
pub struct Info {
    pub pid: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub config: Config,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pid(pid) => write!(f, "pid {pid}"),
            Self::Tag(tag) => write!(f, "tag {tag}"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Channel {
    Stdout,
    Stderr,
    Pty,
}

impl Channel {
    pub const ALL: [Self; 3] = [Self::Stdout, Self::Stderr, Self::Pty];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Pty => "pty",
        }
    }
}

#[derive(Deserialize)]
pub struct Selected {
    pub process: Selector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(#[serde(deserialize_with = "from_base64")] Vec<u8>),
    Pty(#[serde(deserialize_with = "from_base64")] Vec<u8>),
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

#[derive(Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

/// With neither field, this is a keepalive.
#[derive(Deserialize)]
pub struct InputEvent {
    pub start: Option<Selected>,
    pub data: Option<InputData>,
}

#[derive(Deserialize)]
pub struct InputData {
    pub input: Input,
}

#[derive(Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    #[serde(default)]
    signal: Value,
    /// Not E2B's.
    #[serde(default)]
    all: bool,
}

impl SendSignal {
    pub fn reach(&self) -> Reach {
        if self.all { Reach::All } else { Reach::SparingDetached }
    }

    pub fn signal(&self) -> Result<Signal> {
        match &self.signal {
            signal if signal == "SIGNAL_SIGKILL" || signal == 9 => Ok(Signal::SIGKILL),
            signal if signal == "SIGNAL_SIGTERM" || signal == 15 => Ok(Signal::SIGTERM),
            signal => {
                Err(Error::invalid(format_args!("{signal} is neither SIGNAL_SIGKILL nor SIGNAL_SIGTERM")))
            }
        }
    }
}

#[derive(Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

pub fn start_event(pid: i32) -> Frame {
    Frame::message(&json!({ "event": { "start": { "pid": pid } } }))
}

/// Written by hand, to spare all output a search for characters that base64 never has.
pub fn data_event(channel: Channel, data: &[u8]) -> Frame {
    let mut json = format!(r#"{{"event":{{"data":{{"{}":""#, channel.name());
    STANDARD.encode_string(data, &mut json);
    json.push_str(r#""}}}"#);
    Frame::json(json.as_bytes())
}

pub fn end_event(end: &End) -> Frame {
    Frame::message(&json!({ "event": { "end": end } }))
}
