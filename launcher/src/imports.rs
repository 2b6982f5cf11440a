//! The imports that the server runs. One goes on without whoever asked for it, and all who ask for the same
//! share it.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_oci::Reference;
use aenv_registry_cache::{Name, SnapshotId, describe};
use aenv_settings::Settings;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::{Semaphore, watch};

use crate::error::{Error, Result};
pub use crate::importer::Login;
use crate::importer::{self, Source};

/// Each takes up to 300 MB and a few cores. Further ones wait their turn.
const CONCURRENT_IMPORTS: usize = 4;
/// The importer has parsed hostile input, so what it says is bounded too.
const MAX_OUTPUT: u64 = 64 << 20;
const MAX_COMPLAINT: u64 = 16 << 10;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Import {
    /// `None` makes an empty filesystem.
    pub reference: Option<String>,
    /// The reference, if there is none.
    pub name: Option<String>,
    /// In place of the server's own.
    pub login: Option<Login>,
    pub disk_size: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Progress {
    /// The importer's latest event, as JSON; empty before the first.
    pub line: String,
    pub outcome: Option<Result<SnapshotId, String>>,
}

/// Only the latest progress is kept, so a slow follower skips some and never holds the import up.
#[derive(Clone)]
pub struct Following(watch::Receiver<Progress>);

impl Following {
    /// Waits for news. There is no more after an outcome.
    pub async fn next(&mut self) -> Option<Progress> {
        self.0.changed().await.ok()?;
        Some(self.0.borrow_and_update().clone())
    }

    pub async fn outcome(mut self) -> Result<SnapshotId> {
        let last = self.0.wait_for(|progress| progress.outcome.is_some()).await.map(|it| it.outcome.clone());
        last.ok().flatten().expect("the task reports unless it panics").map_err(Error::Import)
    }
}

pub struct Imports {
    settings: Settings,
    /// Hosts, each with or without the start of a path. `*` is all.
    allowed: Vec<String>,
    turns: Semaphore,
    running: Mutex<HashMap<Import, Following>>,
}

impl Imports {
    pub fn new(settings: Settings, allowed: Vec<String>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            allowed,
            turns: Semaphore::new(CONCURRENT_IMPORTS),
            running: Mutex::default(),
        })
    }

    /// Whether a name that the store lacks is to be imported without being asked for.
    pub fn is_automatic(&self, reference: &str) -> bool {
        spells_out_host(reference) && !self.allowed.is_empty()
    }

    /// Starts it, or joins it.
    pub fn start(self: &Arc<Self>, mut import: Import) -> Result<Following> {
        if let Some(reference) = &mut import.reference {
            *reference = reference.strip_prefix("docker://").unwrap_or(reference).into();
        }
        for name in import.reference.iter().chain(&import.name) {
            name.parse::<Name>().map_err(|error| Error::Invalid(error.to_string()))?;
        }
        if let Some(reference) = import.reference.as_deref().filter(|it| !is_allowed(&self.allowed, it)) {
            return Err(Error::Forbidden(format!(
                "{reference} is not from a registry that this server imports from: {}",
                self.allowed.join(", ")
            )));
        }
        let mut running = self.running.lock();
        let following = running.entry(import.clone()).or_insert_with(|| {
            let (this, (report, progress)) = (self.clone(), watch::channel(Progress::default()));
            tokio::spawn(async move {
                let outcome = this.run(&import, &report).await.map_err(|error| describe(&*error));
                this.running.lock().remove(&import);
                report.send_modify(|progress| progress.outcome = Some(outcome));
            });
            Following(progress)
        });
        Ok(following.clone())
    }

    async fn run(&self, import: &Import, report: &watch::Sender<Progress>) -> anyhow::Result<SnapshotId> {
        #[derive(Deserialize)]
        struct Done {
            snapshot: SnapshotId,
        }

        let _turn = self.turns.acquire().await?;
        let mut flags = vec!["--progress=json".to_owned()];
        flags.extend(import.name.iter().map(|name| format!("--name={name}")));
        flags.extend(import.disk_size.map(|size| format!("--disk-size={size}B")));
        let source = match import.reference.clone() {
            Some(reference) => Source::Registry { reference, login: import.login.clone() },
            None => Source::Empty,
        };
        let mut child = importer::spawn(&self.settings, source, &flags).await?;
        let (stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let relay = async {
            let mut lines = BufReader::new(stdout.take(MAX_OUTPUT)).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                // The last line is told with the outcome, so that no follower hears it twice.
                let is_last = serde_json::from_str::<Done>(&line).is_ok();
                report.send_if_modified(|progress| {
                    progress.line = line;
                    !is_last
                });
            }
        };
        let listen = async {
            let mut complaint = Vec::new();
            let _ = (&mut stderr).take(MAX_COMPLAINT).read_to_end(&mut complaint).await;
            let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
            complaint
        };
        let ((), complaint, status) = tokio::join!(relay, listen, child.wait());
        let (status, complaint) = (status?, String::from_utf8_lossy(&complaint));
        // Its log may come before the line that says why it gave up.
        match complaint.rsplit("aenv-image: ").next().map(str::trim) {
            _ if status.success() => Ok(serde_json::from_str::<Done>(&report.borrow().line)?.snapshot),
            Some(cause) if status.code().is_some() && !cause.is_empty() => anyhow::bail!("{cause}"),
            _ => anyhow::bail!("the importer ended ({status})"),
        }
    }
}

fn spells_out_host(reference: &str) -> bool {
    reference.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

fn is_allowed(allowed: &[String], reference: &str) -> bool {
    let place = reference.parse::<Reference>().map(|it| format!("{}/{}/", it.registry(), it.repository()));
    let covers = |entry: &String| {
        let start = format!("{}/", entry.trim_end_matches('/').to_lowercase());
        entry == "*" || place.as_ref().is_ok_and(|place| place.starts_with(&start))
    };
    allowed.is_empty() || allowed.iter().any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_covers_whole_parts_of_a_reference() {
        let allowed = ["r.example/team".into(), "docker.io/library/".into(), "localhost:5000".into()];
        for good in ["r.example/team/task:1", "r.example/team", "python:3", "localhost:5000/a"] {
            assert!(is_allowed(&allowed, good), "{good}");
        }
        for bad in ["r.example/teams/a", "r.example.evil/team/a", "someone/python", "localhost:50001/a"] {
            assert!(!is_allowed(&allowed, bad), "{bad}");
        }
    }
}
