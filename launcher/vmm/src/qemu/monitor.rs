//! A client for QMP, QEMU's control protocol: a line of JSON each way, with events in between.

use std::io;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::console::printable;
use crate::error::Step;
use crate::jail::Jail;
use crate::{Error, Result};

const MAX_LINE_BYTES: u64 = 64 << 10;

/// QEMU serves one connection at a time, so none is kept.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub async fn connect(jail: &Jail) -> Result<Self> {
        let mut monitor = Self(BufReader::new(jail.connect().await?));
        // What is sent before the greeting can be lost with the remains of the previous connection.
        while monitor.receive().await.step("greet QEMU")?.get("QMP").is_none() {}
        monitor.execute("qmp_capabilities", json!({})).await?;
        Ok(monitor)
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let mut reply =
            self.exchange(command, arguments).await.step(format_args!("send {command} to QEMU"))?;
        reply.get_mut("return").map(Value::take).ok_or_else(|| Error::Refused {
            request: command.into(),
            reason: printable(reply["error"]["desc"].as_str().unwrap_or("no reason given")),
        })
    }

    async fn exchange(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments, "id": command });
        self.0.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let message = self.receive().await?;
            if message["id"] == command {
                return Ok(message);
            }
        }
    }

    async fn receive(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        Ok(serde_json::from_slice(&line)?)
    }
}
