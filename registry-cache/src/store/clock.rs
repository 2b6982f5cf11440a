//! What time the store thinks it is.

use std::time::{SystemTime, UNIX_EPOCH};

use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::{READ_TIMEOUT, Store, keys};
use crate::{PackId, Result};

impl Store {
    /// By how many seconds this host's clock is ahead of the store's, at the least. It writes a small object, and
    /// deletes it.
    pub async fn seconds_ahead(&self) -> Result<i64> {
        let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs() as i64);
        let now = || seconds(SystemTime::now());
        let (key, before) = (&keys::probe(PackId::random()), now());
        self.put(key, "clock").await?;
        let (after, found) =
            (now(), self.read(key, READ_TIMEOUT, self.objects.head(&Path::from(&**key))).await);
        self.delete(key).await?;
        let stamped = seconds(found?.last_modified.into());
        // A slow write is no sign of a wrong clock.
        Ok(stamped.clamp(before.min(after), after) - stamped)
    }
}
