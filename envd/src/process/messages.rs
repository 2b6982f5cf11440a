//! The service's messages, in the JSON form of proto3: any field may be missing.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::signal::Signal;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::rpc::Frame;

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
    pub tag: Option<String>,
    /// Open unless refused.
    pub stdin: Option<bool>,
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
}

impl SendSignal {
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
pub fn data_event(stream: &str, data: &[u8]) -> Frame {
    let mut json = format!(r#"{{"event":{{"data":{{"{stream}":""#);
    STANDARD.encode_string(data, &mut json);
    json.push_str(r#""}}}"#);
    Frame::json(json.as_bytes())
}

/// The wording of `status` is that of E2B's envd, since clients show it.
pub fn end_event(exit: ExitStatus) -> Frame {
    let status = match (exit.code(), exit.signal()) {
        (Some(code), _) => format!("exit status {code}"),
        (_, Some(libc::SIGKILL)) => "signal: killed".into(),
        (_, Some(libc::SIGTERM)) => "signal: terminated".into(),
        _ => exit.to_string(),
    };
    let mut end =
        json!({ "exitCode": exit.code().unwrap_or(-1), "exited": exit.code().is_some(), "status": status });
    if !exit.success() {
        end["error"] = status.into();
    }
    Frame::message(&json!({ "event": { "end": end } }))
}
