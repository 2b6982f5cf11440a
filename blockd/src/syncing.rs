//! Making a capture safe from a power cut while it is not yet in the store.
//!
//! That starts at once, with one exception. A large capture that somebody waits for may be stored in about the
//! time that its sync would take, and then its deltas need never reach this node's disk. So its upload goes first.

use std::fs::File;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::describe;
use tokio::time::timeout;

use crate::capture::Captured;
use crate::daemon::Daemon;
use crate::error::{Error, Result, blocking};
use crate::folder;

const LARGE: u64 = 64 << 20;
/// The wish for a capture to be durable comes in the next request.
const HURRY_PATIENCE: Duration = Duration::from_millis(100);
const HEAD_START: Duration = Duration::from_secs(5);

pub async fn is_large_and_awaited(captured: &Captured) -> bool {
    captured.size >= LARGE && timeout(HURRY_PATIENCE, captured.hurry.notified()).await.is_ok()
}

/// Syncs only if the upload fails or is slow.
pub async fn race(upload: impl Future<Output = Result<()>>, sync: impl Future<Output = ()>) -> Result<()> {
    race_with(HEAD_START, upload, sync).await
}

async fn race_with(
    head_start: Duration,
    upload: impl Future<Output = Result<()>>,
    sync: impl Future<Output = ()>,
) -> Result<()> {
    let mut upload = pin!(upload);
    match timeout(head_start, &mut upload).await {
        Ok(Ok(())) => Ok(()),
        Ok(failed) => {
            sync.await;
            failed
        }
        Err(_) => futures::join!(upload, sync).0,
    }
}

impl Daemon {
    /// Its deltas, its records and then its marker. Nothing happens until it is polled.
    pub fn sync_capture(self: &Arc<Self>, captured: &Arc<Captured>) -> impl Future<Output = ()> + use<> {
        self.try_to_sync(captured, |daemon, captured| {
            let id = captured.label.id;
            daemon.scratch.sync(captured.all_layers().flat_map(|layers| layers.deltas()))?;
            if captured.released.is_cancelled() {
                return Ok(());
            }
            daemon.sync_kept(captured)?;
            folder::sync(&daemon.capture_path(id))?;
            folder::sync(&daemon.folder.captures())?;
            File::create(daemon.marker_path(id)).map_err(Error::file(daemon.marker_path(id)))?;
            folder::sync(&daemon.folder.captures())
        })
    }

    /// Only what keeps its snapshot from being collected.
    pub fn sync_keeping(self: &Arc<Self>, captured: &Arc<Captured>) -> impl Future<Output = ()> + use<> {
        self.try_to_sync(captured, Self::sync_kept)
    }

    fn sync_kept(&self, captured: &Captured) -> Result<()> {
        self.folder.sync_layout()?;
        folder::sync(&self.kept_path(captured.label.id))?;
        folder::sync(&self.folder.kept())
    }

    fn try_to_sync(
        self: &Arc<Self>,
        captured: &Arc<Captured>,
        sync: fn(&Self, &Captured) -> Result<()>,
    ) -> impl Future<Output = ()> + use<> {
        let (daemon, captured) = (self.clone(), captured.clone());
        async move {
            let (id, released) = (captured.label.id, captured.released.clone());
            if let Err(error) = blocking(move || sync(&daemon, &captured)).await
                && !released.is_cancelled()
            {
                tracing::warn!(%id, error = describe(&error), "a capture would not survive a power cut");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::Notify;

    use super::*;

    #[tokio::test]
    async fn the_sync_is_spared_only_by_an_upload_that_succeeds_soon() {
        race(async { Ok(()) }, async { panic!("it is synced") }).await.unwrap();

        let synced = Notify::new();
        let sync = || async { synced.notify_one() };
        race(async { Err(Error::Backlog { bytes: 1, bound: 0 }) }, sync()).await.unwrap_err();
        assert!(synced.notified().now_or_never().is_some());

        let ends_only_after_the_sync = synced.notified().map(Ok);
        race_with(Duration::ZERO, ends_only_after_the_sync, sync()).await.unwrap();
    }
}
