//! Running `aenv-image` without privileges, since what it parses is hostile.
//!
//! It runs as `nobody`, who may be unable to reach the program, the store or the credentials where they lie.
//! So it gets a mount namespace of its own, in which a small tmpfs shows it those and nothing else of root's.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use aenv_registry_cache::{S3Access, SnapshotId, StoreUrl};
use aenv_settings::{Settings, sibling_program};
use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use tokio::process::{Child, Command};

const NOBODY: u32 = 65534;
/// Empty outside the importer's namespace.
const STAGE: &str = "/run/aenv-import";
/// What it may know of the server's environment: how to reach registries and the store.
const PASSED_VARIABLES: [&str; 10] = [
    "PATH",
    "AENV_LOG",
    "AENV_REGISTRY_",
    "AENV_INSECURE_REGISTRIES",
    "SSL_CERT_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
    "AWS_EC2_METADATA_DISABLED",
];

pub enum Source {
    /// A tar on this host. Only `setup` may ask for one.
    RootFilesystem(PathBuf),
    /// Whatever it looks like, it is taken as a reference to a registry and never as a path.
    Registry { reference: String, login: Option<Login> },
    /// A filesystem with nothing in it, to which anyone may write.
    Empty,
}

/// Not `Debug`, so that it cannot end up in a log.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Login {
    pub username: String,
    pub password: String,
}

/// Starts an import, with its two outputs piped. `flags` are those of `aenv-image import`.
pub async fn spawn(settings: &Settings, source: Source, flags: &[String]) -> anyhow::Result<Child> {
    let (stage, (mut command, mut shown)) = (Path::new(STAGE), prepare(settings).await?);
    command.arg("import").args(flags);
    let mut given = Vec::new();
    match source {
        Source::Registry { reference, login } => {
            given.extend(registry_logins(&reference, login)?.map(|logins| (".docker/config.json", logins)));
            command.args(["--registry-only", "--", &reference])
        }
        Source::Empty => {
            given.push(("source", empty_archive()?));
            command.arg(format!("rootfs:{STAGE}/source"))
        }
        Source::RootFilesystem(path) => {
            shown.push((path, stage.join("source")));
            command.arg(format!("rootfs:{STAGE}/source"))
        }
    };
    launch(command, shown, given).await
}

/// Starts a comparison, which prints JSON and ends if it is dropped.
pub async fn spawn_diff(
    settings: &Settings,
    old_and_new: [SnapshotId; 2],
    path: &str,
    limit: u32,
) -> anyhow::Result<Child> {
    let (mut command, shown) = prepare(settings).await?;
    command.args(["diff", "--json", &format!("--path={path}"), &format!("--limit={limit}")]);
    command.args(old_and_new.map(|id| id.to_string())).kill_on_drop(true);
    launch(command, shown, Vec::new()).await
}

/// Returns the command so far, and the paths that it must be shown, each with its place.
async fn prepare(settings: &Settings) -> anyhow::Result<(Command, Vec<(PathBuf, PathBuf)>)> {
    let stage = Path::new(STAGE);
    let mut shown = vec![(sibling_program("aenv-image")?, stage.join("aenv-image"))];
    let mut command = Command::new(&shown[0].1);
    let passed = |name: &str| PASSED_VARIABLES.iter().any(|prefix| name.to_uppercase().starts_with(prefix));
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(passed)));
    command.env("AENV_CONFIG", "/dev/null").env("HOME", stage).current_dir(stage).uid(NOBODY);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());

    match settings.store.parse()? {
        StoreUrl::Folder(path) => {
            let group = fs::metadata(&path).with_context(|| format!("cannot use {}", path.display()))?.gid();
            command.gid(group).env("AENV_STORE", format!("file://{STAGE}/store"));
            shown.push((path, stage.join("store")));
        }
        StoreUrl::S3 { bucket, .. } => {
            let variables = S3Access::load(bucket).await.variables().await.map_err(anyhow::Error::msg)?;
            command.gid(NOBODY).env("AENV_STORE", &settings.store).envs(variables);
        }
    }
    Ok((command, shown))
}

async fn launch(
    mut command: Command,
    shown: Vec<(PathBuf, PathBuf)>,
    given: Vec<(&'static str, Vec<u8>)>,
) -> anyhow::Result<Child> {
    // Namespaces belong to threads, and a child gets those of the thread that starts it.
    let (runtime, (started, child)) = (tokio::runtime::Handle::current(), tokio::sync::oneshot::channel());
    std::thread::Builder::new().name("importer".into()).spawn(move || {
        let _runtime = runtime.enter();
        let _ = started.send(enter_stage(&shown, &given).and_then(|()| command.spawn()));
    })?;
    child.await?.context("cannot start aenv-image")
}

fn enter_stage(shown: &[(PathBuf, PathBuf)], given: &[(&str, Vec<u8>)]) -> io::Result<()> {
    const NONE: Option<&str> = None;
    fs::create_dir_all(STAGE)?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    let options = format!("mode=0700,uid={NOBODY},size=16m");
    mount(Some("tmpfs"), STAGE, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(&*options))?;
    for (real, place) in shown {
        if real.is_dir() { fs::create_dir(place) } else { File::create(place).map(drop) }?;
        mount(Some(real), place, NONE, MsFlags::MS_BIND, NONE)?;
    }
    for (name, contents) in given {
        let copy = Path::new(STAGE).join(name);
        fs::create_dir_all(copy.with_file_name(""))?;
        fs::write(&copy, contents)?;
        chown(&copy, Some(NOBODY), None)?;
    }
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

fn empty_archive() -> io::Result<Vec<u8>> {
    let (mut archive, mut root) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    root.set_entry_type(tar::EntryType::Directory);
    root.set_mode(0o1777);
    root.set_uid(0);
    root.set_gid(0);
    root.set_size(0);
    archive.append_data(&mut root, ".", io::empty())?;
    archive.into_inner()
}

/// A Docker configuration with this login, or else the server's own, if it has one.
fn registry_logins(reference: &str, login: Option<Login>) -> anyhow::Result<Option<Vec<u8>>> {
    if let Some(Login { username, password }) = login {
        let host = reference.parse::<aenv_oci::Reference>()?.registry().to_owned();
        let logins = serde_json::json!({ "auths": { host: { "username": username, "password": password } } });
        return Ok(Some(logins.to_string().into()));
    }
    let in_home = || std::env::home_dir().map(|home| home.join(".docker"));
    let Some(folder) = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home) else {
        return Ok(None);
    };
    match fs::read(folder.join("config.json")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => Ok(Some(read?)),
    }
}
