//! Making all that runs fit to outlast the node's shutdown.

use std::sync::Arc;

use aenv_registry_cache::describe;
use futures::{StreamExt, stream};

use super::Sandboxes;
use crate::error::Error;

const CONCURRENT_PAUSES: usize = 16;

#[derive(Default)]
pub struct Tally {
    pub durable: usize,
    /// These resume on this node only, until it has uploaded them.
    pub on_this_node: usize,
    pub failed: usize,
}

impl Sandboxes {
    /// Lets no further VM start, pauses every sandbox, and waits until that is on the disk and, if it answers, in the store.
    pub async fn pause_all(self: &Arc<Self>) -> Tally {
        self.node.close_door().await;
        let ids: Vec<_> = self.list().iter().map(|view| view.record.id.clone()).collect();
        // All are captured before any upload is waited for, since the host may not wait long.
        let pauses =
            stream::iter(ids).map(async |id| (async { self.get(&id)?.pause_for_shutdown().await }.await, id));
        let paused: Vec<_> = pauses.buffer_unordered(CONCURRENT_PAUSES).collect().await;
        let mut tally = Tally::default();
        for (outcome, id) in paused {
            let keep = async {
                outcome?;
                // An attempt to upload, even one that fails, first syncs the capture.
                let is_durable = self.get(&id)?.await_durable().await.is_ok();
                self.sync(&id).await.map(|()| is_durable)
            };
            match keep.await {
                Ok(true) => tally.durable += 1,
                Ok(false) => tally.on_this_node += 1,
                Err(Error::NotFound { .. }) => {}
                Err(error) => {
                    tracing::error!(sandbox = id, error = describe(&error), "it could not be paused");
                    tally.failed += 1;
                }
            }
        }
        self.checkpoints.publish_all().await;
        self.outcomes.sync();
        tally
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { durable, on_this_node, failed } = self;
        write!(
            f,
            "paused and durable: {durable}; paused on this node only: {on_this_node}; not paused: {failed}"
        )
    }
}
