//! Finds Firecracker and its jailer, or downloads the official release.
//!
//! A release has an archive `firecracker-VERSION-ARCH.tgz` and, beside it, that name plus `.sha256.txt`
//! with the output of `sha256sum`. The archive is not opened until it matches.

use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::blocking::Client;
use sha2::{Digest, Sha256};

use crate::shelf::{Item, digest_of, set_mode, write};
use crate::{Assets, Error, Result};

pub const FIRECRACKER_VERSION: &str = "v1.16.1";
/// The folder that holds one folder of files per release.
pub const FIRECRACKER_RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";

const ARCH: &str = "x86_64";
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];
/// Downloads are held in memory. This is far more than two static programs and their symbols take.
const MAX_DOWNLOAD_BYTES: u64 = 256 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firecracker {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
    /// BLAKE3, in hex, of the `firecracker` program.
    pub digest: String,
}

impl From<Item> for Firecracker {
    fn from(item: Item) -> Self {
        let [firecracker, jailer] = PROGRAMS.map(|program| item.dir.join(program));
        Self { firecracker, jailer, digest: item.digest }
    }
}

impl Assets {
    /// The programs on `PATH` if both are there, or else the downloaded ones.
    pub fn firecracker(&self) -> Result<Firecracker> {
        if let [Some(firecracker), Some(jailer)] = PROGRAMS.map(on_path) {
            let digest = digest_of(&[&firecracker])?;
            return Ok(Firecracker { firecracker, jailer, digest });
        }
        self.shelf.get(&item_name(), "Firecracker is not on PATH, and it").map(Firecracker::from)
    }

    /// Finds Firecracker, or downloads it from `releases`, normally [`FIRECRACKER_RELEASES`].
    pub fn ensure_firecracker(&self, releases: &str) -> Result<Firecracker> {
        match self.firecracker() {
            Err(Error::Missing { .. }) => self.download_firecracker(releases),
            found => found,
        }
    }

    /// Downloads the release unless that was done before, whatever is on `PATH`.
    pub fn download_firecracker(&self, releases: &str) -> Result<Firecracker> {
        let releases = releases.trim_end_matches('/');
        let url = format!("{releases}/{FIRECRACKER_VERSION}/firecracker-{FIRECRACKER_VERSION}-{ARCH}.tgz");
        let item = self.shelf.ensure(&item_name(), |staging| {
            tracing::info!("downloading {url}");
            let archive = download_checked(&url)?;
            for program in PROGRAMS {
                let content = extract(&archive, program)
                    .map_err(|error| Error::Release { url: url.clone(), reason: error.to_string() })?;
                let path = staging.output.join(program);
                write(&path, &content)?;
                set_mode(&path, 0o755)?;
            }
            digest_of(&[&staging.output.join("firecracker")])
        });
        item.map(Firecracker::from)
    }
}

fn item_name() -> String {
    format!("firecracker-{FIRECRACKER_VERSION}")
}

fn on_path(program: &str) -> Option<PathBuf> {
    let executable = |path: &Path| {
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
    };
    let found = std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(program))
        .find(|path| executable(path))?;
    std::path::absolute(found).ok()
}

fn download_checked(url: &str) -> Result<Vec<u8>> {
    let checksum_url = format!("{url}.sha256.txt");
    let expected = String::from_utf8_lossy(&download(&checksum_url)?)
        .split_whitespace()
        .next()
        .filter(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .map(str::to_ascii_lowercase)
        .ok_or(Error::Release { url: checksum_url, reason: "it does not start with a SHA-256".into() })?;
    let archive = download(url)?;
    let actual = hex::encode(Sha256::digest(&archive));
    if actual != expected {
        return Err(Error::Checksum { url: url.to_owned(), expected, actual });
    }
    Ok(archive)
}

fn download(url: &str) -> Result<Vec<u8>> {
    // This fails only if the process has chosen a provider already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let get = || {
        let response = Client::builder().timeout(STALL_TIMEOUT).build()?.get(url).send()?;
        let mut body = Vec::new();
        response.error_for_status()?.take(MAX_DOWNLOAD_BYTES).read_to_end(&mut body)?;
        Ok(body)
    };
    get().map_err(|source| Error::Download { url: url.to_owned(), source })
}

fn extract(archive: &[u8], program: &str) -> io::Result<Vec<u8>> {
    let wanted = format!("{program}-{FIRECRACKER_VERSION}-{ARCH}");
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(&wanted) {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return Ok(content);
        }
    }
    Err(io::Error::other(format!("it has no {wanted}")))
}
