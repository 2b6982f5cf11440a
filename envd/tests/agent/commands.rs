//! `process.Process`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::client::{Headers, Stream, unary};

pub fn script(text: &str) -> Value {
    json!({ "process": { "cmd": "/bin/bash", "args": ["-c", text] } })
}

pub async fn start(request: Value, headers: Headers<'_>) -> Stream {
    Stream::open("process.Process/Start", headers, &[request]).await
}

pub async fn kill(process: &Value) -> Value {
    unary("process.Process/SendSignal", json!({ "process": process, "signal": "SIGNAL_SIGKILL" })).await
}

#[tokio::test]
async fn a_command_gives_its_outputs_and_status() {
    let mut request = script("echo $FROM $LEVEL $OWN $PWD; echo oops >&2; exit 3");
    request["process"]["envs"] = json!({ "OWN": "request" });
    request["process"]["cwd"] = "/usr".into();
    let outcome = start(request, &[]).await.finish().await;
    assert_eq!((&*outcome.output, &*outcome.errors), ("image sandbox request /usr\n", "oops\n"));
    assert_eq!((&outcome.end["exitCode"], &outcome.end["exited"]), (&3.into(), &true.into()));
}

#[tokio::test]
async fn bad_requests_are_refused_by_code() {
    let nobody = format!("Basic {}", STANDARD.encode("no-such-user:"));
    for (request, headers, code) in [
        (json!({ "process": { "cmd": "/bin/true", "cwd": "/missing" } }), &[][..], "invalid_argument"),
        (json!({ "process": { "cmd": "/missing" } }), &[], "invalid_argument"),
        (json!({ "process": 7 }), &[], "invalid_argument"),
        (script("true"), &[("authorization", &*nobody)], "unauthenticated"),
    ] {
        assert_eq!(start(request.clone(), headers).await.finish().await.error_code, code, "{request}");
    }
    assert_eq!(kill(&json!({ "tag": "missing" })).await["code"], "not_found");
}

#[tokio::test]
async fn many_short_commands_each_get_their_own_status() {
    let run = |code: u8| async move { start(script(&format!("exit {code}")), &[]).await.finish().await.end };
    for (code, end) in futures::future::join_all((0..64).map(run)).await.into_iter().enumerate() {
        assert_eq!(end["exitCode"], code);
    }
}

#[tokio::test]
async fn a_command_ends_whole_although_its_child_keeps_the_output_open() {
    let dir = tempfile::tempdir().unwrap();
    let text = "(for _ in {1..1200}; do [ -e go ] && break; sleep 0.05; done; echo late && touch survived) &
                printf %01000000d 0";
    let in_dir = |text| {
        let mut request = script(text);
        request["process"]["cwd"] = json!(dir.path());
        request
    };
    assert_eq!(start(in_dir(text), &[]).await.finish().await.output.len(), 1_000_000);
    let wait = in_dir("touch go; until [ -e survived ]; do sleep 0.05; done");
    assert_eq!(start(wait, &[("connect-timeout-ms", "30000")]).await.finish().await.end["exitCode"], 0);
}

#[tokio::test]
async fn a_command_outlives_its_client_and_can_be_followed_again() {
    let mut request = script("head -c 20000000 /dev/zero >&2; cat");
    request["tag"] = "cat".into();
    let process = start(request, &[]).await.started().await;
    let listed = unary("process.Process/List", json!({})).await;
    assert!(listed["processes"].as_array().unwrap().iter().any(|entry| entry["pid"] == process["pid"]));

    let mut again =
        Stream::open("process.Process/Connect", &[], &[json!({ "process": { "tag": "cat" } })]).await;
    assert_eq!(again.started().await, process);
    let input = |text| json!({ "stdin": STANDARD.encode(text) });
    unary("process.Process/SendInput", json!({ "process": process, "input": input("one ") })).await;
    let events = [
        json!({ "start": { "process": process } }),
        json!({ "keepalive": {} }),
        json!({ "data": { "input": input("two") } }),
    ];
    assert!(
        Stream::open("process.Process/StreamInput", &[], &events).await.finish().await.error_code.is_null()
    );
    unary("process.Process/CloseStdin", json!({ "process": process })).await;
    assert_eq!(again.finish().await.output, "one two");
}

#[tokio::test]
async fn a_signal_or_the_deadline_ends_a_command() {
    let mut stream = start(script("sleep 60"), &[("keepalive-ping-interval", "1")]).await;
    let process = stream.started().await;
    assert_eq!(stream.next().await.1, json!({ "event": { "keepalive": {} } }));
    assert_eq!(kill(&process).await, json!({}));
    let end = stream.finish().await.end;
    assert_eq!((&end["exitCode"], &end["exited"]), (&(-1).into(), &false.into()));

    let mut stream = start(script("sleep 600"), &[("connect-timeout-ms", "200")]).await;
    let process = stream.started().await;
    assert_eq!(stream.finish().await.error_code, "deadline_exceeded");
    let wait = script(&format!("while [ -e /proc/{} ]; do sleep 0.05; done", process["pid"]));
    assert_eq!(start(wait, &[("connect-timeout-ms", "30000")]).await.finish().await.end["exitCode"], 0);
}

#[tokio::test]
async fn a_terminal_takes_input_and_a_new_size() {
    let mut request = script("read -r line </dev/tty; stty size");
    request["pty"] = json!({ "size": { "cols": 80, "rows": 24 } });
    let mut stream = start(request, &[]).await;
    let process = stream.started().await;
    assert_eq!(
        unary("process.Process/CloseStdin", json!({ "process": process })).await["code"],
        "failed_precondition"
    );
    unary(
        "process.Process/Update",
        json!({ "process": process, "pty": { "size": { "cols": 9, "rows": 7 } } }),
    )
    .await;
    unary(
        "process.Process/SendInput",
        json!({ "process": process, "input": { "pty": STANDARD.encode("hi\n") } }),
    )
    .await;
    assert_eq!(stream.finish().await.output, "hi\r\n7 9\r\n");
}

#[tokio::test]
async fn login_shells_keep_the_path_and_read_the_users_profile() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join(".profile"), "PATH=/mine:$PATH").unwrap();
    let envs = json!({ "HOME": home.path(), "PATH": "/opt/conda/bin:/usr/bin:/bin" });
    let request =
        json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", "echo $PATH"], "envs": envs } });
    let plain = start(request, &[]).await.finish().await.output;

    let request = json!({ "process": { "cmd": "/bin/bash", "args": ["-i", "-l"], "envs": envs }, "pty": {} });
    let mut stream = start(request, &[]).await;
    let input = json!({ "pty": STANDARD.encode("echo $PATH; logout\n") });
    unary("process.Process/SendInput", json!({ "process": stream.started().await, "input": input })).await;
    for output in [plain, stream.finish().await.output] {
        assert!(output.contains("/mine:") && output.contains("/opt/conda/bin:/usr/bin:/bin"), "{output}");
    }
}
