//! A home for `aenv-image`, images to put in a registry, and the registry.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use aenv_oci::Hasher;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Rig(TempDir);

/// An image in a layout of its own.
pub struct Image {
    pub source: String,
    /// The digests of its layers' blobs.
    pub layers: Vec<String>,
}

impl Rig {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Arguments are split at spaces. `bin` in the rig is first on the path.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-image"));
        command.args(arguments.split(' ')).current_dir(&self.0).stdin(Stdio::null()).env_clear().envs([
            ("AENV_CONFIG", "/dev/null".into()),
            ("AENV_HOME", self.path("home")),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("HOME", self.path("")),
            ("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()).into()),
        ]);
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Value {
        serde_json::from_str(&run(self.command(arguments).arg("--json"))).unwrap()
    }

    /// Checks that the command fails with `cause` in its message, and changes no name.
    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, cause: &str) -> String {
        let names = self.run("list");
        let Output { status, stderr, .. } = self.command(arguments).output().unwrap();
        let message = String::from_utf8(stderr).unwrap();
        assert!(!status.success() && message.contains(cause), "{status}: {message}");
        assert_eq!(self.run("list"), names);
        message
    }

    /// One layer for each seed, with 600 kB that do not compress.
    pub fn image(&self, name: &str, seeds: &[u64]) -> Image {
        let blob = |kind: &str, bytes: &[u8]| {
            let digest = Hasher::digest(bytes);
            self.write(&format!("{name}/blobs/sha256/{}", digest.digest()), bytes);
            json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len() })
        };
        let layers: Vec<_> = seeds.iter().map(|&seed| blob("layer.v1.tar", &layer(seed))).collect();
        let digests: Vec<_> =
            layers.iter().map(|layer| layer["digest"].as_str().unwrap().to_owned()).collect();
        let config = json!({
            "os": "linux",
            "architecture": "amd64",
            "config": { "Env": ["A=b"], "WorkingDir": "/app", "User": "7" },
            "rootfs": { "type": "layers", "diff_ids": digests },
        });
        let config = blob("config.v1+json", config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        let manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
        self.write(
            &format!("{name}/index.json"),
            json!({ "schemaVersion": 2, "manifests": [manifest] }).to_string(),
        );
        self.write(&format!("{name}/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
        Image { source: format!("oci:{}", self.path(name).display()), layers: digests }
    }
}

impl Image {
    /// What a correct import of it gives, from any source.
    pub fn snapshot(&self) -> Value {
        Rig::new().run(&format!("import {}", self.source))["snapshot"].clone()
    }
}

fn layer(seed: u64) -> Vec<u8> {
    let mut content = vec![0; 600_000];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut content);
    let mut header = tar::Header::new_ustar();
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_data(&mut header, format!("file-{seed}"), &*content).unwrap();
    tar.into_inner().unwrap()
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn skopeo_copy(options: &[&str], from: &str, to: &str) {
    let copy = ["--insecure-policy", "copy", "--src-tls-verify=false", "--dest-tls-verify=false"];
    run(Command::new("skopeo").args(copy).args(options).args([from, to]).env("NO_PROXY", "*"));
}

pub struct Registry {
    pub host: String,
    process: Child,
}

impl Registry {
    /// Every registry of one rig has the same images. `settings` are its `REGISTRY_*` variables.
    pub fn start(rig: &Rig, settings: &[(&str, &dyn AsRef<Path>)]) -> Self {
        let storage = json!({ "filesystem": { "rootdirectory": rig.path("registry") } });
        let config = json!({ "version": 0.1, "storage": storage, "http": { "addr": "127.0.0.1:0" } });
        let log = tempfile::NamedTempFile::new_in(rig.path("")).unwrap();
        let process =
            (Command::new("docker-registry").arg("serve").arg(rig.write("registry.yml", config.to_string())))
                .envs(settings.iter().map(|(name, value)| (format!("REGISTRY_{name}"), value.as_ref())))
                .stdout(Stdio::null())
                .stderr(File::create(&log).unwrap())
                .spawn()
                .expect("docker-registry should be installed");
        let mut registry = Self { host: String::new(), process };
        for _ in 0..3000 {
            if let Some((_, rest)) = fs::read_to_string(&log).unwrap().split_once("listening on ")
                && let Some((host, _)) = rest.split_once(['"', ','])
            {
                registry.host = host.into();
                return registry;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("the registry did not start: {}", fs::read_to_string(&log).unwrap());
    }

    /// With its blobs as they are, so that [`Image::layers`] names them.
    pub fn push(&self, image: &Image, name: &str) {
        skopeo_copy(&["--preserve-digests"], &image.source, &format!("docker://{}/{name}", self.host));
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
