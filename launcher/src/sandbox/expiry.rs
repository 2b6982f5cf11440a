//! Deleting checkpoints whose time has come. Every node does so for the whole store.

use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::Error::UnknownName;
use aenv_registry_cache::{SnapshotId, describe};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::checkpoints::{Checkpoints, Shown};
use crate::error::{Error, Result};

/// How often the store is asked for what other nodes, or earlier servers, have set to expire.
const LOOK_INTERVAL: Duration = Duration::from_secs(300);
const TICK: Duration = Duration::from_secs(1);
const BATCH: usize = 1000;
const CONCURRENT_DELETIONS: usize = 16;

/// The times that this server knows to be due before its next look.
#[derive(Default)]
pub struct Alarm(Mutex<Vec<Timestamp>>);

impl Alarm {
    pub fn set(&self, at: Timestamp) {
        if at < Timestamp::now() + LOOK_INTERVAL {
            self.0.lock().push(at);
        }
    }

    fn has_rung(&self) -> bool {
        let now = Timestamp::now();
        self.0.lock().extract_if(.., |at| *at <= now).count() > 0
    }
}

impl Checkpoints {
    /// Runs for as long as the server does.
    pub async fn delete_expired(self: Arc<Self>) {
        let mut next_look = Instant::now();
        loop {
            if self.alarm.has_rung() || Instant::now() >= next_look {
                next_look = Instant::now() + LOOK_INTERVAL;
                match self.delete_due().await {
                    Ok(BATCH) => next_look = Instant::now(),
                    Ok(_) => {}
                    Err(error) => tracing::warn!(error = describe(&error), "expired snapshots stay for now"),
                }
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Lets a checkpoint that expires live at least until then.
    pub async fn postpone_expiry(
        self: &Arc<Self>,
        Shown { template, .. }: &Shown,
        until: Timestamp,
    ) -> Result<()> {
        let Some(checkpoint) = &template.checkpoint else { return Ok(()) };
        self.await_durable(template.id).await?;
        let had = self.node.catalogue.postpone_expiry(template.id, checkpoint, until).await?;
        self.alarm.set(until);
        match had {
            Some(had) if had <= Timestamp::now() => {
                Err(Error::Invalid(format!("the snapshot {} expired at {had}, and may be gone", template.id)))
            }
            _ => Ok(()),
        }
    }

    /// Returns how many were due. One that fails keeps no other from going.
    async fn delete_due(&self) -> Result<usize> {
        let due = self.node.catalogue.due_reminders(Timestamp::now(), BATCH).await?;
        let deletions: Vec<_> = due.iter().map(|&reminder| self.act_on(reminder)).collect();
        let outcomes: Vec<_> = stream::iter(deletions).buffer_unordered(CONCURRENT_DELETIONS).collect().await;
        outcomes.into_iter().collect::<Result<()>>().map(|()| due.len())
    }

    async fn act_on(&self, reminder @ (_, id): (Timestamp, SnapshotId)) -> Result<()> {
        if self.node.catalogue.has_expired(reminder).await? {
            match self.delete(&id.to_string()).await {
                Ok(()) => tracing::info!(%id, "a snapshot has expired"),
                Err(Error::Catalogue(UnknownName(_))) => {}
                failed => return failed,
            }
        }
        Ok(self.node.catalogue.drop_reminder(reminder).await?)
    }
}
