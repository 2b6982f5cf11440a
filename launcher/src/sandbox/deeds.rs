//! Who may run a sandbox, which the store decides once one of its pauses is durable.
//!
//! ```text
//! no deed ──establish──▶ held by a node ──offer──▶ held by none ──claim──▶ held by a node
//! ```
//!
//! A deed starts out held, so that a node which later finds none knows that another has ended the sandbox.
//! Each step is one conditional write, and is safe to repeat.
//!
//! In a cluster, one that is held by none has a *keeper*, which lists the sandbox and alone may claim it. Any node can
//! make itself the keeper. A node that has been given up neither offers nor claims.

use aenv_cluster::wire::Whereabouts;
use aenv_registry_cache::{Catalogue, Deed, DeedVersion, Holder};
use serde::Deserialize;
use serde_json::Value;

use super::record::{Publication, Record};
use crate::error::{Error, Result};

/// What has happened to a sandbox that this node had on offer.
pub enum Change {
    /// Another node has run it, and this is its record now.
    PausedAgain(Box<Record>),
    /// It runs at this place, or with `None` has ended there.
    Left(Option<String>),
    /// It ran here, and a power cut undid the record of that.
    Lost,
}

pub struct Deeds {
    catalogue: Catalogue,
    me: Holder,
    heeds_keepers: bool,
}

impl Deeds {
    pub fn new(catalogue: Catalogue, me: Holder, heeds_keepers: bool) -> Self {
        Self { catalogue, me, heeds_keepers }
    }

    pub fn node(&self) -> aenv_registry_cache::MemberId {
        self.me.node
    }

    pub fn boot(&self) -> &str {
        &self.me.boot
    }

    /// Makes sure that a sandbox which is this node's has a deed.
    pub async fn establish(&self, record: &Record) -> Result<()> {
        while self.catalogue.deed(&record.id).await?.is_none() {
            let deed = Deed { description: Value::Null, ..self.held(record) };
            if self.catalogue.replace_deed(deed, None).await? {
                break;
            }
        }
        Ok(())
    }

    pub async fn offer(&self, record: &Record) -> Result<Option<Change>> {
        loop {
            match self.look(record).await? {
                Err(change) => return Ok(Some(change)),
                Ok((Deed { holder: None, .. }, _)) => return Ok(None),
                Ok((_, version)) => {
                    self.confirm().await?;
                    if self.catalogue.replace_deed(self.offered(record), Some(&version)).await? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    /// `None` means that the sandbox is this node's.
    pub async fn claim(&self, record: &Record) -> Result<Option<Change>> {
        while record.publication.is_on_offer() {
            let version = match tokio::try_join!(self.look(record), self.confirm())?.0 {
                Err(change) => return Ok(Some(change)),
                Ok((_, version)) => version,
            };
            // Even if it is held already, since an offer may still be on its way and must then fail.
            if self.catalogue.replace_deed(self.held(record), Some(&version)).await? {
                break;
            }
        }
        Ok(None)
    }

    pub async fn has_changed(&self, record: &Record) -> Result<bool> {
        Ok(self.look(record).await?.is_err())
    }

    /// The record of a sandbox that this node does not have, if it is on offer. If not, where it runs, if anywhere.
    pub async fn find(&self, sandbox: &str) -> Result<Result<Record, Option<String>>> {
        Ok(match self.catalogue.deed(sandbox).await?.map(|(deed, _)| deed) {
            Some(deed @ Deed { holder: None, .. }) => Ok(described(&deed)?),
            deed => {
                Err(deed.and_then(|deed| deed.holder).filter(|it| it.node != self.me.node).map(|it| it.place))
            }
        })
    }

    pub async fn whereabouts(&self, sandbox: &str) -> Result<Whereabouts> {
        Ok(match self.catalogue.deed(sandbox).await?.map(|(deed, _)| deed) {
            None => Whereabouts::NoDeed,
            Some(Deed { holder: Some(holder), .. }) => Whereabouts::HeldBy(holder.node),
            Some(deed) => Whereabouts::Offered { keeper: deed.keeper, pause: described(&deed)?.pause() },
        })
    }

    /// Makes this node the keeper of a sandbox that is on offer. `note` must make its record last first.
    pub async fn keep<F>(&self, sandbox: &str, note: impl Fn(Record) -> F) -> Result<Option<Record>>
    where
        F: Future<Output = Result<Record>>,
    {
        loop {
            let (found, ()) =
                tokio::try_join!(async { Ok(self.catalogue.deed(sandbox).await?) }, self.confirm())?;
            let Some((deed @ Deed { holder: None, .. }, version)) = found else { return Ok(None) };
            let record = note(described(&deed)?).await?;
            if self
                .catalogue
                .replace_deed(Deed { keeper: Some(self.me.node), ..deed }, Some(&version))
                .await?
            {
                return Ok(Some(record));
            }
        }
    }

    /// Fails if this node has been given up.
    pub async fn confirm(&self) -> Result<()> {
        match self.catalogue.is_fenced(self.me.node).await? {
            true => Err(aenv_registry_cache::Error::Fenced(self.me.node).into()),
            false => Ok(()),
        }
    }

    pub async fn give_up(&self, sandbox: &str) -> Result<()> {
        Ok(self.catalogue.delete_deed(sandbox).await?)
    }

    /// The deed, if the record is still the sandbox's latest.
    async fn look(&self, record: &Record) -> Result<Result<(Deed, DeedVersion), Change>> {
        let Some((deed, version)) = self.catalogue.deed(&record.id).await? else {
            self.catalogue.check_presence(self.me.node).await?;
            return Ok(Err(Change::Left(None)));
        };
        let is_this_pause = Some(deed.snapshot) == record.snapshot && !deed.description.is_null();
        let retention = |record: &Record| record.spec.terms.retention_seconds;
        let other_keeper = deed.keeper.filter(|keeper| self.heeds_keepers && *keeper != self.me.node);
        Ok(match &deed.holder {
            None if other_keeper.is_some() => Err(Change::Left(other_keeper.map(|it| it.to_string()))),
            None if !is_this_pause || retention(&described(&deed)?) != retention(record) => {
                Err(Change::PausedAgain(described(&deed)?.into()))
            }
            Some(holder) if holder.node != self.me.node => Err(Change::Left(Some(holder.place.clone()))),
            Some(holder) if holder.boot != self.me.boot && is_this_pause => Err(Change::Lost),
            _ => Ok((deed, version)),
        })
    }

    fn offered(&self, record: &Record) -> Deed {
        let record = Record { publication: Publication::Offered, ..record.clone() };
        Deed {
            snapshot: record.snapshot.expect("only a paused sandbox is offered"),
            description: serde_json::to_value(&record).expect("it is plain data"),
            sandbox: record.id,
            holder: None,
            keeper: Some(self.me.node),
        }
    }

    fn held(&self, record: &Record) -> Deed {
        Deed { holder: Some(self.me.clone()), keeper: None, ..self.offered(record) }
    }
}

fn described(deed: &Deed) -> Result<Record> {
    Record::deserialize(&deed.description).map_err(|source| Error::Deed { id: deed.sandbox.clone(), source })
}
