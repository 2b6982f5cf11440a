//! `aenv-image export`.

use std::path::{Path, PathBuf};

use aenv_importer::{Destination, export_oci, export_raw, overlaybd};
use aenv_oci::{Reference, Version};
use aenv_registry_cache::{Disk, Registry, RunConfig};
use aenv_settings::Settings;
use aenv_storage_tools::{Report, Text, size};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::registries::Registries;

#[derive(clap::Args)]
pub struct Arguments {
    name: String,
    /// raw:FILE, the whole disk as a sparse file; oci:DIR[:TAG] or docker://REF, a plain image of its files;
    /// or overlaybd:DIR, stock overlaybd layers
    #[arg(value_parser = parse_target)]
    destination: Target,
    /// With docker://REF, push overlaybd layers and not a plain image
    #[arg(long)]
    overlaybd: bool,
    #[command(flatten)]
    registries: Registries,
}

#[derive(Clone)]
enum Target {
    Raw(PathBuf),
    Overlaybd(PathBuf),
    Layout { dir: PathBuf, tag: String },
    Registry(Reference),
}

fn parse_target(text: &str) -> Result<Target> {
    Ok(match text.split_once(':').filter(|(_, rest)| !rest.is_empty()) {
        Some(("raw", path)) => Target::Raw(path.into()),
        Some(("overlaybd", dir)) => Target::Overlaybd(dir.into()),
        Some(("oci", rest)) => {
            let (dir, tag) =
                rest.split_once(':').filter(|_| !Path::new(rest).is_dir()).unwrap_or((rest, "latest"));
            ensure!(!dir.is_empty() && !tag.is_empty(), "write oci:DIR or oci:DIR:TAG");
            // Other tools cannot ask a layout for any other tag.
            let plain = |c: char| c.is_ascii_alphanumeric();
            let joined =
                tag.split(plain).all(|run| ["", "-", "--", ".", "_", ":", "@", "+", "/"].contains(&run));
            ensure!(
                joined && tag.starts_with(plain) && tag.ends_with(plain),
                "a tag in a layout is letters and digits, joined by one of - . _ : @ + /"
            );
            Target::Layout { dir: dir.into(), tag: tag.into() }
        }
        _ if let Some(reference) = text.strip_prefix("docker://") => {
            let reference: Reference = reference.parse()?;
            ensure!(
                matches!(reference.version(), Version::Tag(_)),
                "give a tag: the digest is not known yet"
            );
            Target::Registry(reference)
        }
        _ => bail!("use raw:FILE, oci:DIR[:TAG], docker://REF or overlaybd:DIR"),
    })
}

pub async fn run(settings: &Settings, arguments: Arguments) -> Result<Report> {
    let Arguments { name, destination, overlaybd, registries } = arguments;
    let plain_only = matches!(destination, Target::Raw(_) | Target::Layout { .. });
    ensure!(
        !(overlaybd && plain_only),
        "--overlaybd goes with docker://REF; for a folder, use overlaybd:DIR"
    );
    let registry = &crate::open(settings).await?;
    let snapshot = registry.catalogue().resolve(&name).await?;
    let disk = snapshot.disks.first().with_context(|| format!("{name} has no disk"))?;
    if snapshot.memory.is_some() {
        eprintln!(
            "aenv-image: {name} was captured running; writes that its guest had not synced are left out"
        );
    }
    let config = &snapshot.config;
    match destination {
        Target::Raw(path) => raw(registry, disk, &path).await,
        Target::Overlaybd(dir) => overlaybd_folder(registry, disk, &dir).await,
        Target::Registry(reference) if overlaybd => {
            let repository = registries.client()?.repository(&reference);
            let pushed = overlaybd::push(registry, disk, config, &repository, reference.version()).await?;
            let (digest, layers, uploaded) = (pushed.digest, pushed.layers, pushed.bytes_uploaded);
            Ok(Report {
                json: json!({ "digest": digest, "layers": layers, "bytes_uploaded": uploaded }),
                text: Text::Line(format!(
                    "{reference}@{digest}: {layers} layers, {} uploaded",
                    size(uploaded)
                )),
            })
        }
        Target::Registry(reference) => {
            plain(registry, disk, config, Destination::Registry { client: registries.client()?, reference })
                .await
        }
        Target::Layout { dir, tag } => plain(registry, disk, config, Destination::Layout { dir, tag }).await,
    }
}

async fn raw(registry: &Registry, disk: &Disk, path: &Path) -> Result<Report> {
    let data = export_raw(registry, disk, path).await?;
    Ok(Report {
        json: json!({ "path": path.to_string_lossy(), "disk_size": disk.size, "bytes_written": data }),
        text: Text::Line(format!(
            "{}: {} of data on a disk of {}",
            path.display(),
            size(data),
            size(disk.size)
        )),
    })
}

/// Prints the layers as a source that can be imported again.
async fn overlaybd_folder(registry: &Registry, disk: &Disk, dir: &Path) -> Result<Report> {
    let layers = overlaybd::export_folder(registry, disk, dir).await?;
    let paths: Vec<_> = layers.iter().map(|layer| layer.path.to_string_lossy()).collect();
    let source = format!("overlaybd:{}", paths.join(","));
    let described = (layers.iter().zip(&paths))
        .map(|(layer, path)| json!({ "path": path, "digest": layer.digest, "size": layer.size }));
    Ok(Report {
        json: json!({ "source": source, "layers": described.collect::<Vec<_>>() }),
        text: Text::Line(source),
    })
}

async fn plain(registry: &Registry, disk: &Disk, config: &RunConfig, to: Destination) -> Result<Report> {
    let exported = export_oci(registry, disk, config, &to).await?;
    let (place, tree) = match to {
        Destination::Layout { dir, tag } => (format!("oci:{}:{tag}", dir.display()), exported.tree),
        Destination::Registry { reference, .. } => (reference.to_string(), exported.tree),
    };
    Ok(Report {
        json: json!({
            "image": place,
            "digest": exported.manifest,
            "layer_size": exported.layer_size,
            "entries": tree.entries,
            "left_out": tree.left_out,
            "replayed_transactions": tree.replayed_transactions,
        }),
        text: Text::Fields(vec![
            ("image", place),
            ("digest", exported.manifest.to_string()),
            ("size", size(exported.layer_size)),
            ("entries", format!("{}, and {} left out", tree.entries, tree.left_out)),
        ]),
    })
}
