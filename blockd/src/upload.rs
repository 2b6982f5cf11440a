//! A capture's life after the guest runs again: synced and stored, then forgotten by this node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_blockd_client::Refusal;
use aenv_registry_cache::{Checkpoint, Disk, Memory, Snapshot, SnapshotId, describe};
use aenv_snapshotter::{Content, DiskBlocks};
use futures::FutureExt;

use crate::capture::{Captured, Label};
use crate::changes::Change;
use crate::daemon::Daemon;
use crate::error::{Error, Result, blocking};
use crate::syncing::{is_large_and_awaited, race};
use crate::{folder, metrics};

/// Time for the resume or the forks that often follow a capture to have the CPU, or to release it.
const UPLOAD_DELAY: Duration = Duration::from_secs(2);
/// With this many local deltas a capture is stored at once and even if released, since each slows reads.
const DEEP_CHAIN: usize = 8;
/// Inside the 60 seconds that E2B's clients wait.
const BACKLOG_PATIENCE: Duration = Duration::from_secs(20);
const RETRY_DELAYS: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

impl Daemon {
    pub fn start_upload(self: &Arc<Self>, captured: Captured) {
        let captured = Arc::new(captured);
        self.captures.lock().insert(captured.label.id, captured.clone());
        let daemon = self.clone();
        tokio::spawn(async move { daemon.see_through(&captured).await });
    }

    pub async fn await_durable(&self, id: SnapshotId, hurry: bool) -> Result<(), Refusal> {
        if let Some(captured) = self.captured(id) {
            let mut outcome = captured.outcome.subscribe();
            if hurry {
                captured.hurry.notify_one();
            }
            let was_durable = matches!(*outcome.borrow_and_update(), Some(Ok(())));
            drop(captured);
            if was_durable || outcome.changed().await.is_ok() {
                return outcome.borrow().clone().unwrap_or(Ok(()));
            }
        }
        let found = self.registry.catalogue().snapshot(id).await;
        if found.is_err() {
            // Callers give a snapshot up for lost, which a store that only looks empty must not cause.
            self.registry.confirm_membership().await.map_err(Error::from)?;
        }
        Ok(found.map(drop).map_err(Error::from)?)
    }

    /// Waits, for a while, until the captures that are not durable are within their bound.
    pub async fn await_room(&self) -> Result<()> {
        let (bound, began) = (self.settings.backlog_size, Instant::now());
        loop {
            let captures: Vec<_> = self.captures.lock().values().cloned().collect();
            match captures.iter().map(|captured| captured.size).sum::<u64>() {
                bytes if bytes <= bound => return Ok(()),
                bytes if began.elapsed() > BACKLOG_PATIENCE => return Err(Error::Backlog { bytes, bound }),
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    pub fn release(&self, id: SnapshotId) -> Result<()> {
        if let Some(captured) = self.captured(id) {
            self.forget(id)?;
            captured.released.cancel();
            self.lingering.forget_paused(id);
        }
        self.stop_keeping(id)
    }

    async fn see_through(self: &Arc<Self>, captured: &Arc<Captured>) {
        let (id, _change) = (captured.label.id, Change::begin());
        let waiting = metrics::Wait::begin(id);
        let synced = self.sync_capture(captured).boxed().shared();
        let mut is_racing = is_large_and_awaited(captured).await;
        if !is_racing {
            // Beside the upload, since one mostly waits for the disk and the other mostly computes.
            tokio::spawn(synced.clone());
        }

        let deep = captured.all_layers().any(|layers| layers.rebased().deltas().len() >= DEEP_CHAIN);
        let mut delay = if deep || is_racing { Duration::ZERO } else { UPLOAD_DELAY };
        loop {
            let wait = tokio::time::timeout(delay, captured.hurry.notified());
            if !delay.is_zero() && captured.released.run_until_cancelled(wait).await.is_none() {
                synced.await;
                break;
            }
            let outcome = match std::mem::take(&mut is_racing) {
                true => race(self.upload(captured, self.sync_keeping(captured)), synced.clone()).await,
                false => futures::join!(self.upload(captured, synced.clone()), synced.clone()).0,
            };
            let outcome = outcome.map_err(Refusal::from);
            if !captured.released.is_cancelled() {
                waiting.count_attempt(outcome.is_ok());
            }
            captured.outcome.send_replace(Some(outcome.clone()));
            let Err(error) = outcome else { break };
            tracing::warn!(%id, %error, "a snapshot is not durable yet");
            delay = (delay * 2).clamp(RETRY_DELAYS.start, RETRY_DELAYS.end);
        }
        if let Err(error) = self.forget(id) {
            tracing::warn!(%id, error = describe(&error), "a capture's record stays until the next start");
        }
    }

    async fn upload(
        self: &Arc<Self>,
        captured: &Arc<Captured>,
        synced: impl Future<Output = ()>,
    ) -> Result<()> {
        self.registry.join().await?;
        // Without a permit, so that a slow registry holds up only the snapshots that need it.
        for layers in &captured.disks {
            layers.verify(&self.registry).await?;
        }
        let deltas = captured.all_layers().flat_map(|layers| layers.deltas());
        let _turn =
            self.uploads.admit(&captured.owner, deltas.map(|delta| delta.unstored_bytes()).sum()).await;
        let (mut stacks, mut disks, mut disk_bytes) = (Vec::new(), Vec::new(), 0);
        for layers in &captured.disks {
            let (stack, stats) = layers.store(&self.registry, &Content::Disk).await?;
            disk_bytes += stats.bytes_stored;
            disks.push(Disk { size: layers.size(), layers: stack.layer_ids() });
            stacks.push(stack);
        }

        let (mut memory, mut memory_bytes, mut _state_layer) = (None, 0, None);
        if let Some((layers, machine)) = &captured.memory {
            let (registry, source, state, size) =
                (self.registry.clone(), captured.clone(), machine.state.clone(), layers.size());
            let ((state, layer), disk_blocks) = blocking(move || {
                let mut disk_blocks = DiskBlocks::default();
                stacks
                    .into_iter()
                    .zip(&source.recent)
                    .for_each(|(stack, recent)| disk_blocks.add(stack, recent, size));
                Ok((registry.write_blob(&state)?, disk_blocks))
            })
            .await?;
            let (stack, stats) =
                layers.store(&self.registry, &Content::Memory(Arc::new(disk_blocks))).await?;
            (memory_bytes, _state_layer) = (stats.bytes_stored, Some(layer));
            memory =
                Some(Memory { size, layers: stack.layer_ids(), state, machine: machine.description.clone() });
        }

        // What keeps the snapshot from being collected must be on the disk before the snapshot is in the store.
        synced.await;
        let Label { id, parent, config, checkpoint, .. } = captured.label.clone();
        if !captured.released.is_cancelled() {
            let checkpoint = checkpoint.map(|it| Checkpoint {
                added_bytes: Some(captured.claimed.iter().map(|delta| delta.added_bytes()).sum()),
                ..it
            });
            self.registry.put_own(&Snapshot { id, parent, disks, config, memory, checkpoint }).await?;
            tracing::info!(%id, disk_bytes, memory_bytes, "a snapshot is durable");
        }
        let daemon = self.clone();
        blocking(move || {
            daemon.lingering.rebase();
            for attachment in daemon.all_attachments() {
                // On a full disk, going on is what frees space. The next upload tries this again.
                if let Err(error) = attachment.rebase(&daemon) {
                    tracing::warn!(
                        owner = attachment.owner,
                        error = describe(&error),
                        "stored deltas stay on disk"
                    );
                }
            }
            Ok(())
        })
        .await
    }

    fn forget(&self, id: SnapshotId) -> Result<()> {
        folder::remove(&self.marker_path(id))?;
        folder::remove(&self.capture_path(id))?;
        self.captures.lock().remove(&id);
        Ok(())
    }
}
