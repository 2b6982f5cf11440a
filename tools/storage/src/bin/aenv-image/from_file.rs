//! `aenv-image import --from-file`: several imports at a time, going on past those that fail.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use aenv_importer::{Error, Finished, Importer, Line, Outcome, Source, parse_list};
use aenv_registry_cache::{SnapshotId, describe};
use aenv_storage_tools::{PartlyDone, Report, Text, size};
use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::progress::{self, Display, Mode};

pub struct List {
    pub lines: Vec<Line>,
    pub jobs: usize,
    pub finished: Finished,
}

/// What became of one line.
struct Done {
    number: usize,
    text: String,
    outcome: aenv_importer::Result<Outcome>,
}

#[derive(Default)]
struct Tally {
    imported: usize,
    skipped: usize,
    layers_converted: usize,
    bytes_stored: u64,
    /// Both with their line numbers.
    failures: Vec<(usize, String)>,
    entries: Vec<(usize, Value)>,
}

pub fn read(path: &Path, parse_source: fn(&str) -> aenv_importer::Result<Source>) -> Result<Vec<Line>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let lines = parse_list(&bytes, parse_source);
    ensure!(!lines.is_empty(), "{} lists no image; write one `SOURCE [NAME]` a line", path.display());
    Ok(lines)
}

pub async fn run(importer: &Importer, List { lines, jobs, finished }: List, mode: Mode) -> Result<Report> {
    // A store that cannot be used is one error, not one for each line.
    importer.check().await?;
    let display = &Display::new(mode);
    let bar = display.list(lines.len());
    let import = async |Line { number, text, entry }| {
        let outcome = async { importer.import_entry(&entry?, finished, display.image(&text)).await }.await;
        Done { number, text, outcome }
    };
    let mut imports = stream::iter(lines).map(import).buffer_unordered(jobs);
    let mut tally = Tally::default();
    let mut names = HashMap::new();
    while let Some(mut done) = imports.next().await {
        done.check_name(&mut names);
        match &done.outcome {
            Ok(Outcome::Imported(imported)) => display.say(&format!("imported {}", imported.name)),
            Ok(Outcome::Skipped { .. }) => {}
            Err(_) => display.say(&format!("failed   {}", done.text)),
        }
        let mut entry = done.json();
        tally.add(done, entry.clone());
        if mode == Mode::Json {
            entry["event"] = "entry".into();
            progress::emit(&entry);
        }
        bar.inc(1);
    }
    tally.report(mode)
}

impl Done {
    /// A name that is inside an archive is known only now, too late to keep it from replacing another's.
    /// `names` has the line and the image of each name so far.
    fn check_name(&mut self, names: &mut HashMap<String, (usize, SnapshotId)>) {
        let (name, snapshot) = match &self.outcome {
            Ok(Outcome::Imported(imported)) => (&imported.name, imported.snapshot.id),
            Ok(Outcome::Skipped { name, snapshot }) => (name, *snapshot),
            Err(_) => return,
        };
        let (line, first) = *names.entry(name.to_string()).or_insert((self.number, snapshot));
        if first != snapshot {
            self.outcome = Err(Error::Invalid(format!(
                "line {line} gives the name {name} to another image, and it now leads to either; \
                 give each line a name"
            )));
        }
    }

    fn json(&self) -> Value {
        let line = self.number;
        match &self.outcome {
            Ok(Outcome::Imported(imported)) => json!({
                "line": line,
                "status": "imported",
                "name": imported.name,
                "snapshot": imported.snapshot.id,
                "bytes_stored": imported.stats().bytes_stored,
            }),
            Ok(Outcome::Skipped { name, snapshot }) => {
                json!({ "line": line, "status": "skipped", "name": name, "snapshot": snapshot })
            }
            Err(error) => {
                json!({ "line": line, "status": "failed", "text": self.text, "error": describe(error) })
            }
        }
    }
}

impl Tally {
    fn add(&mut self, Done { number, text, outcome }: Done, entry: Value) {
        self.entries.push((number, entry));
        match outcome {
            Ok(Outcome::Imported(imported)) => {
                self.imported += 1;
                self.layers_converted +=
                    imported.layers.iter().filter(|layer| layer.converted.is_some()).count();
                self.bytes_stored += imported.stats().bytes_stored;
            }
            Ok(Outcome::Skipped { .. }) => self.skipped += 1,
            Err(error) => {
                self.failures.push((number, format!("line {number}: {text}: {}", describe(&error))))
            }
        }
    }

    fn report(mut self, mode: Mode) -> Result<Report> {
        let (imported, skipped, failed) = (self.imported, self.skipped, self.failures.len());
        let mut json = json!({
            "imported": imported,
            "skipped": skipped,
            "failed": failed,
            "layers_converted": self.layers_converted,
            "bytes_stored": self.bytes_stored,
        });
        let report = if mode == Mode::Json {
            json["event"] = "done".into();
            progress::emit(&json);
            Report::printed()
        } else {
            self.entries.sort_by_key(|(number, _)| *number);
            json["entries"] = self.entries.into_iter().map(|(_, entry)| entry).collect();
            let stored = size(self.bytes_stored);
            let line = format!("{imported} imported, {skipped} skipped, {failed} failed; {stored} stored");
            Report { json, text: Text::Line(line) }
        };
        if failed == 0 {
            return Ok(report);
        }
        self.failures.sort();
        let failures: String = self.failures.iter().map(|(_, failure)| format!("\n  {failure}")).collect();
        let problem = format!("these entries failed; running the list again retries only them:{failures}");
        Err(PartlyDone { report, problem }.into())
    }
}
