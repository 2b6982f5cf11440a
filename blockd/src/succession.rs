//! Handing a paused guest's memory file down to its capture.
//!
//! A new file starts with nothing in the host's cache, so a resume would copy in again every page that the guest
//! uses, though few have changed. If nobody else had the old file, the capture takes over its inode instead, and
//! only the pages that differ are dropped.
//!
//! Nobody can find the file until they are gone, and no record names it meanwhile. So after any failure, blockd's
//! death included, the inode is never used again, and the resume makes a new file.

use std::ops::Range;
use std::sync::Arc;

use aenv_registry_cache::{SnapshotId, describe};
use aenv_snapshotter::{Layers, Volume};

use crate::attachment::{Attachment, MemoryFile};
use crate::daemon::Daemon;
use crate::device::{Device, Role, Users};
use crate::early_pages::LONGEST_RUN;
use crate::error::{Result, blocking};

/// Of the changed pages. A guest will soon want its kernel's and its processes' state, and seldom its bulk data.
const MOST_RELOADED: u64 = 16 << 20;

impl Daemon {
    /// The attachment must have been removed, with its record.
    pub async fn hand_down_memory(self: &Arc<Self>, attachment: &Attachment) {
        let Some((id, layers, file)) = self.replace_memory_file(attachment) else { return };
        let daemon = self.clone();
        if let Err(error) = blocking(move || daemon.offer(id, &layers, file)).await {
            tracing::debug!(%id, error = describe(&error), "a resume will need a new memory file");
        }
    }

    /// Serves the capture under the old file's number. Returns its ID, the old file's layers and the new file.
    fn replace_memory_file(&self, attachment: &Attachment) -> Option<(SnapshotId, Layers, Arc<MemoryFile>)> {
        let memory = attachment.memory.as_ref().filter(|_| attachment.fault().is_none())?;
        let (old, id) = (&memory.file, (*memory.heir.lock())?);
        let (layers, _) = self.captured(id)?.memory.clone()?;
        // With the table locked, nobody else can come by the old file.
        let mut files = self.memory_files.lock();
        if Arc::strong_count(old) > 1 || files.get(&id).is_some_and(|file| file.strong_count() > 0) {
            return None;
        }
        files.retain(|_, file| file.as_ptr() != Arc::as_ptr(old));
        drop(files);

        let (users, policy) = (Users::Processes(Default::default()), self.fault_policy(attachment.on_fault));
        let mut device =
            Device::new(old.device.number, Role::Memory, Volume::new(&layers, None), users, policy);
        // Its own reads will be only of what changed, which says little of what a start from nothing needs.
        device.early_pages = old.device.early_pages.clone();
        device.early_pages.close();
        let file = MemoryFile { source: Some(id), device: device.into(), fuse: self.fuse.clone() };
        self.fuse.publish(&file.device);
        old.device.close();
        Some((id, Layers::clone(&old.device.volume.layers()), file.into()))
    }

    /// Drops the pages that differ, and only then lets a resume find the file. It blocks.
    fn offer(&self, id: SnapshotId, old: &Layers, file: Arc<MemoryFile>) -> Result<()> {
        let (volume, path) = (&file.device.volume, self.fuse.path(&file.device));
        let changed = old.differences(&volume.layers());
        self.fuse.keeper().invalidate(&path, &changed)?;
        self.fuse.keeper().preload(&path, &worth_reloading(volume, changed));
        let mut files = self.memory_files.lock();
        if files.get(&id).is_none_or(|other| other.strong_count() == 0) {
            files.insert(id, Arc::downgrade(&file));
            self.lingering.keep_paused(id, file);
        }
        Ok(())
    }
}

/// The shortest ranges first, since bulk data lies in long ones.
fn worth_reloading(volume: &Volume, mut changed: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let (layers, mut room) = (volume.layers(), MOST_RELOADED);
    changed.sort_by_key(|range| range.end - range.start);
    let cut = |Range { start, end }: Range<u64>| {
        (start..end).step_by(LONGEST_RUN as usize).map(move |at| at..end.min(at + LONGEST_RUN))
    };
    let pieces = changed.into_iter().flat_map(cut);
    pieces
        .filter(|piece| layers.has_data(piece.clone()) && volume.is_local(piece.clone()))
        .take_while(|piece| room.checked_sub(piece.end - piece.start).map(|left| room = left).is_some())
        .collect()
}
