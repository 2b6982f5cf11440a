//! `aenv-server setup`: makes whatever this host and this home lack, and leaves alone what they have.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aenv_assets::{Assets, FIRECRACKER_RELEASES};
use aenv_registry_cache::{Catalogue, S3Access, Store, StoreUrl};
use aenv_settings::{ServerSettings, Settings};
use anyhow::{Context, ensure};

use crate::host::{self, GuestImage};
use crate::importer::{self, Source};
use crate::key;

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
    let store = prepare_store(settings).await?;

    let assets = Assets::new(&server.assets).with_mirrors(options.debian_mirror.clone());
    // A download has a runtime of its own, which cannot start inside this one.
    let rootfs = tokio::task::block_in_place(|| prepare_assets(&assets, server, options))?;
    // A `base` that is there may be the operator's own.
    if Catalogue::new(store).name(&"base".parse()?).await?.is_none() {
        import_base(settings, rootfs).await?;
    }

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

async fn prepare_store(settings: &Settings) -> anyhow::Result<Store> {
    match settings.store.parse()? {
        StoreUrl::S3 { bucket, .. } => {
            if aenv_bucket::ensure(&S3Access::load(bucket.clone()).await).await?
                == aenv_bucket::Outcome::Created
            {
                tracing::info!("created the bucket {bucket}");
            }
        }
        StoreUrl::Folder(path) => {
            share_folder(&path).with_context(|| format!("cannot use the store {}", path.display()))?
        }
    }
    let store = Store::open(&settings.store).await?;
    store.check().await?;
    store.check_conditions().await?;
    Ok(store)
}

/// Imports write to a folder store through its group. A new one goes to whoever ran sudo.
fn share_folder(path: &Path) -> std::io::Result<()> {
    if !path.exists() {
        fs::create_dir_all(path)?;
        let id = |name| std::env::var(name).ok().and_then(|id| id.parse().ok());
        chown(path, id("SUDO_UID"), id("SUDO_GID"))?;
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
    }
    fs::set_permissions(path, Permissions::from_mode(fs::metadata(path)?.mode() | 0o2070))
}

/// Returns the root filesystem of `base`.
fn prepare_assets(assets: &Assets, server: &ServerSettings, options: &Options) -> anyhow::Result<PathBuf> {
    // They are often built in or loaded on demand; `doctor` says if one is really missing.
    let _ = Command::new("modprobe").args(["--all", "--quiet", "fuse", "tun"]).stderr(Stdio::null()).status();
    assets.ensure_kernel()?;
    GuestImage::load(server)?;
    if host::wants_stock_firecracker(server) {
        assets.ensure_firecracker(&options.firecracker_releases)?;
    }
    Ok(assets.ensure_base_rootfs()?.path)
}

async fn import_base(settings: &Settings, rootfs: PathBuf) -> anyhow::Result<()> {
    tracing::info!("importing the template `base`");
    let flags = ["--name=base", "--user=user", "--workdir=/home/user"].map(String::from);
    let output =
        importer::spawn(settings, Source::RootFilesystem(rootfs), &flags).await?.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "cannot import `base`: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
