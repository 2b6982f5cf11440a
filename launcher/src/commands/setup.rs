//! `aenv-server setup`: makes whatever this host and this home lack, and leaves alone what they have.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_assets::{Assets, FIRECRACKER_RELEASES};
use aenv_registry_cache::{Catalogue, S3Access, Store, StoreUrl};
use aenv_settings::{ServerSettings, Settings, VmmChoice};
use aenv_vmm::Kvm;
use anyhow::{Context, ensure};

use crate::host::{self, GuestImage};
use crate::key;

const NOBODY: (u32, u32) = (65534, 65534);

#[derive(clap::Args)]
pub struct Options {
    /// A Debian mirror, as a URL or a `deb …` line, in place of mmdebstrap's. Repeat it for bookworm-security
    #[arg(long, env = "AENV_DEBIAN_MIRROR", value_name = "MIRROR", value_delimiter = ';')]
    debian_mirror: Vec<String>,
    /// Where Firecracker's releases are
    #[arg(long, env = "AENV_FIRECRACKER_RELEASES", value_name = "URL", default_value = FIRECRACKER_RELEASES)]
    firecracker_releases: String,
}

pub async fn run(settings: &Settings, server: &ServerSettings, options: &Options) -> anyhow::Result<()> {
    host::require_root("setting up")?;
    let home = &settings.home;
    home.create_private(&home.server())
        .with_context(|| format!("cannot create {}", home.root().display()))?;
    // The store first: a mistake in its settings should not cost a download.
    let (store, importer) = prepare_store(settings).await?;
    let has_base = Catalogue::new(store).name(&"base".parse()?).await?.is_some();

    let assets = Assets::new(&server.assets).with_mirrors(options.debian_mirror.clone());
    // On a thread that is not the runtime's, since the download has a runtime of its own.
    std::thread::scope(|scope| {
        let guest = scope.spawn(|| prepare_guest(&assets, server, options));
        let rootfs = assets.ensure_base_rootfs();
        guest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        anyhow::Ok(rootfs?)
    })
    .and_then(|rootfs| if has_base { Ok(()) } else { import_base(settings, &rootfs.path, importer) })?;

    let (vmm, reason) = host::choose_vmm(server)?;
    println!("VMM:       {}, because {reason}", vmm.identity());
    println!("Store:     {}", settings.store);
    println!("Template:  base");
    if server.api_key.is_none() {
        key::load_or_generate(&home.api_key()).context("cannot keep the API key")?;
        println!("API key:   in {}", home.api_key().display());
    }
    Ok(())
}

/// Also returns the user and group as which an import can write to it.
async fn prepare_store(settings: &Settings) -> anyhow::Result<(Store, (u32, u32))> {
    let importer = match settings.store.parse()? {
        StoreUrl::S3 { bucket, .. } => {
            if aenv_bucket::ensure(&S3Access::load(bucket.clone()).await).await?
                == aenv_bucket::Outcome::Created
            {
                tracing::info!("created the bucket {bucket}");
            }
            NOBODY
        }
        StoreUrl::Folder(path) => {
            share_folder(&path).with_context(|| format!("cannot use the store {}", path.display()))?
        }
    };
    let store = Store::open(&settings.store).await?;
    store.check().await?;
    Ok((store, importer))
}

/// Gives a new folder store to whoever ran sudo, so that they can import without it, and returns its owner.
fn share_folder(path: &Path) -> std::io::Result<(u32, u32)> {
    if !path.exists() {
        fs::create_dir_all(path)?;
        let id = |name| std::env::var(name).ok().and_then(|id| id.parse().ok());
        chown(path, id("SUDO_UID"), id("SUDO_GID"))?;
        fs::set_permissions(path, Permissions::from_mode(0o770))?;
    }
    // What root's daemons make in it then belongs to its group too.
    let folder = fs::metadata(path)?;
    fs::set_permissions(path, Permissions::from_mode(folder.mode() | 0o2000))?;
    Ok((folder.uid(), folder.gid()))
}

fn prepare_guest(assets: &Assets, server: &ServerSettings, options: &Options) -> anyhow::Result<()> {
    // They are often built in or loaded on demand; `doctor` says if one is really missing.
    let _ = Command::new("modprobe").args(["--all", "--quiet", "fuse", "tun"]).stderr(Stdio::null()).status();
    assets.ensure_kernel()?;
    GuestImage::load(assets)?;
    if server.vmm != VmmChoice::Qemu && host::probe_kvm(server) == Kvm::Works {
        assets.ensure_firecracker(&options.firecracker_releases)?;
    }
    Ok(())
}

fn import_base(settings: &Settings, rootfs: &Path, (user, group): (u32, u32)) -> anyhow::Result<()> {
    tracing::info!("importing the template `base`");
    let importer = settings.command("aenv-image")?;
    let mut command = Command::new("setpriv");
    for (name, value) in importer.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // It keeps only the right to look through folders, since the store may lie under a closed one.
    let status = command
        .args([format!("--reuid={user}"), format!("--regid={group}")])
        .args(["--clear-groups", "--no-new-privs", "--bounding-set=-all,+dac_read_search"])
        .args(["--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"])
        .arg(importer.get_program())
        .args(["import", &format!("rootfs:{}", rootfs.display())])
        .args(["--name", "base", "--user", "user", "--workdir", "/home/user"])
        .stdout(Stdio::null())
        .status()
        .context("cannot run setpriv; install util-linux")?;
    ensure!(status.success(), "the template `base` could not be imported");
    Ok(())
}
