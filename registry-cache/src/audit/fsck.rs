//! Checking a store from the bottom up, so that each record is read once and damage is traced to names.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::{TryStreamExt, future};
use parking_lot::Mutex;
use serde::Serialize;

use super::layers::LayerChecker;
use crate::gc::table::Table;
use crate::gc::{CONCURRENT_REQUESTS, Card, State};
use crate::store::keys;
use crate::write::read_hook;
use crate::{BuildId, Catalogue, Error, LayerId, Result, SnapshotId, Store, describe};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every record, and that what it refers to is there.
    References,
    /// Every byte as well.
    Bytes,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub names: u64,
    pub snapshots: u64,
    pub layers: u64,
    pub packs: u64,
    /// Stock layers that are still read from a registry, and so have no bytes here to check.
    pub unverified_layers: u64,
    pub problems: Vec<Problem>,
    pub affected: Vec<Affected>,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub key: String,
    pub problem: String,
}

/// Something that cannot be read whole.
#[derive(Debug, Serialize)]
pub struct Affected {
    /// A name; the key of a checkpoint, a sandbox, a blank or a build step; or the ID of a snapshot that none of those keeps.
    pub name: String,
    /// The object that is to blame.
    pub key: Arc<str>,
}

/// What is wrong, by key.
#[derive(Default)]
pub(super) struct Problems(Mutex<BTreeMap<Arc<str>, String>>);

impl Problems {
    /// Notes damage and returns the key that has it. An error that says nothing of the store's contents is passed on.
    pub fn note(&self, error: Error) -> Result<Arc<str>> {
        let (key, problem) = match error {
            Error::Missing { key } => (key, "it is missing".into()),
            Error::UnknownSnapshot(id) => (keys::snapshot(id), "it is missing".into()),
            Error::Format { key, source } => (key, describe(&source)),
            other => return Err(other),
        };
        let mut problems = self.0.lock();
        let entry = problems.entry(key.into());
        let key = entry.key().clone();
        entry.or_insert(problem);
        Ok(key)
    }

    fn note_if<T>(&self, outcome: Result<T>) -> Result<()> {
        outcome.map(drop).or_else(|error| self.note(error).map(drop))
    }
}

/// For each thing that is broken, the key that is to blame.
type Blame<T> = Mutex<HashMap<T, Arc<str>>>;

struct Check<'a> {
    store: &'a Store,
    catalogue: Catalogue,
    problems: &'a Problems,
    checker: LayerChecker<'a>,
    layers: Table<LayerId, ()>,
    broken_layers: Blame<LayerId>,
    snapshots: Table<SnapshotId, ()>,
    broken_snapshots: Blame<SnapshotId>,
}

pub async fn fsck(store: &Store, depth: Depth) -> Result<Findings> {
    store.check().await?;
    let problems = Problems::default();
    let checker = LayerChecker::new(store, depth, &problems).await?;
    let (layers, snapshots, broken_layers, broken_snapshots) = Default::default();
    let catalogue = Catalogue::new(store.clone());
    let mut check = Check {
        store,
        catalogue,
        problems: &problems,
        checker,
        layers,
        broken_layers,
        snapshots,
        broken_snapshots,
    };
    check.layers = check.all_layers().await?;
    check.snapshots = check.all_snapshots().await?;
    let (names, affected) = check.all_roots().await?;
    check.hints_and_agreement().await?;
    check.builds(depth).await?;

    let found = std::mem::take(&mut *problems.0.lock()).into_iter();
    Ok(Findings {
        names,
        snapshots: check.snapshots.len() as u64,
        layers: check.layers.len() as u64,
        packs: check.checker.pack_count(),
        unverified_layers: check.checker.unverified_count(),
        problems: found.map(|(key, problem)| Problem { key: key.to_string(), problem }).collect(),
        affected,
    })
}

impl Check<'_> {
    async fn all_layers(&self) -> Result<Table<LayerId, ()>> {
        let check = async |(id, _)| {
            match self.checker.check(id).await {
                // It has been collected since it was listed.
                Err(Error::Missing { .. }) if !self.store.has(&keys::layer(id)).await? => return Ok(None),
                Err(error) => drop(self.broken_layers.lock().insert(id, self.problems.note(error)?)),
                Ok(()) => {}
            }
            Ok(Some((id, ())))
        };
        let checked =
            self.store.list_ids(keys::LAYERS).map_ok(check).try_buffer_unordered(CONCURRENT_REQUESTS);
        Ok(Table::new(checked.try_filter_map(future::ok).try_collect().await?, |_, _| {}))
    }

    async fn all_snapshots(&self) -> Result<Table<SnapshotId, ()>> {
        let check = async |(id, _)| {
            match self.blame_for(id).await {
                Err(Error::Missing { .. } | Error::UnknownSnapshot(_))
                    if !self.store.has(&keys::snapshot(id)).await? =>
                {
                    return Ok(None);
                }
                found => {
                    let blame = found.or_else(|error| self.problems.note(error).map(Some))?;
                    self.broken_snapshots.lock().extend(blame.map(|key| (id, key)));
                }
            }
            Ok(Some((id, ())))
        };
        let checked =
            self.store.list_ids(keys::SNAPSHOTS).map_ok(check).try_buffer_unordered(CONCURRENT_REQUESTS);
        Ok(Table::new(checked.try_filter_map(future::ok).try_collect().await?, |_, _| {}))
    }

    /// The key that one of a snapshot's layers is known to suffer from. Damage that is new is an error.
    async fn blame_for(&self, id: SnapshotId) -> Result<Option<Arc<str>>> {
        for layer in self.catalogue.snapshot(id).await?.layers() {
            if self.layers.get(layer).is_none() {
                self.checker.check(layer).await?;
            } else if let Some(key) = self.broken_layers.lock().get(&layer) {
                return Ok(Some(key.clone()));
            }
        }
        Ok(None)
    }

    async fn all_roots(&self) -> Result<(u64, Vec<Affected>)> {
        let unclaimed = Mutex::new(self.broken_snapshots.lock().clone());
        let follow = async |key: &str| {
            let Some(id) = self.catalogue.root_target(key).await? else { return Ok(None) };
            unclaimed.lock().remove(&id);
            match self.snapshots.get(id) {
                Some(()) => Ok(self.broken_snapshots.lock().get(&id).cloned()),
                None => self.blame_for(id).await,
            }
        };
        let check = async |key: String| {
            let blame = match follow(&key).await {
                // The name may have moved on, and what it meant been collected, since it was read.
                Err(_) => follow(&key).await.or_else(|error| self.problems.note(error).map(Some))?,
                Ok(blame) => blame,
            };
            Ok((
                key.starts_with(keys::NAMES),
                blame.map(|blame| Affected { name: keys::describe_root(&key), key: blame }),
            ))
        };
        let mut checked =
            self.catalogue.root_objects().map_ok(|root| check(root.key)).try_buffered(CONCURRENT_REQUESTS);
        let (mut names, mut affected) = (0, Vec::new());
        while let Some((is_name, found)) = checked.try_next().await? {
            names += u64::from(is_name);
            affected.extend(found);
        }
        affected.extend(unclaimed.lock().drain().map(|(id, key)| Affected { name: id.to_string(), key }));
        Ok((names, affected))
    }

    /// Templates' records, builds and their logs, and contexts.
    async fn builds(&self, depth: Depth) -> Result<()> {
        let check = |key: String| async move {
            let catalogue = &self.catalogue;
            if let Some(name) = keys::parse_name_in(keys::TEMPLATES, &key) {
                self.problems.note_if(catalogue.template(name.repository()).await)?;
            } else if let Some(SnapshotId(id)) = keys::parse_id(keys::BUILDS, &key) {
                self.problems.note_if(catalogue.build(BuildId(id)).await)?;
                self.problems.note_if(catalogue.build_log(BuildId(id)).await)?;
            } else if let Some(id) = keys::parse_id(keys::CONTEXTS, &key) {
                let context = catalogue.context(id).await;
                for part in context.iter().flatten().flat_map(|context| context.part_keys()) {
                    let found = match depth {
                        Depth::References if self.store.has(&part).await? => Ok(()),
                        _ => catalogue.context_part(&part).await.map(drop),
                    };
                    // Unless it has been collected since it was listed.
                    if found.is_err() && self.store.has(&key).await? {
                        self.problems.note_if(found)?;
                    }
                }
                self.problems.note_if(context)?;
            }
            Ok(())
        };
        for kind in [keys::TEMPLATES, keys::BUILDS, keys::CONTEXTS] {
            self.store.list(kind).try_for_each_concurrent(CONCURRENT_REQUESTS, |it| check(it.key)).await?;
        }
        Ok(())
    }

    /// A hint may lead nowhere, but it must be readable.
    async fn hints_and_agreement(&self) -> Result<()> {
        for kind in [keys::HOOKS, keys::CONVERSIONS] {
            let check = |key: String| async move {
                match kind {
                    _ if !keys::is_spread(kind, &key) => Ok(()),
                    keys::HOOKS => self.problems.note_if(read_hook(self.store, &key).await),
                    _ => self.problems.note_if(self.catalogue.target_at::<LayerId>(&key).await),
                }
            };
            self.store.list(kind).try_for_each_concurrent(CONCURRENT_REQUESTS, |it| check(it.key)).await?;
        }
        self.problems.note_if(State::read(self.store).await)?;
        self.problems.note_if(Card::all(self.store).await)
    }
}
