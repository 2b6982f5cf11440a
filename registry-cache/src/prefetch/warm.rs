//! Warming: fetching a snapshot because someone says that it will be started.

use serde::{Deserialize, Serialize};

use super::{Pace, Role, Start};
use crate::cache::{ControlError, Target};
use crate::fetch::Fill;
use crate::{Registry, Snapshot};

/// How much of a snapshot is warmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Whole,
    /// What a start would prefetch.
    Startup,
}

impl Registry {
    /// Fetches what the cache lacks or has damaged, giving way to guests.
    pub async fn warm(&self, target: &Target, extent: Extent, pace: &Pace) -> Result<(), ControlError> {
        let Snapshot { id, disks, memory, .. } = &target.snapshot;
        let (fetcher, mut stacks) = (&self.shared.fetcher, Vec::new());
        for (position, layers) in target.stacks().iter().enumerate() {
            let _open = self.open_layers_to_start(layers).await?;
            let stack = self.open_stack(layers).await?;
            let role = match (memory, position < disks.len()) {
                (None, _) => Role::Image,
                (Some(_), true) => Role::ResumedDisk,
                (Some(_), false) => Role::ResumedMemory,
            };
            // The last is the VMM's state, all of which is read.
            if extent == Extent::Whole || position > disks.len() {
                let absent = fetcher.absent(stack.chunks(0..u64::MAX).collect(), true).await?;
                stack.fill(absent, Fill::warming(pace)).await?;
            } else {
                Start::new(self, stack.clone(), role).fetch_expected(Fill::warming(pace)).await?;
            }
            stacks.push(stack);
        }
        self.note_user(*id, Some(target.name.clone()), stacks).await;
        if self.cache().is_some_and(|cache| cache.is_failing()) && pace.fetched_bytes() > 0 {
            return Err(ControlError::NotKept);
        }
        Ok(())
    }
}
