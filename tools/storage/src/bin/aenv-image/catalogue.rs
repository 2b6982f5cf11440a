//! `aenv-image list`, `inspect` and `delete`.

use std::pin::pin;

use aenv_registry_cache::{Name, Registry, describe};
use aenv_storage_tools::{PartlyDone, Report, Text, size};
use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::rows::{Rows, unless_closed};

const CONCURRENT_DELETES: usize = 32;

#[derive(clap::Args)]
pub struct List {
    /// Only the names that start with this
    prefix: Option<String>,
    /// At most this many
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Go on from the last name of an earlier listing
    #[arg(long, value_name = "NAME")]
    after: Option<Name>,
}

pub async fn list(registry: &Registry, List { prefix, limit, after }: List, json: bool) -> Result<Report> {
    let (catalogue, prefix) = (registry.catalogue(), prefix.unwrap_or_default());
    let mut names = pin!(catalogue.names_after(&prefix, after.as_ref()).take(limit.unwrap_or(usize::MAX)));
    // Before anything is printed, so that a store that is away gives only an error.
    let mut next = names.try_next().await?;
    let mut rows = Rows::new(&["NAME", "SNAPSHOT", "SET AT"], json);
    let print = async {
        rows.punctuate("[")?;
        while let Some(named) = next {
            rows.add(
                &named,
                vec![named.name.to_string(), named.snapshot.to_string(), format!("{:.0}", named.set_at)],
            )?;
            next = names.try_next().await?;
        }
        rows.punctuate("\n]\n")?;
        Ok(rows.flush()?)
    };
    unless_closed(print.await).map(|()| Report::printed())
}

pub async fn inspect(registry: &Registry, reference: &str) -> Result<Report> {
    let snapshot = registry.catalogue().resolve(reference).await?;
    let (logical, stored) = registry.sizes(&snapshot).await?;
    let mut fields = vec![("snapshot", snapshot.id.to_string())];
    fields.extend(snapshot.parent.map(|parent| ("parent", parent.to_string())));
    fields.extend([("logical", size(logical)), ("stored", size(stored))]);
    fields.extend(snapshot.config.user.iter().map(|user| ("user", user.escape_debug().to_string())));
    fields
        .extend(snapshot.config.workdir.iter().map(|folder| ("workdir", folder.escape_debug().to_string())));
    fields.extend(
        snapshot
            .config
            .env
            .iter()
            .map(|(name, value)| ("env", format!("{name}={value}").escape_debug().to_string())),
    );

    let disks = snapshot.disks.iter().map(|disk| ("disk", disk.size, &disk.layers));
    let (mut volumes, memory) = (Vec::new(), snapshot.memory.as_ref());
    for (kind, volume_size, ids) in disks.chain(memory.map(|it| ("memory", it.size, &it.layers))) {
        fields.push((kind, size(volume_size)));
        let mut layers = Vec::new();
        for layer in registry.open_stack(ids).await?.layers() {
            let place = if layer.is_verified() { "stored" } else { "in its registry" };
            let (data, stored) = (layer.data_size(), layer.stored_size());
            fields.push((
                "  layer",
                format!("{:.12}  {} of data, {} {place}", layer.id(), size(data), size(stored)),
            ));
            layers.push(json!({
                "id": layer.id(),
                "data_bytes": data,
                "stored_bytes": stored,
                "blob_digest": layer.blob_digest(),
                "in_store": layer.is_verified(),
            }));
        }
        volumes.push(json!({ "size": volume_size, "layers": layers }));
    }
    let memory = memory.and_then(|memory| {
        let mut volume = volumes.pop()?;
        volume["machine"] = memory.machine.clone();
        Some(volume)
    });
    let json = json!({
        "snapshot": snapshot.id,
        "parent": snapshot.parent,
        "logical_bytes": logical,
        "stored_bytes": stored,
        "config": snapshot.config,
        "disks": volumes,
        "memory": memory,
    });
    Ok(Report { json, text: Text::Fields(fields) })
}

/// Goes on past names that cannot be deleted.
pub async fn delete(registry: &Registry, names: &[String]) -> Result<Report> {
    let catalogue = registry.catalogue();
    let delete = async |name: &String| catalogue.delete(name).await.map_err(|error| describe(&error));
    let outcomes: Vec<_> = stream::iter(names).map(delete).buffered(CONCURRENT_DELETES).collect().await;
    let deleted: Vec<_> = outcomes.iter().flatten().collect();
    let rows = deleted.iter().map(|name| vec![name.to_string()]).collect();
    let text = if deleted.is_empty() { Text::Nothing } else { Text::Table { heading: &["DELETED"], rows } };
    let report = Report { json: json!({ "deleted": deleted }), text };
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    match failures.is_empty() {
        true => Ok(report),
        false => Err(PartlyDone { report, problem: failures.join("\naenv-image: ") }.into()),
    }
}
