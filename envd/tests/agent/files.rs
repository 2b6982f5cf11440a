//! `/files` and `filesystem.Filesystem`.

use std::fs;
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::client::{Stream, TOKEN, get, post, unary};

async fn call(method: &str, request: Value) -> Value {
    unary(&format!("filesystem.Filesystem/{method}"), request).await
}

#[tokio::test]
async fn multipart_names_are_whole_paths() {
    let dir = tempfile::tempdir().unwrap();
    let part = |name: &str, text: &str| {
        let path = dir.path().display();
        format!(
            "--B\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{path}/{name}\"\r\n\r\n{text}\r\n"
        )
    };
    let body = part("new/é%22;x", "one") + &part("empty", "") + "--B--\r\n";
    let headers = [TOKEN, ("content-type", "multipart/form-data; boundary=B")];
    let (status, written) = post("/files", &headers, body.clone()).await;
    assert_eq!(status, 200, "{written}");
    assert_eq!(written[0], json!({ "name": "é\";x", "path": dir.path().join("new/é\";x"), "type": "file" }));
    assert_eq!(fs::read(dir.path().join("new/é\";x")).unwrap(), b"one");
    assert_eq!(fs::read(dir.path().join("empty")).unwrap(), b"");
    assert_eq!(post("/files", &headers, &body[..body.len() - 12]).await.1["code"], 400);
}

#[tokio::test]
async fn a_compressed_upload_comes_back_whole_or_by_range() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = dir.path().join("data");
    let uri = format!("/files?path={}", path.display());
    let data: Vec<u8> = (0..500_000u32).flat_map(u32::to_le_bytes).collect();
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&data).unwrap();
    let gzip = encoder.finish().unwrap();

    assert_eq!(get(&uri, &[TOKEN]).await.0, 404);
    let headers = [TOKEN, ("content-encoding", "gzip"), ("X-Metadata-Kind", "numbers")];
    assert_eq!(post(&uri, &headers, &gzip[..1000]).await.0, 400);
    assert_eq!(post(&uri, &headers, gzip).await.0, 200);
    assert_eq!(get(&uri, &[TOKEN]).await, (200, data.clone().into()));
    assert_eq!(get(&uri, &[TOKEN, ("range", "bytes=5-9")]).await, (206, data[5..10].to_vec().into()));
    assert_eq!(
        call("Stat", json!({ "path": path })).await["entry"]["metadata"],
        json!({ "kind": "numbers" })
    );
    post(&uri, &[TOKEN], "short").await;
    let entry = call("Stat", json!({ "path": path })).await["entry"].take();
    assert_eq!((&entry["size"], &entry["metadata"]), (&"5".into(), &json!({})));

    assert_eq!(get("/files?path=/usr", &[TOKEN]).await.0, 400);
    assert!(get("/files?path=/proc/version", &[TOKEN]).await.1.starts_with(b"Linux"));
    assert_eq!(post("/files?path=/dev/full", &[TOKEN], "x").await.1["code"], 507);
}

#[tokio::test]
async fn a_signature_opens_one_path_for_one_operation_until_it_expires() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().display();
    let signed = |operation: &str, expiry: u64| {
        let digest = Sha256::digest(format!("{path}:{operation}::{}:{expiry}", TOKEN.1));
        format!(
            "/files?path={path}&signature=v1_{}&signature_expiration={expiry}",
            STANDARD_NO_PAD.encode(digest)
        )
    };
    let future = 1 << 40;
    assert_eq!(post(&signed("write", future), &[], "text").await.0, 200);
    assert_eq!(get(&signed("read", future), &[]).await, (200, "text".into()));
    assert_eq!(get(&signed("write", future), &[]).await.0, 401);
    assert_eq!(get(&signed("read", 1), &[]).await.0, 401);
    assert_eq!(get(&signed("read", future).replace("path=", "path=/x"), &[]).await.0, 401);
}

#[tokio::test]
async fn folders_are_made_listed_moved_and_removed() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name: &str| json!({ "path": dir.path().join(name) });
    assert_eq!(call("MakeDir", at("a/b")).await["entry"]["type"], "FILE_TYPE_DIRECTORY");
    assert_eq!(call("MakeDir", at("a/b")).await["code"], "already_exists");
    fs::write(dir.path().join("file"), "").unwrap();
    assert_eq!(call("MakeDir", at("file")).await["code"], "invalid_argument");
    assert_eq!(call("Stat", at("file/below")).await["code"], "not_found");

    let rename = json!({ "source": dir.path().join("file"), "destination": dir.path().join("a/c/file") });
    assert_eq!(call("Move", rename.clone()).await["entry"]["name"], "file");
    assert_eq!(call("Move", rename).await["code"], "not_found");

    std::os::unix::fs::symlink("a", dir.path().join("link")).unwrap();
    let link = call("Stat", at("link")).await["entry"].take();
    assert_eq!((&link["type"], &link["isSymlink"]), (&"FILE_TYPE_DIRECTORY".into(), &true.into()));
    assert_eq!(link["symlinkTarget"], json!(dir.path().canonicalize().unwrap().join("a")));
    for (depth, names) in [(0, &["b", "c"][..]), (2, &["b", "c", "c/file"])] {
        let listing = call("ListDir", json!({ "path": dir.path().join("link"), "depth": depth })).await;
        let paths: Vec<_> =
            listing["entries"].as_array().unwrap().iter().map(|entry| &entry["path"]).collect();
        assert_eq!(
            json!(paths),
            names.iter().map(|name| json!(dir.path().join("link").join(name))).collect::<Value>()
        );
    }
    for _ in 0..2 {
        assert_eq!(call("Remove", at("a")).await, json!({}));
    }
    assert_eq!(call("Stat", at("link")).await["entry"]["type"], "FILE_TYPE_SYMLINK");
}

#[tokio::test]
async fn changes_are_streamed_and_polled() {
    let dir = tempfile::tempdir().unwrap();
    let request = json!({ "path": dir.path(), "includeEntry": true });
    let mut stream =
        Stream::open("filesystem.Filesystem/WatchDir", &[], std::slice::from_ref(&request)).await;
    assert_eq!(stream.next().await.1, json!({ "start": {} }));
    let watcher = call("CreateWatcher", request).await;

    for name in ["first", "second"] {
        fs::create_dir(dir.path().join(name)).unwrap();
        let event = stream.next().await.1["filesystem"].take();
        assert_eq!((&event["type"], &event["entry"]["name"]), (&"EVENT_TYPE_CREATE".into(), &name.into()));
        assert_eq!(call("GetWatcherEvents", watcher.clone()).await["events"], json!([event]));
    }
    assert_eq!(call("RemoveWatcher", watcher.clone()).await, json!({}));
    assert_eq!(call("GetWatcherEvents", watcher).await["code"], "not_found");
    assert_eq!(call("CreateWatcher", json!({ "path": "/etc/passwd" })).await["code"], "invalid_argument");
    assert_eq!(call("CreateWatcher", json!({ "path": "/missing" })).await["code"], "not_found");
}
