//! Just enough of an E2B client to run commands.

use aenv_vmm::{AGENT_PORT, Guest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use crate::rig::PATIENCE;

pub struct Client {
    pub guest: Guest,
    pub token: String,
}

impl Client {
    /// Starts a command as the SDKs do, and leaves its stream unread.
    pub async fn start(&self, script: &str) -> Response<Incoming> {
        let message = json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", script] } }).to_string();
        let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        let request = Request::post("/process.Process/Start").header("x-access-token", &self.token);
        let stream = TokioIo::new(self.guest.connect(AGENT_PORT).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        sender.send_request(request.body(Full::new(Bytes::from(frame))).unwrap()).await.unwrap()
    }

    /// Returns the output of a command that must succeed.
    pub async fn run(&self, script: &str) -> String {
        let whole = async { self.start(script).await.collect().await.unwrap().to_bytes() };
        let body = tokio::time::timeout(PATIENCE, whole).await.expect(script);
        let (mut rest, mut output, mut end) = (&body[..], Vec::new(), Value::Null);
        while let Some(([_, length @ ..], after)) = rest.split_first_chunk::<5>() {
            let message;
            (message, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
            let message: Value = serde_json::from_slice(message).unwrap();
            assert!(message["error"].is_null(), "{script}: {message}");
            for data in message["event"]["data"].as_object().into_iter().flat_map(|streams| streams.values())
            {
                output.extend(STANDARD.decode(data.as_str().unwrap()).unwrap());
            }
            end = message["event"].get("end").cloned().unwrap_or(end);
        }
        let output = String::from_utf8(output).unwrap();
        assert_eq!(end["exitCode"], 0, "{script}: {output}");
        output.trim_end().to_owned()
    }
}
