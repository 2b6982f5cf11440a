//! envd's process service, reached through the server's proxy.
//!
//! It speaks Connect with JSON. A unary call is a plain POST. A stream is a series of frames: a flag byte,
//! a big-endian 32-bit length, and JSON; the last frame has a flag of its own and may carry an error.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Api, Sandbox};
use crate::terminal::Size;
use crate::text::printable;

const ENVD_PORT: &str = "49983";
const FRAME_HEADER: usize = 5;
const END_OF_STREAM: u8 = 0x02;
/// Several times what envd sends at once. The guest may have replaced it.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const CONNECTION_LOST: &str = "lost the connection to the sandbox; it may have been paused or ended";

/// A process in a sandbox.
pub struct Process<'a> {
    envd: Envd<'a>,
    pid: u64,
    on_terminal: bool,
}

/// What a process does, ending with [`Event::End`].
pub struct Events {
    response: Response,
    buffer: Vec<u8>,
}

pub enum Event {
    /// Also all that a terminal shows.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    End(End),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// Negative after death by a signal.
    pub exit_code: i32,
    pub status: String,
    pub error: Option<String>,
}

impl End {
    /// The signal that ended the process. The protocol has it only as text for people.
    pub fn signal(&self) -> Option<i32> {
        match self.status.strip_prefix("signal: ")? {
            "killed" => Some(nix::libc::SIGKILL),
            "terminated" => Some(nix::libc::SIGTERM),
            other => other.split(' ').next()?.parse().ok().filter(|number| (1..128).contains(number)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Envd<'a> {
    pub api: &'a Api,
    pub sandbox: &'a Sandbox,
}

impl Envd<'_> {
    fn process(&self, method: &str) -> RequestBuilder {
        self.request(Method::POST, &format!("/process.Process/{method}"))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        (self.api.request(method, path))
            .header("E2b-Sandbox-Id", &self.sandbox.id)
            .header("E2b-Sandbox-Port", ENVD_PORT)
            .header("X-Access-Token", self.sandbox.token.as_deref().unwrap_or_default())
            .header("Connect-Protocol-Version", "1")
    }
}

impl<'a> Process<'a> {
    /// Starts bash with these arguments, on a terminal if one is given. envd has a bash for images without.
    pub async fn start_bash(
        api: &'a Api,
        sandbox: &'a Sandbox,
        arguments: &[&str],
        environment: Value,
        terminal: Option<Size>,
    ) -> Result<(Self, Events)> {
        let mut message =
            json!({ "process": { "cmd": "/bin/bash", "args": arguments, "envs": environment } });
        match terminal {
            Some(size) => message["pty"] = json!({ "size": size }),
            None => message["stdin"] = true.into(),
        }
        let message = serde_json::to_vec(&message)?;
        let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();

        let envd = Envd { api, sandbox };
        let request = envd.process("Start").header("Content-Type", "application/connect+json").body(frame);
        let mut events = Events { response: api.send(request).await?, buffer: Vec::new() };
        let pid = events.next_message().await?["start"]["pid"].as_u64().context("envd sent no process ID")?;
        Ok((Self { envd, pid, on_terminal: terminal.is_some() }, events))
    }

    pub async fn send_input(&self, bytes: &[u8]) -> Result<()> {
        let channel = if self.on_terminal { "pty" } else { "stdin" };
        self.call("SendInput", json!({ "input": { channel: BASE64_STANDARD.encode(bytes) } })).await
    }

    pub async fn close_input(&self) -> Result<()> {
        const CONTROL_D: u8 = 4;
        if self.on_terminal {
            self.send_input(&[CONTROL_D]).await
        } else {
            self.call("CloseStdin", json!({})).await
        }
    }

    pub async fn resize(&self, size: Size) -> Result<()> {
        self.call("Update", json!({ "pty": { "size": size } })).await
    }

    /// An interactive shell ignores SIGTERM, so it gets SIGKILL.
    pub async fn end(&self) -> Result<()> {
        let signal = if self.on_terminal { "SIGNAL_SIGKILL" } else { "SIGNAL_SIGTERM" };
        self.call("SendSignal", json!({ "signal": signal })).await
    }

    async fn call(&self, method: &str, mut message: Value) -> Result<()> {
        message["process"] = json!({ "pid": self.pid });
        self.envd.api.send(self.envd.process(method).json(&message)).await.map(drop)
    }
}

impl Events {
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            let mut message = self.next_message().await?;
            let data = &message["data"];
            if let Some(text) = data["stdout"].as_str().or(data["pty"].as_str()) {
                return Ok(Event::Stdout(BASE64_STANDARD.decode(text)?));
            } else if let Some(text) = data["stderr"].as_str() {
                return Ok(Event::Stderr(BASE64_STANDARD.decode(text)?));
            } else if let Some(end) = message.get_mut("end") {
                return Ok(Event::End(serde_json::from_value(end.take())?));
            }
        }
    }

    /// The `event` of the next frame. No caller reads past `end`, so the end of the stream is a failure.
    async fn next_message(&mut self) -> Result<Value> {
        self.fill(FRAME_HEADER).await?;
        let flags = self.buffer[0];
        let end = FRAME_HEADER + u32::from_be_bytes(self.buffer[1..FRAME_HEADER].try_into()?) as usize;
        ensure!(end <= MAX_MESSAGE_BYTES, "envd's answer is too long");
        self.fill(end).await?;
        let mut message: Value = serde_json::from_slice(&self.buffer[FRAME_HEADER..end])?;
        self.buffer.drain(..end);
        if flags & END_OF_STREAM != 0 {
            bail!("{}", printable(message["error"]["message"].as_str().unwrap_or(CONNECTION_LOST)));
        }
        Ok(message.get_mut("event").map(Value::take).unwrap_or_default())
    }

    async fn fill(&mut self, length: usize) -> Result<()> {
        while self.buffer.len() < length {
            self.buffer
                .extend_from_slice(&self.response.chunk().await.ok().flatten().context(CONNECTION_LOST)?);
        }
        Ok(())
    }
}
