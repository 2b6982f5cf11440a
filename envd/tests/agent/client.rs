//! One agent on loopback for all tests, since a process can have only one, and a bare client for it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use aenv_envd::Agent;
use aenv_envd_control::Init;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

pub const TOKEN: (&str, &str) = ("x-access-token", "secret");
const PATIENCE: Duration = Duration::from_secs(60);

static AGENT: LazyLock<SocketAddr> = LazyLock::new(|| {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let serve = async {
        let agent = Agent::new(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
        agent.become_sandbox(Init {
            access_token: TOKEN.1.into(),
            default_user: Some(format!("{}:{}", nix::unistd::getuid(), nix::unistd::getgid())),
            image_env: [("FROM", "image"), ("LEVEL", "image")].map(|(k, v)| (k.into(), v.into())).into(),
            env: [("LEVEL".into(), "sandbox".into())].into(),
            ..Init::default()
        });
        agent.serve(TcpListener::from_std(listener).unwrap()).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime.block_on(serve));
    address
});

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub async fn send(method: Method, uri: &str, headers: Headers<'_>, body: Vec<u8>) -> Response<Incoming> {
    let request =
        headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
    let request = request.method(method).uri(uri).body(Full::new(Bytes::from(body))).unwrap();
    let stream = TokioIo::new(TcpStream::connect(*AGENT).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    timeout(PATIENCE, sender.send_request(request)).await.unwrap().unwrap()
}

pub async fn get(uri: &str, headers: Headers<'_>) -> (u16, Bytes) {
    let response = send(Method::GET, uri, headers, Vec::new()).await;
    (response.status().into(), response.collect().await.unwrap().to_bytes())
}

pub async fn post(uri: &str, headers: Headers<'_>, body: impl Into<Vec<u8>>) -> (u16, Value) {
    let response = send(Method::POST, uri, headers, body.into()).await;
    (response.status().into(), serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap())
}

pub async fn unary(method: &str, request: Value) -> Value {
    post(&format!("/{method}"), &[TOKEN], request.to_string()).await.1
}

pub struct Stream {
    body: Incoming,
    buffer: BytesMut,
}

/// How a command's stream went on to its end.
#[derive(Debug, Default)]
pub struct Outcome {
    /// From standard output or the terminal.
    pub output: String,
    pub errors: String,
    pub end: Value,
    pub error_code: Value,
}

impl Stream {
    pub async fn open(method: &str, headers: Headers<'_>, messages: &[Value]) -> Self {
        let frames = messages
            .iter()
            .map(Value::to_string)
            .flat_map(|json| [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat());
        let response =
            send(Method::POST, &format!("/{method}"), &[&[TOKEN], headers].concat(), frames.collect()).await;
        assert_eq!(response.status(), 200);
        Self { body: response.into_body(), buffer: BytesMut::new() }
    }

    /// The next frame's flags and message.
    pub async fn next(&mut self) -> (u8, Value) {
        loop {
            if let Some(&[flags, ref length @ ..]) = self.buffer.first_chunk::<5>()
                && let length = u32::from_be_bytes(*length) as usize
                && self.buffer.len() >= 5 + length
            {
                self.buffer.advance(5);
                return (flags, serde_json::from_slice(&self.buffer.split_to(length)).unwrap());
            }
            let frame = timeout(PATIENCE, self.body.frame()).await.unwrap().expect("no end frame").unwrap();
            self.buffer.extend_from_slice(&frame.into_data().unwrap());
        }
    }

    /// Reads the start event, which must be the first, and returns a selector for its process.
    pub async fn started(&mut self) -> Value {
        json!({ "pid": self.next().await.1["event"]["start"]["pid"].as_u64().unwrap() })
    }

    pub async fn finish(mut self) -> Outcome {
        let mut outcome = Outcome::default();
        loop {
            let (flags, mut message) = self.next().await;
            if flags == 2 {
                return Outcome { error_code: message["error"]["code"].take(), ..outcome };
            }
            assert!(outcome.end.is_null(), "{message} came after the end event");
            for (name, data) in message["event"]["data"].as_object().into_iter().flatten() {
                let text = if name == "stderr" { &mut outcome.errors } else { &mut outcome.output };
                text.push_str(str::from_utf8(&STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap());
            }
            outcome.end = message["event"]["end"].take();
        }
    }
}
