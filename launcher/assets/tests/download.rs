//! Downloads Firecracker from a release server on loopback, good and bad.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use aenv_assets::{Assets, Error, Firecracker};
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

const ARCHIVE: &str = "/v1.16.1/firecracker-v1.16.1-x86_64.tgz";

/// A release archive in which each file holds its own name.
fn release(programs: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for program in programs {
        for name in [format!("{program}-v1.16.1-x86_64.debug"), format!("{program}-v1.16.1-x86_64")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            tar.append_data(&mut header, format!("release-v1.16.1-x86_64/{name}"), name.as_bytes()).unwrap();
        }
    }
    tar.into_inner().unwrap().finish().unwrap()
}

fn response(status: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

/// Publishes the checksum of `published`, answers the request for the archive with `served`, and returns
/// what a download makes of that.
fn download(assets: &Assets, published: &[u8], served: Vec<u8>) -> Result<Firecracker, Error> {
    let checksum = format!("{}  firecracker-v1.16.1-x86_64.tgz\n", hex::encode(Sha256::digest(published)));
    let script = [
        (format!("{ARCHIVE}.sha256.txt"), response("200 OK", checksum.as_bytes())),
        (ARCHIVE.into(), served),
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (path, response) in script {
            let (mut stream, _) = listener.accept().unwrap();
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            assert_eq!(head[0], format!("GET {path} HTTP/1.1"));
            stream.write_all(&response).unwrap();
        }
    });
    assets.download_firecracker(&url)
}

fn refusal(published: &[u8], served: Vec<u8>) -> Error {
    let dir = tempfile::tempdir().unwrap();
    let error = download(&Assets::new(dir.path()), published, served).unwrap_err();
    assert!(!dir.path().join("firecracker-v1.16.1").exists());
    error
}

#[test]
fn a_good_release_is_installed_once() {
    let dir = tempfile::tempdir().unwrap();
    let assets = Assets::new(dir.path());
    let archive = release(&["firecracker", "jailer"]);
    let found = download(&assets, &archive, response("200 OK", &archive)).unwrap();
    assert_eq!(std::fs::read(&found.firecracker).unwrap(), b"firecracker-v1.16.1-x86_64");
    assert_eq!(std::fs::read(&found.jailer).unwrap(), b"jailer-v1.16.1-x86_64");
    assert_eq!(found.jailer.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    assert_eq!(assets.download_firecracker("not a URL").unwrap(), found);
}

#[test]
fn a_wrong_checksum_installs_nothing() {
    let error = refusal(b"other", response("200 OK", &release(&["firecracker", "jailer"])));
    assert!(matches!(error, Error::Checksum { .. }), "{error}");
}

#[test]
fn a_cut_body_installs_nothing() {
    let archive = release(&["firecracker", "jailer"]);
    let mut served = response("200 OK", &archive);
    served.truncate(served.len() - 20);
    let error = refusal(&archive, served);
    assert!(matches!(error, Error::Download { .. }), "{error}");
}

#[test]
fn a_missing_archive_names_the_status() {
    let error = refusal(b"", response("404 Not Found", b""));
    assert!(
        matches!(&error, Error::Download { source, .. } if source.to_string().contains("404")),
        "{error}"
    );
}

#[test]
fn a_release_without_the_jailer_installs_nothing() {
    let archive = release(&["firecracker"]);
    let error = refusal(&archive, response("200 OK", &archive));
    assert!(error.to_string().contains("no jailer"), "{error}");
}
