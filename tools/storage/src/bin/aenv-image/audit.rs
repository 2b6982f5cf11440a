//! `aenv-image du` and `fsck`.

use aenv_registry_cache::Registry;
use aenv_registry_cache::audit::{self, Depth, ImageUsage};
use aenv_storage_tools::{PartlyDone, Report, Text, size};
use anyhow::Result;
use serde_json::json;

use crate::rows::{Rows, unless_closed};

#[derive(clap::Args)]
pub struct Du {
    /// Only the names that start with this
    prefix: Option<String>,
    /// Only what the whole store holds, which needs no more than listing it
    #[arg(long, short, conflicts_with = "prefix")]
    summary: bool,
}

pub async fn du(registry: &Registry, Du { prefix, summary }: Du, json: bool) -> Result<Report> {
    let store = audit::store_usage(registry.store()).await?;
    let amount = |count: u64, bytes| format!("{} in {count} objects", size(bytes));
    if summary {
        let kinds = store
            .kinds
            .iter()
            .chain([(&"total", &store.total)])
            .filter(|(kind, it)| it.count > 0 || **kind == "total");
        let fields = kinds.map(|(kind, it)| (*kind, amount(it.count, it.bytes))).collect();
        return Ok(Report { json: json!({ "store": store }), text: Text::Fields(fields) });
    }
    let (catalogue, prefix) = (registry.catalogue(), prefix.unwrap_or_default());
    let mut rows = Rows::new(&["NAME", "LOGICAL", "STORED", "EXCLUSIVE"], json);
    let (mut logical, mut printed) = (0, rows.punctuate("{\"images\": ["));
    let print = |usage: ImageUsage| {
        logical += usage.logical_bytes;
        let sizes = [usage.logical_bytes, usage.stored_bytes, usage.exclusive_bytes].map(size);
        if printed.is_ok() {
            printed = rows.add(&usage, [usage.name.to_string()].into_iter().chain(sizes).collect());
        }
    };
    registry.usage(catalogue.names(&prefix), print).await?;
    let end = format!("\n], \"logical_bytes\": {logical}, \"store\": {}}}\n", json!(store));
    unless_closed(
        printed.and_then(|()| rows.punctuate(&end)).and_then(|()| rows.flush()).map_err(Into::into),
    )?;
    if !json {
        eprintln!(
            "These are {} in all. The store holds {}.",
            size(logical),
            amount(store.total.count, store.total.bytes)
        );
    }
    Ok(Report::printed())
}

pub async fn fsck(registry: &Registry, deep: bool) -> Result<Report> {
    let found = audit::fsck(registry.store(), if deep { Depth::Bytes } else { Depth::References }).await?;
    let mut checked = format!(
        "{} names, {} snapshots, {} layers and {} packs{}",
        found.names,
        found.snapshots,
        found.layers,
        found.packs,
        if deep { ", every byte" } else { "" }
    );
    if found.unverified_layers > 0 {
        checked += &format!("; {} layers are still in their registries", found.unverified_layers);
    }
    let mut fields = vec![("checked", checked)];
    fields.extend(found.problems.iter().map(|it| ("damaged", format!("{}: {}", it.key, it.problem))));
    fields.extend(found.affected.iter().map(|it| ("affected", format!("{} (needs {})", it.name, it.key))));
    let report = Report { json: json!(found), text: Text::Fields(fields) };
    let problem = match (found.problems.len(), found.affected.len()) {
        (0, _) => return Ok(report),
        (damaged, 0) => format!(
            "damaged objects: {damaged}; no image needs them, and `aenv-image gc` removes what is unused"
        ),
        (damaged, affected) => format!(
            "damaged objects: {damaged}; images and snapshots that need them: {affected}. Restore those objects, or \
             remove them from the store and import the images again, or delete the images"
        ),
    };
    Err(PartlyDone { report, problem }.into())
}
