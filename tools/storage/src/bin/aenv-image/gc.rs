//! `aenv-image gc`.

use std::io::{self, IsTerminal};
use std::time::{Duration, SystemTime};

use aenv_registry_cache::gc::{self, Amount, Card, Options, Stage};
use aenv_registry_cache::{MemberId, S3Access, Store, StoreUrl};
use aenv_settings::parse_duration;
use aenv_storage_tools::{Report, Text, size};
use anyhow::{Context, Result};
use serde_json::json;

/// No upload takes this long, so one that is older is abandoned even if its layer is in use.
const LONGEST_UPLOAD: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Arguments {
    /// Say what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// How long an import may be silent before it is given up [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// How long cached build steps and uploaded contexts stay after their last use [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep_build_cache: Option<Duration>,
    /// First give up a node that is gone for good, with whatever only it needs
    #[arg(long, value_name = "ID", conflicts_with = "dry_run")]
    fence: Vec<MemberId>,
    /// Do nothing if a collection has finished within this time
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with = "dry_run")]
    unless_within: Option<Duration>,
    /// Only list the nodes and imports that are registered in the store
    #[arg(long, conflicts_with_all = ["dry_run", "grace", "fence", "unless_within"])]
    members: bool,
}

pub async fn run(store: &Store, arguments: Arguments) -> Result<Report> {
    let Arguments { dry_run, grace, keep_build_cache, fence, unless_within, members } = arguments;
    if members {
        return list_members(store).await;
    }
    for id in fence {
        let card = gc::fence(store, id).await?;
        eprintln!(
            "Fenced {}.",
            card.with_context(|| format!("{id} is not registered; see `aenv-image gc --members`"))?
        );
    }
    let grace = grace.unwrap_or(gc::DEFAULT_GRACE);
    let keep_build_cache = keep_build_cache.unwrap_or(gc::DEFAULT_KEEP_BUILD_CACHE);
    let options = Options {
        dry_run,
        grace,
        keep_build_cache,
        unless_within,
        on_stage: Box::new(tell),
        ..Options::default()
    };
    let started = SystemTime::now();
    let Some(mut report) = gc::collect(store, &options).await? else {
        return Ok(Report {
            json: json!({ "skipped": true }),
            text: Text::Line("One finished recently.".into()),
        });
    };
    if let StoreUrl::S3 { bucket, prefix } = store.url().parse()? {
        let is_abandoned = |key: &str, begun| {
            let least_age = if report.busy_keys.contains(key) { LONGEST_UPLOAD } else { grace };
            started.duration_since(begun).is_ok_and(|age| age >= least_age)
        };
        let cleared =
            aenv_bucket::clear_uploads(&S3Access::load(bucket).await, &prefix, is_abandoned, dry_run).await?;
        report.abandoned_uploads += cleared;
    }

    let amount = |Amount { count, bytes }| format!("{count} ({})", size(bytes));
    let mut fields = vec![
        ("snapshots", amount(report.snapshots)),
        ("layers", amount(report.layers)),
        ("packs", amount(report.packs)),
        (
            "  of them rewritten",
            format!("{} (into {})", report.packs_rewritten, size(report.bytes_rewritten)),
        ),
        ("hints", amount(report.hints)),
        ("build cache", amount(report.build_cache)),
        ("abandoned uploads", amount(report.abandoned_uploads)),
    ];
    fields.extend(
        report.fenced.iter().map(|who| (if dry_run { "would fence" } else { "fenced" }, who.clone())),
    );
    fields.extend(report.silent.iter().map(|who| ("would wait for", who.clone())));
    fields.push((if dry_run { "would free" } else { "freed" }, size(report.bytes_freed())));
    let mut json = json!(report);
    (json["dry_run"], json["bytes_freed"]) = (dry_run.into(), report.bytes_freed().into());
    Ok(Report { json, text: Text::Fields(fields) })
}

fn tell(stage: Stage) {
    match stage {
        Stage::AwaitingCollector(place) => {
            eprintln!("Waiting for the collection on {}…", place.escape_debug())
        }
        Stage::AwaitingMembers(members) => eprintln!("Waiting for {}…", members.join(" and ")),
        _ if !io::stderr().is_terminal() => {}
        Stage::Marking => eprintln!("Marking…"),
        Stage::MarkingAgain => eprintln!("Marking again…"),
        Stage::Repacking => eprintln!("Rewriting packs…"),
        Stage::Deleting => eprintln!("Deleting…"),
    }
}

async fn list_members(store: &Store) -> Result<Report> {
    const COLUMNS: [&str; 5] = ["id", "role", "standing", "written_at", "place"];
    let describe = |Card { id, role, standing, written_at, place, .. }| json!({ "id": id, "role": role, "standing": standing, "written_at": format!("{written_at:.0}"), "place": place });
    let members: Vec<_> = Card::all(store).await?.into_iter().map(describe).collect();
    let cell = |value: &serde_json::Value| value.as_str().unwrap_or_default().escape_debug().to_string();
    let rows = members.iter().map(|member| COLUMNS.map(|column| cell(&member[column])).into()).collect();
    let heading = &["ID", "ROLE", "STANDING", "LAST WROTE", "PLACE"];
    Ok(Report { json: members.into(), text: Text::Table { heading, rows } })
}
