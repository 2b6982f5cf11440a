//! Runs `aenv` against a scripted server on loopback, for what a real one cannot be made to do on cue.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::process::{Output, Stdio};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};

/// Only there so that a broken test ends.
const PATIENCE: Duration = Duration::from_secs(60);

struct Server {
    url: String,
    calls: mpsc::UnboundedReceiver<Call>,
    home: TempDir,
}

struct Call {
    line: String,
    headers: HeaderMap,
    body: Value,
    reply: oneshot::Sender<Response>,
}

impl Server {
    async fn start() -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let handler = async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = to_bytes(body, usize::MAX).await.unwrap();
            let unframed = if head.uri.path().ends_with("/Start") { &body[5..] } else { &body };
            let body = serde_json::from_slice(unframed).unwrap_or_default();
            // The shell's keep-alive comes at no fixed point in a script.
            if head.uri.path().ends_with("/refreshes") {
                return StatusCode::NO_CONTENT.into_response();
            }
            let (reply, response) = oneshot::channel();
            let _ = sender.send(Call {
                line: format!("{} {}", head.method, head.uri),
                headers: head.headers,
                body,
                reply,
            });
            response.await.unwrap_or_default()
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());
        Self { url, calls, home: tempfile::tempdir().unwrap() }
    }

    fn aenv(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_aenv"));
        command.args(arguments).env_clear().env("HOME", self.home.path()).env("AENV_URL", &self.url);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    async fn expect(&mut self, line: &str) -> Call {
        let call = tokio::time::timeout(PATIENCE, self.calls.recv()).await.expect(line).unwrap();
        assert_eq!(call.line, line);
        call
    }

    /// Plays the server up to the start of a process. Returns the request and a way to send events.
    async fn start_process(&mut self, first_call: &str) -> (Value, mpsc::UnboundedSender<Value>) {
        self.expect(first_call)
            .await
            .answer(200, json!({ "sandboxID": "box1box1box1box1box1", "envdAccessToken": "token" }));
        let call = self.expect("POST /process.Process/Start").await;
        let routing =
            ["E2b-Sandbox-Id", "E2b-Sandbox-Port", "X-Access-Token"].map(|name| &call.headers[name]);
        assert_eq!(routing, ["box1box1box1box1box1", "49983", "token"]);

        let (events, mut queue) = mpsc::unbounded_channel::<Value>();
        events.send(json!({ "start": { "pid": 7 } })).unwrap();
        // A byte at a time, so that no frame arrives whole.
        let bytes = futures::stream::poll_fn(move |context| queue.poll_recv(context)).flat_map(|event| {
            let message = json!({ "event": event }).to_string();
            let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
            futures::stream::iter(frame).map(|byte| Ok::<_, Infallible>(vec![byte]))
        });
        call.reply.send(Body::from_stream(bytes).into_response()).unwrap();
        (call.body, events)
    }
}

impl Call {
    /// Returns the request's body.
    fn answer(self, status: u16, body: Value) -> Value {
        let _ = self.reply.send((StatusCode::from_u16(status).unwrap(), body.to_string()).into_response());
        self.body
    }
}

async fn finish(child: Child) -> Output {
    tokio::time::timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap()
}

async fn assert_fails(child: Child, status: i32, cause: &str) {
    let output = finish(child).await;
    assert!(
        output.status.code() == Some(status) && String::from_utf8_lossy(&output.stderr).contains(cause),
        "{output:?}"
    );
}

#[tokio::test]
async fn a_key_is_checked_saved_privately_and_kept_from_other_servers() {
    let mut server = Server::start().await;
    let saved = server.home.path().join(".config/aenv/credentials.toml");
    let child = server.aenv(&["auth", "--api-key", "wrong"]).spawn().unwrap();
    server.expect("GET /v2/sandboxes?limit=1").await.answer(401, json!({ "message": "bad key" }));
    assert_fails(child, 1, "bad key").await;
    assert!(!saved.exists());

    let mut child = server.aenv(&["auth"]).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"secret\r\n").await.unwrap();
    server.expect("GET /v2/sandboxes?limit=1").await.answer(200, json!([]));
    assert!(finish(child).await.status.success());
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let _list = server.aenv(&["list"]).spawn().unwrap();
    assert_eq!(server.expect("GET /v2/sandboxes").await.headers["X-API-Key"], "secret");
    let mut other = Server::start().await;
    let _list = other.aenv(&["list"]).env("HOME", server.home.path()).spawn().unwrap();
    assert_ne!(other.expect("GET /v2/sandboxes").await.headers["X-API-Key"], "secret");
}

#[tokio::test]
async fn list_follows_every_page() {
    let mut server = Server::start().await;
    let child = server.aenv(&["ls", "--json"]).spawn().unwrap();
    let first_page = ([("X-Next-Token", "a+b=")], r#"[{"sandboxID": "one"}]"#).into_response();
    server.expect("GET /v2/sandboxes").await.reply.send(first_page).unwrap();
    server.expect("GET /v2/sandboxes?nextToken=a%2Bb%3D").await.answer(200, json!([{ "sandboxID": "two" }]));
    let listed: Value = serde_json::from_slice(&finish(child).await.stdout).unwrap();
    assert_eq!(listed, json!([{ "sandboxID": "one" }, { "sandboxID": "two" }]));
}

#[tokio::test]
async fn delete_goes_on_past_a_failure() {
    let mut server = Server::start().await;
    let child = server
        .aenv(&["rm", "../templates/base", "gonegonegonegonegone", "herehereherehere0000"])
        .spawn()
        .unwrap();
    server
        .expect("DELETE /sandboxes/gonegonegonegonegone")
        .await
        .answer(404, json!({ "message": "no such sandbox" }));
    server.expect("DELETE /sandboxes/herehereherehere0000").await.answer(200, json!({}));
    assert_fails(child, 1, "gone: no such sandbox").await;
}

#[tokio::test]
async fn exec_passes_words_bytes_and_the_exit_status_through() {
    let mut server = Server::start().await;
    let words = ["grep", "--json", "-h", "--", "$HOME; a b", ""];
    let mut child = server.aenv(&["exec", "box1box1box1box1box1"]).args(words).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"\0in").await.unwrap();
    let (start, events) = server.start_process("GET /sandboxes/box1box1box1box1box1").await;
    assert_eq!(start["process"]["args"].as_array().unwrap()[3..], words);

    let input = server.expect("POST /process.Process/SendInput").await.answer(200, json!({}));
    assert_eq!(
        input,
        json!({ "process": { "pid": 7 }, "input": { "stdin": BASE64_STANDARD.encode(b"\0in") } })
    );
    server.expect("POST /process.Process/CloseStdin").await.answer(404, json!({}));
    for event in [
        json!({ "data": { "stdout": BASE64_STANDARD.encode(b"\xffout") } }),
        json!({ "keepalive": {} }),
        json!({ "data": { "stderr": BASE64_STANDARD.encode(b"err") } }),
        json!({ "end": { "exitCode": 3, "exited": true } }),
    ] {
        events.send(event).unwrap();
    }
    let output = finish(child).await;
    assert_eq!(
        (output.status.code(), &*output.stdout, &*output.stderr),
        (Some(3), &b"\xffout"[..], &b"err"[..])
    );
}

#[tokio::test]
async fn a_stream_that_stops_is_not_a_success() {
    let mut server = Server::start().await;
    let mut child = server.aenv(&["exec", "box1box1box1box1box1", "true"]).spawn().unwrap();
    let _input_stays_open = child.stdin.take();
    drop(server.start_process("GET /sandboxes/box1box1box1box1box1").await);
    server.expect("POST /process.Process/SendSignal").await.answer(502, json!({}));
    assert_fails(child, 125, "lost the connection").await;
}

#[tokio::test]
async fn a_shell_is_raw_while_it_runs_and_a_signal_restores_the_terminal() {
    let mut server = Server::start().await;
    let terminal = openpty(&Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let mode = || tcgetattr(&terminal.slave).unwrap().local_flags;
    let before = mode();
    let child = server.aenv(&["start", "base"]).stdin(terminal.slave.try_clone().unwrap()).spawn().unwrap();
    let (start, _events) = server.start_process("POST /v2/sandboxes").await;
    assert_eq!(start["pty"], json!({ "size": { "cols": 100, "rows": 30 } }));

    std::io::Write::write_all(&mut File::from(terminal.master.try_clone().unwrap()), b"x").unwrap();
    assert_eq!(
        server.expect("POST /process.Process/SendInput").await.answer(200, json!({}))["input"]["pty"],
        "eA=="
    );
    assert!(!mode().intersects(LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG));

    let pid = Pid::from_raw(child.id().unwrap() as i32);
    kill(pid, Signal::SIGWINCH).unwrap();
    server.expect("POST /process.Process/Update").await.answer(200, json!({}));
    kill(pid, Signal::SIGTERM).unwrap();
    server.expect("POST /process.Process/SendSignal").await.answer(200, json!({}));
    assert_eq!(finish(child).await.status.code(), Some(128 + Signal::SIGTERM as i32));
    assert_eq!(mode(), before);
}
