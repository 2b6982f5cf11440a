//! `/commands` and `/commands/output`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::client::{TOKEN, get, send, unary};
use crate::commands::{kill, script, start};

const KEPT: usize = 256 << 10;

async fn read(query: &str) -> Value {
    serde_json::from_slice(&get(&format!("/commands/output?{query}"), &[TOKEN]).await.1).unwrap()
}

fn text(piece: &Value) -> String {
    String::from_utf8(STANDARD.decode(piece["data"].as_str().unwrap()).unwrap()).unwrap()
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

async fn close_stdin(process: &Value) {
    assert_eq!(unary("process.Process/CloseStdin", json!({ "process": process })).await, json!({}));
}

#[tokio::test]
async fn output_and_status_outlive_the_client_and_the_command() {
    let mut request = script("echo one; cat; echo two; echo oops >&2; exit 3");
    request["process"]["envs"] = json!({ "AENV_TAG": "a tag", "SECRET": "hush" });
    let process = start(request, &[]).await.started().await;
    let running = read("tag=a+tag&wait=1").await;
    assert!(running["end"].is_null() && running["pid"] == process["pid"], "{running}");

    close_stdin(&process).await;
    let ended = read(&format!("pid={}&wait=60&stdout=4", process["pid"])).await;
    assert_eq!(ended["stdout"], json!({ "dropped": 0, "data": STANDARD.encode("two\n"), "next": 8 }));
    assert_eq!(text(&ended["stderr"]), "oops\n");
    let end = json!({
        "exitCode": 3, "exited": true, "status": "exit status 3", "error": "exit status 3",
        "reason": "exit", "oomKills": 0, "diskFull": false, "hitProcessLimit": false,
    });
    assert_eq!(ended["end"], end);

    let listing: Value = serde_json::from_slice(&get("/commands", &[TOKEN]).await.1).unwrap();
    let listed = listing["commands"].as_array().unwrap().iter().find(|it| it["tag"] == "a tag").unwrap();
    assert_eq!((&listed["bytes"], &listed["end"]), (&json!({ "stdout": 8, "stderr": 5, "pty": 0 }), &end));
    assert!(listed["command"].as_str().unwrap().starts_with("/bin/bash -c echo one"));
    assert!(!listing.to_string().contains("hush"));
}

#[tokio::test]
async fn only_the_last_is_kept_and_the_loss_is_told() {
    let pid = start(script("seq 200000"), &[]).await.started().await["pid"].take();
    let (all, piece) =
        (numbers(200_000), read(&format!("pid={pid}&wait=60&stdout=10")).await["stdout"].take());
    assert_eq!((&piece["dropped"], &piece["next"]), (&(all.len() - KEPT - 10).into(), &all.len().into()));
    assert!(text(&piece) == all[all.len() - KEPT..]);
}

#[tokio::test]
async fn a_slow_follower_misses_nothing() {
    let process = start(script("echo early; cat; seq 2000000"), &[]).await.started().await;
    let uri = format!("/commands/output?pid={}&follow=true", process["pid"]);
    let response = send(Method::GET, &uri, &[TOKEN], Vec::new()).await;
    close_stdin(&process).await;
    read(&format!("pid={}&wait=1", process["pid"])).await;

    let body = response.collect().await.unwrap().to_bytes();
    let lines: Vec<Value> = serde_json::Deserializer::from_slice(&body).into_iter().flatten().collect();
    let output: String = lines.iter().map(|line| text(&line["stdout"])).collect();
    assert!(output == format!("early\n{}", numbers(2_000_000)));
    assert_eq!(lines.iter().position(|line| line["end"]["exitCode"] == 0), Some(lines.len() - 1));
}

#[tokio::test]
async fn a_takeover_frees_a_command_from_a_stalled_client() {
    let mut stalled = start(script("head -c 100000000 /dev/zero"), &[]).await;
    let pid = stalled.started().await["pid"].take();
    assert!(read(&format!("pid={pid}&wait=1")).await["end"].is_null());
    let ended = read(&format!("pid={pid}&wait=60&takeover=true")).await;
    assert_eq!((&ended["end"]["exitCode"], &ended["stdout"]["next"]), (&0.into(), &100_000_000.into()));
    assert!(stalled.finish().await.end.is_null(), "part of the output must not pass for all of it");
}

#[tokio::test]
async fn each_kind_of_sigkill_has_its_own_reason() {
    let by_itself = start(script("kill -9 $$"), &[]).await.started().await;
    let by_client = start(script("sleep 600"), &[]).await.started().await;
    let by_deadline = start(script("sleep 600"), &[("connect-timeout-ms", "1000")]).await.started().await;
    kill(&by_client).await;
    for (process, reason, error) in [
        (by_itself, "signal", "signal: killed"),
        (by_client, "killed", "signal: killed"),
        (by_deadline, "timeout", "signal: killed; the command timed out and was killed"),
    ] {
        let end = read(&format!("pid={}&wait=60", process["pid"])).await["end"].take();
        assert_eq!((&end["reason"], &end["error"]), (&reason.into(), &error.into()));
    }
}

#[tokio::test]
async fn a_tag_names_its_latest_command_and_bad_queries_are_refused() {
    for word in ["old", "new"] {
        let mut request = script(&format!("echo {word}"));
        (request["tag"], request["pty"]) = ("again".into(), json!({}));
        start(request, &[]).await.finish().await;
    }
    assert_eq!(text(&read("tag=again").await["pty"]), "new\r\n");
    for (query, code, cause) in [
        ("tag=never", 404, "has tag never"),
        ("", 400, "either a pid or a tag"),
        ("tag=again&pid=1", 400, "either a pid or a tag"),
        ("tag=again&pty=6", 400, "pty has 5 bytes, not 6"),
        ("tag=again&stdout=-1", 400, "stdout"),
        ("tag=again&offset=1", 400, "offset"),
    ] {
        let error = read(query).await;
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let mut request = script("true");
    request["tag"] = "x".repeat(257).into();
    assert_eq!(start(request, &[]).await.finish().await.error_code, "invalid_argument");
}
