//! `aenv-image diff`, as programs and people see it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

fn image(home: &Path, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-image"));
    command.env("AENV_CONFIG", "/dev/null").env("AENV_HOME", home).env_remove("AENV_STORE");
    command.current_dir(home).args(arguments).output().unwrap()
}

fn import(home: &Path, name: &str, files: &[(&[u8], &str)]) {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, OsStr::from_bytes(path), content.as_bytes()).unwrap();
    }
    std::fs::write(home.join("rootfs.tar"), tar.into_inner().unwrap()).unwrap();
    let output = image(home, &["import", "rootfs:rootfs.tar", "--name", name, "--disk-size", "64MiB"]);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn any_name_is_exact_in_json_and_harmless_on_a_terminal() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    import(home, "old", &[(b"changed", "1"), (b"gone", "")]);
    import(home, "new", &[(b"changed", "2"), ("it's\n\x1b[2J\u{202e}\\é".as_bytes(), ""), (b"\xff", "abc")]);

    let printed =
        |arguments: &[&str]| serde_json::from_slice::<Value>(&image(home, arguments).stdout).unwrap();
    let changes = json!([
        { "path": "/changed", "change": "modified", "type": "file", "size": 1, "what": ["content"] },
        { "path": "/gone", "change": "removed", "type": "file", "size": 0 },
        { "path": "/it's\n\x1b[2J\u{202e}\\é", "change": "added", "type": "file", "size": 0 },
        { "path": "/\u{fffd}", "pathBase64": "L/8=", "change": "added", "type": "file", "size": 3 },
    ]);
    assert_eq!(printed(&["diff", "old", "new", "--json"]), json!({ "changes": changes, "truncated": false }));
    assert_eq!(
        printed(&["diff", "old", "new", "--json", "--limit", "1"]),
        json!({ "changes": [changes[0]], "truncated": true })
    );
    assert_eq!(printed(&["diff", "old", "new", "--json", "--path", "/gone"])["changes"], json!([changes[1]]));

    assert_eq!(
        String::from_utf8(image(home, &["diff", "old", "new"]).stdout).unwrap(),
        "modified\tfile\t1\tcontent\t/changed\nremoved\tfile\t0\t-\t/gone\n\
         added\tfile\t0\t-\t/it's\\n\\u{1b}[2J\\u{202e}\\\\é\nadded\tfile\t3\t-\t/\\xff\n"
    );
    let refused = image(home, &["diff", "old", "missing", "--json"]);
    assert!(!refused.status.success() && refused.stdout.is_empty());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("\"missing\" does not exist"));
}
