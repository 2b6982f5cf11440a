//! Checkpoints that expire.
//!
//! A *reminder*, `expiries/due/TIME-ID`, is empty and lists by time, so one request finds all that is due. A checkpoint's
//! record cannot change, so a later time for it is kept in `expiries/later/ID`, and a reminder only says when to look.

use futures::{StreamExt, TryStreamExt, future};
use jiff::Timestamp;

use super::checkpoints::unless_damaged;
use super::pointer::Pointer;
use super::{Catalogue, Checkpoint};
use crate::store::keys;
use crate::{Result, SnapshotId};

impl Catalogue {
    /// When a durable checkpoint will be deleted, if ever.
    pub async fn expiry(&self, id: SnapshotId, checkpoint: &Checkpoint) -> Result<Option<Timestamp>> {
        let Some(first) = checkpoint.expires_at else { return Ok(None) };
        let key = keys::later_expiry(id);
        Ok(Some(self.pointer(&key, &key).await?.map_or(first, |later| later.target)))
    }

    /// Lets a durable checkpoint that expires live at least until then. Returns the time that it had, and if that
    /// has passed by now, it may have been deleted all the same.
    pub async fn postpone_expiry(
        &self,
        id: SnapshotId,
        checkpoint: &Checkpoint,
        until: Timestamp,
    ) -> Result<Option<Timestamp>> {
        let Some(first) = checkpoint.expires_at else { return Ok(None) };
        let key = keys::later_expiry(id);
        loop {
            let found = self.store.get_versioned(&key, |bytes| Pointer::decode(&key, bytes)).await?;
            let had =
                found.as_ref().and_then(|it| it.value.as_ref().ok()).map_or(first, |later| later.target);
            if had >= until {
                return Ok(Some(had));
            }
            self.put_reminder(id, until).await?;
            let version = found.map(|it| it.version);
            if self.store.swap(&key, version.as_ref(), Pointer::new(&key, until).encode()).await? {
                return Ok(Some(had));
            }
        }
    }

    /// The reminders that are due, the earliest first, up to a limit.
    pub async fn due_reminders(&self, now: Timestamp, limit: usize) -> Result<Vec<(Timestamp, SnapshotId)>> {
        let listed =
            self.store.list(keys::REMINDERS).try_filter_map(|it| future::ok(keys::parse_reminder(&it.key)));
        listed.try_take_while(|(at, _)| future::ok(*at <= now)).take(limit).try_collect().await
    }

    /// Whether the time of a due reminder's checkpoint has come, and has not been put off.
    pub async fn has_expired(&self, (at, id): (Timestamp, SnapshotId)) -> Result<bool> {
        let snapshot = self.find_snapshot(id).await.or_else(unless_damaged)?;
        let Some(checkpoint) = snapshot.and_then(|it| it.checkpoint) else { return Ok(false) };
        Ok(self.expiry(id, &checkpoint).await?.is_some_and(|expiry| expiry.as_second() <= at.as_second()))
    }

    /// Removes a reminder that has been acted on, and with the last one, the later time.
    pub async fn drop_reminder(&self, (at, id): (Timestamp, SnapshotId)) -> Result<()> {
        let key = keys::later_expiry(id);
        if self
            .pointer::<Timestamp>(&key, &key)
            .await?
            .is_some_and(|it| it.target.as_second() <= at.as_second())
        {
            self.store.delete(&key).await?;
        }
        self.store.delete(&keys::reminder(at, id)).await
    }

    pub(super) async fn put_reminder(&self, id: SnapshotId, at: Timestamp) -> Result<()> {
        self.store.put(&keys::reminder(at, id), Vec::new()).await
    }
}
